import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import to_dense_batch

import gmv_graphdb as gmv
from scripts.layers.graphs import WIDTH, create_batch


def rank_inside_try(h, data):
    try:
        return h[:, 0].argsort()
    except RuntimeError:
        return h


TIE_PRONE = {
    "top-k pooling": lambda h, d: gnn.pool.select.topk.topk(h[:, 0], 0.5, d.batch),
    "best node": lambda h, d: h.argmax(0),
    "best of all": lambda h, d: h.argmin(),
    "transposed": lambda h, d: h.T.topk(3).indices,
    "a row a graph": lambda h, d: to_dense_batch(h[:, 0], d.batch)[0].argsort(dim=1),
    "distinct states": lambda h, d: h.unique(dim=0),
    "in NumPy": lambda h, d: torch.from_numpy(h.numpy()[:, 0].argsort()),
    "in a list": lambda h, d: torch.tensor(sorted(range(len(h)), key=h[:, 0].tolist().__getitem__)),
    "item by item": lambda h, d: torch.tensor(sorted(range(len(h)), key=lambda row: h[row, 0].item())),
    "by comparing scalars": lambda h, d: torch.tensor(sorted(range(len(h)), key=lambda row: h[row, 0])),
    "after random numbers": lambda h, d: (h[:, 0] + torch.rand(len(h))).argsort(),
    "equal to a graph's best": lambda h, d: h == gnn.global_max_pool(h, d.batch)[d.batch],
    "equal to the best": lambda h, d: h[:, 0] >= h[:, 0].max(),
    "inside try": rank_inside_try,
}
SAFE = {
    "classes": lambda h, d: (h.argmax(1), h.topk(2).values),
    "classes after a statistic": lambda h, d: (h - h.mean()).argmax(-1),
    "thresholds": lambda h, d: (h > 0, h[:, 0] > h[:, 1], h >= h.amax(1, keepdim=True)),
    "input values": lambda h, d: h[d.x[:, 0].argsort(stable=True)],
    "integers": lambda h, d: h[d.edge_index[0].argsort(stable=True) % len(h)],
}


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.finish = gnn.SAGEConv(WIDTH, 16).double(), finish
        self.eval()

    def forward(self, data):
        return self.finish(self.conv(data.x, data.edge_index), data)


@torch.no_grad()
def compare_with_eager(finish):
    model, data, results = Net(finish), create_batch(), []
    shared = gmv.share(model, always=True)
    for function in shared, model:
        torch.manual_seed(1)
        results.append(function(data))
    torch.testing.assert_close(*results)
    return shared.report()


@pytest.mark.parametrize("name", TIE_PRONE)
def test_a_model_that_ranks_rows_runs_eagerly(name):
    report = compare_with_eager(TIE_PRONE[name])
    assert report.shared_calls == 0
    assert "rank" in report.plain_reason or "memory" in report.plain_reason


@pytest.mark.parametrize("name", SAFE)
def test_other_rankings_are_shared(name):
    assert compare_with_eager(SAFE[name]).shared_calls == 1
