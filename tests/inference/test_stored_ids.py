"""Generation ids that release 0.1.0 computed. Stored answers are found by id, so never update these."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import (
    BatchNorm,
    GATConv,
    GCNConv,
    GINEConv,
    HeteroConv,
    SAGEConv,
    global_add_pool,
    global_mean_pool,
)
from torch_geometric.nn.models import GAT, GCN, GIN, GraphSAGE

EDGE_TYPES = [("person", "knows", "person"), ("person", "owns", "car"), ("car", "carries", "person")]


class TwoLayerModel(torch.nn.Module):
    def __init__(self, conv_class, **options):
        super().__init__()
        self.first = conv_class(2, 4, **options)
        self.second = conv_class(4, 3, **options)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


class PooledGine(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.first = GINEConv(torch.nn.Linear(2, 4), edge_dim=3)
        self.norm = BatchNorm(4)
        self.second = GINEConv(torch.nn.Linear(4, 4), edge_dim=3, train_eps=True)
        self.pool = pool
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x, edge_index, edge_attr, batch):
        x = self.norm(self.first(x, edge_index, edge_attr)).relu()
        return self.head(self.pool(self.second(x, edge_index, edge_attr), batch))


class HeteroSage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({edge_type: SAGEConv(2, 3) for edge_type in EDGE_TYPES})

    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)


def make_features(row_count, column_count, dtype):
    return (torch.arange(row_count * column_count) % 3).view(row_count, column_count).to(dtype)


def make_graph(dtype, *, edge_features=False):
    edge_index = torch.tensor([[0, 1, 1, 2, 2, 3, 4], [1, 0, 2, 1, 3, 2, 0]])
    data = Data(x=make_features(5, 2, dtype), edge_index=edge_index)
    if edge_features:
        data.edge_attr = make_features(7, 3, dtype)
    return data


def make_molecule(dtype):
    return make_graph(dtype, edge_features=True)


def make_hetero_graph(dtype):
    data = HeteroData()
    data["person"].x = make_features(3, 2, dtype)
    data["car"].x = make_features(2, 2, dtype)
    for edge_type in EDGE_TYPES:
        data[edge_type].edge_index = torch.tensor([[0, 1, 1], [1, 0, 1]])
    return data


def set_deterministic_weights(model):
    """Assign multiples of 1/64, which are exact on every processor and need no random generator."""
    for offset, (_, parameter) in enumerate(sorted(model.named_parameters())):
        numerators = (torch.arange(parameter.numel()) * 37 + offset * 11) % 101 - 50
        parameter.data.copy_(numerators.view_as(parameter) / 64)


# Name: (model factory, graph factory, dtype, generation id in the index "stored ids").
CASES = {
    "gcn": (lambda: TwoLayerModel(GCNConv), make_graph, torch.float32, "4fc97d8141307125"),
    "gcn float64": (lambda: TwoLayerModel(GCNConv), make_graph, torch.float64, "c24f73d39c1b9300"),
    "sage": (lambda: TwoLayerModel(SAGEConv), make_graph, torch.float32, "3c5a39a94f3ec317"),
    "sage max": (lambda: TwoLayerModel(SAGEConv, aggr="max"), make_graph, torch.float32, "6598f97305e287b0"),
    "gat": (lambda: TwoLayerModel(GATConv), make_graph, torch.float32, "cca1c373fc08d2e6"),
    "gine sum": (lambda: PooledGine(global_add_pool), make_molecule, torch.float32, "902ae2b27134ab18"),
    "gine mean": (lambda: PooledGine(global_mean_pool), make_molecule, torch.float32, "85f12cf0b7fe2cfa"),
    "hetero": (HeteroSage, make_hetero_graph, torch.float32, "5d815d2f238ed633"),
    "models.GCN": (lambda: GCN(2, 4, 3), make_graph, torch.float32, "2d8ae28ce20f4426"),
    "models.GraphSAGE": (lambda: GraphSAGE(2, 4, 2, jk="cat"), make_graph, torch.float32, "bd6ed6bd1b71f290"),
    "models.GAT": (lambda: GAT(2, 4, 2, heads=2), make_graph, torch.float32, "34e7bc2112b757f7"),
    "models.GIN": (lambda: GIN(2, 4, 2, norm="batch_norm"), make_graph, torch.float32, "d1fda97367d8dfb4"),
}


@pytest.mark.parametrize("name", CASES)
def test_generation_id_is_unchanged(db, name):
    if torch.__version__ < "2.15" and any(layer in name.lower() for layer in ("gcn", "gat")):
        pytest.skip(
            "the ids are those of torch 2.15; torch 2.8 traces an extra slice when it adds self-loops"
        )
    make_model, make_input, dtype, expected_id = CASES[name]
    model = make_model().to(dtype).eval()
    set_deterministic_weights(model)
    # The index name enters the id. Nothing is written, so test runs can share it.
    index = db.index("stored ids", model)
    index.predict(make_input(dtype))
    assert index.model_id == expected_id
