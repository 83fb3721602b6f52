"""Optimisations for large inputs: merging a hub's equal messages, and fusing linear layers."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, GINEConv, SAGEConv

import gmv_graphdb as gmv

WIDTH = 16
LAYERS = {
    "gcn": lambda: GCNConv(WIDTH, WIDTH),
    "gat": lambda: GATConv(WIDTH, WIDTH // 4, heads=4, edge_dim=WIDTH),
    "gine": lambda: GINEConv(nn.Linear(WIDTH, WIDTH)),
    **{
        reduction: lambda reduction=reduction: SAGEConv(WIDTH, WIDTH, aggr=reduction)
        for reduction in ("mean", "max", "min", "std")
    },
}


def make_hub_graph(seed):
    """Return a graph with few distinct feature rows, and about 60 edges into each of 50 hubs."""
    torch.manual_seed(seed)
    distinct_rows = torch.randn(3, WIDTH, dtype=torch.float64)
    edge_index = torch.stack([torch.randint(200, (3000,)), torch.randint(50, (3000,))])
    return distinct_rows[torch.randint(3, (200,))], edge_index, distinct_rows[torch.randint(2, (3000,))]


class Stack(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.convs = nn.ModuleList(LAYERS[layer]() for _ in range(2))
        self.reads_edges = layer in ("gat", "gine")

    def forward(self, x, edge_index, edge_attr):
        for conv in self.convs:
            x = (conv(x, edge_index, edge_attr) if self.reads_edges else conv(x, edge_index)).tanh()
        return x


@pytest.mark.parametrize("layer", LAYERS)
def test_hubs_get_the_eager_result(layer):
    torch.manual_seed(0)
    model = Stack(layer).double().eval()
    shared = gmv.share(model, always=True)
    for seed in range(3):
        torch.testing.assert_close(
            shared(*make_hub_graph(seed)), model(*make_hub_graph(seed)), atol=1e-9, rtol=1e-9
        )
    assert shared.report().shared_calls == 3


class Reduce(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction

    def forward(self, x, edge_index):
        messages = x[edge_index[0]]
        return x.scatter_reduce(0, edge_index[1][:, None].expand_as(messages), messages, self.reduction)


@pytest.mark.parametrize("reduction", ["sum", "prod", "amax"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool])
def test_integers_at_a_hub_overflow_as_they_do_in_torch(reduction, dtype):
    x, edge_index, _ = make_hub_graph(0)
    x, model = ((x * 20).long() | 1).to(dtype), Reduce(reduction).eval()
    assert torch.equal(gmv.share(model, always=True)(x, edge_index), model(x, edge_index))


def test_a_hub_costs_its_distinct_messages():
    def measure_shared_work(edges):
        edge_index = torch.stack([torch.arange(1, edges + 1), torch.zeros(edges, dtype=torch.long)])
        x = torch.randn(2, WIDTH)[torch.arange(edges + 1) % 2]
        shared = gmv.share(Reduce("sum").eval(), always=True)
        shared(x, edge_index)
        return shared.report().shared_work

    assert 0 < measure_shared_work(100) == measure_shared_work(10_000)


class Block(nn.Module):
    def __init__(self, bias, with_products):
        super().__init__()
        self.conv, self.linear = SAGEConv(WIDTH, 64), nn.Linear(64, 64, bias=bias)
        self.norm, self.with_products = nn.BatchNorm1d(64), with_products
        for tensor in self.norm.running_mean, self.norm.running_var, self.norm.weight.data:
            tensor.uniform_(0.5, 2)

    def forward(self, x, edge_index):
        products = self.linear(self.conv(x, edge_index))
        states = self.norm(products).relu()
        return states + products if self.with_products else states


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("with_products", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_linear_layer_with_a_batch_norm_and_relu_gives_the_eager_result(bias, with_products, dtype):
    torch.manual_seed(0)
    model = Block(bias, with_products).to(dtype).eval()
    x, edge_index = torch.randn(3000, WIDTH, dtype=dtype), torch.randint(3000, (2, 3000))
    x[0, 0] = torch.nan
    expected = model(x, edge_index)
    assert expected[0].isnan().all()
    torch.testing.assert_close(gmv.share(model, always=True)(x, edge_index), expected, equal_nan=True)


def test_a_wide_layer_with_one_distinct_row_is_shared():
    model, x = nn.Linear(2048, 1024).eval(), torch.ones(50, 2048)
    shared = gmv.share(model, always=True)
    torch.testing.assert_close(shared(x), model(x))
    assert shared.report().shared_calls == 1
