import pytest
import torch
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

import gmv_graphdb as gmv
from tests.live.helpers import Net


def make_path(*sizes):
    count = len(sizes)
    return Data(
        torch.tensor(sizes).float()[:, None], torch.stack([torch.arange(count - 1), torch.arange(1, count)])
    )


def test_novelty_is_the_first_round_that_no_view_has(db, index_name):
    db.index(index_name, Net()).add(make_path(0, 0, 0, 0))
    index = db.index(index_name)
    assert index.novelty(make_path(0, 0, 0)).tolist() == [3, 3, 3]
    assert index.novelty([make_path(0, 9, 0, 0, 0), gmv.Graph(make_path(9)), make_path(0)]).tolist() == [
        3,
        0,
        1,
        2,
        3,
        0,
        3,
    ]
    assert index.novelty(make_path(9)).tolist() == [0]


def test_an_index_without_views_says_so(db, index_name):
    index = db.index(index_name, Net())
    index.predict(make_path(0, 1), remember=True)
    with pytest.raises(gmv.Error, match="holds no views"):
        index.novelty(make_path(0, 1))


class Typed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({("a", name, "a"): SAGEConv(1, 1) for name in ("reads", "writes")})

    def forward(self, x_dict, edge_index_dict):
        return self.conv(x_dict, edge_index_dict)


def test_an_edge_type_that_the_views_lack_is_new_only_where_it_occurs(db, index_name):
    data = HeteroData(a={"x": torch.ones(3, 1)})
    data["a", "reads", "a"].edge_index = torch.tensor([[0], [1]])
    db.index(index_name, Typed().eval()).add(data)
    data["a", "writes", "a"].edge_index = torch.tensor([[0], [2]])
    assert db.index(index_name).novelty(data)["a"].tolist() == [2, 2, 1]
