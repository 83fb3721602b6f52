import itertools

import pytest
import torch
from torch import nn
from torch_geometric.nn import GINConv, global_add_pool, global_max_pool, global_mean_pool

import gmv_graphdb as gmv
from scripts.layers.graphs import WIDTH, create_batch

TAILS = {
    "affine": lambda: nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)),
    "bare": lambda: nn.Sequential(nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64, affine=False)),
    "rectified": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU()),
}


class Net(nn.Module):
    def __init__(self, tail, pool, with_states=False):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.tail = GINConv(nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh())), TAILS[tail]()
        self.pool, self.head, self.with_states = pool, nn.Linear(64, 2, bias=tail != "bare"), with_states
        for tensor in itertools.chain(self.parameters(), self.buffers()):
            tensor.data = tensor.data + 0.1 * torch.rand(tensor.shape) if tensor.dim() else tensor.data
        self.double().eval()

    def forward(self, data):
        states = self.tail(self.conv(data.x, data.edge_index))
        # The last graph has no nodes.
        scores = self.head(self.pool(states, data.batch, data.num_graphs + 1)).sigmoid()
        return (scores, states) if self.with_states else scores


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("pool", [global_add_pool, global_mean_pool, global_max_pool])
@pytest.mark.parametrize("with_states", [False, True])
def test_a_head_gives_the_eager_result_wherever_it_is_hoisted(tail, pool, with_states):
    model = Net(tail, pool, with_states)
    shared = gmv.share(model, always=True)
    for seed in (0, 1, 0):
        torch.testing.assert_close(
            shared(create_batch(seed)), model(create_batch(seed)), atol=1e-11, rtol=1e-11
        )
        model.tail[0].weight.data *= 1.1
    assert shared.report().shared_calls == 3


def test_hoisting_the_head_reduces_the_memo_size():
    def measure_memo_bytes(pool):
        shared = gmv.share(Net("affine", pool), always=True)
        shared(create_batch())
        return shared.report().memo_bytes

    assert measure_memo_bytes(global_mean_pool) < measure_memo_bytes(global_max_pool) / 2
