"""Models for the server's tests. The tests reach the instances through this module."""

import threading
from collections import namedtuple

import torch
from torch_geometric.nn import SAGEConv, global_add_pool

from tests.command.scoring_models import Centred, Net

Outputs = namedtuple("Outputs", ["atoms", "total"])


class Sage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = SAGEConv(1, 2)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class MixedLevels(Net):
    def forward(self, x, edge_index, edge_attr, batch):
        h = self.encode(x, edge_index, edge_attr)
        return Outputs(h[:, :2], self.head(global_add_pool(h, batch)))


class Identity(torch.nn.Module):
    def forward(self, x):
        return x * 1


class Centring(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class ByType(torch.nn.Module):
    def forward(self, x_dict):
        return {node_type: x + len(node_type) for node_type, x in x_dict.items()}


class Blocking(Identity):
    """Waits for `release`, and sets `entered` first."""

    def forward(self, x):
        entered.set()
        assert release.wait(60)
        return x * 1


entered = threading.Event()
release = threading.Event()
net = Net(outputs=2, elements=17).eval()  # Chlorine is beyond its embedding.
centred = Centred().eval()
mutable = Net().eval()
mixed_levels = MixedLevels().eval()
sage = Sage().eval()
identity = Identity()
centring = Centring().eval()
by_type = ByType()
blocking = Blocking()
