"""A user's file of models and featurisers, for the tests of `gmv predict` and `gmv add`."""

import os
import signal
import time
from pathlib import Path

import torch
from torch_geometric.nn import GINEConv, SAGEConv, global_add_pool
from torch_geometric.utils import from_smiles

DIRECTORY = Path(__file__).parent


class Net(torch.nn.Module):
    def __init__(self, outputs=1, elements=119):
        super().__init__()
        torch.manual_seed(0)
        self.atoms, self.bonds = torch.nn.Embedding(elements, 8), torch.nn.Embedding(22, 8)
        self.conv, self.head = GINEConv(torch.nn.Linear(8, 8)), torch.nn.Linear(8, outputs)
        self.dropout = torch.nn.Dropout(0.5)

    def encode(self, x, edge_index, edge_attr):
        return self.dropout(self.conv(self.atoms(x[:, 0]), edge_index, self.bonds(edge_attr[:, 0])).tanh())

    def forward(self, x, edge_index, edge_attr, batch):
        return self.head(global_add_pool(self.encode(x, edge_index, edge_attr), batch))


class Centred(Net):
    """In a batch, each molecule would affect the others."""

    def encode(self, x, edge_index, edge_attr):
        h = super().encode(x, edge_index, edge_attr)
        return (h - h.mean(0)).relu()


class Random(Net):
    def encode(self, x, edge_index, edge_attr):
        return torch.nn.functional.dropout(super().encode(x, edge_index, edge_attr), training=True)


class Nodes(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.conv = SAGEConv(width, 2)

    def forward(self, x, edge_index):
        return self.conv(x.float(), edge_index)


def return_several_outputs(model, data):
    h = model.encode(data.x, data.edge_index, data.edge_attr)
    return {"atom": h[:, :2], "total": model.head(global_add_pool(h, data.batch))}


def sum_by_type(model, data):
    return {kind: x.sum(1) + len(kind) for kind, x in data.x_dict.items()}


def featurise_with_log(smiles):
    """`from_smiles`, which keeps a log, fails on bromine, and waits at iodine while a file says so."""
    with (DIRECTORY / "featurised.log").open("a") as log:
        log.write(f"{os.getpid()} {smiles}\n")
    print("noise from the featuriser")
    if "Br" in smiles:
        raise ValueError("no bromine")
    if "I" in smiles and (DIRECTORY / "hold").exists():
        (DIRECTORY / "held").write_text(str(os.getpid()))
        while (DIRECTORY / "hold").exists():
            time.sleep(0.05)
    return from_smiles(smiles)


def crash_on_sulfur(smiles):
    if "S" in smiles:
        os.kill(os.getpid(), signal.SIGKILL)  # As abrupt as a segmentation fault, without a core file.
    return from_smiles(smiles)


def shift_elements(graph):
    """A transform that changes only the elements from `SHIFT_FROM` upwards."""
    graph.x[:, 0] += graph.x[:, 0] >= int(os.environ["SHIFT_FROM"])
    return graph


class Configured(Net):
    """Has settings that are in neither its file nor its state_dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.ones(119, 1), persistent=False)
        self.scales[int(os.environ["SCALED_ELEMENT"])] = 2

    def encode(self, x, edge_index, edge_attr):
        return super().encode(x, edge_index, edge_attr) * self.scales[x[:, 0]]


class Uncertifiable(Net):
    def forward(self, x, edge_index, edge_attr, batch):
        output = super().forward(x, edge_index, edge_attr, batch)
        return torch.from_numpy(output.numpy() * float((DIRECTORY / "scale.txt").read_text()))


class OptionalBonds(Net):
    def forward(self, data):
        h = self.atoms(data.x[:, 0])
        if os.environ["USE_BONDS"] and data.edge_attr is not None:
            h = self.conv(h, data.edge_index, self.bonds(data.edge_attr[:, 0]))
        return self.head(global_add_pool(h, data.batch))


class Overwriting(Net):
    """Replaces an attribute of the graph that it is given."""

    def forward(self, data):
        data.x = self.encode(data.x, data.edge_index, data.edge_attr)
        return self.head(global_add_pool(data.x, data.batch))


def return_unsupported_output(model, data):
    return model(data.x, data.edge_index, data.edge_attr, data.batch), data.edge_attr.float()


instance = Net()


class SizeDependent(Net):
    """Doubles the output for one graph size, which is in a file."""

    def forward(self, x, edge_index, edge_attr, batch):
        output = super().forward(x, edge_index, edge_attr, batch)
        return 2 * output if x.size(0) == int((DIRECTORY / "size.txt").read_text()) else output
