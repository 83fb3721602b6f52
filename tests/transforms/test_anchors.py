import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

import gmv_graphdb as gmv
from gmv_graphdb.transforms import AnchorDistances

edge_lists = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=20)


def make_graph(edges):
    return Data(x=torch.zeros(8, 1), edge_index=torch.tensor(edges).long().view(-1, 2).T)


def count_distinct_rows(data):
    return len(data.x.unique(dim=0))


@pytest.mark.parametrize("size", [6, 1000])
def test_greedy_selection_picks_one_end_of_a_path(size):
    path, transform = from_networkx(nx.path_graph(size)), AnchorDistances(3)
    assert transform.choose(path) in ([0], [size - 1])
    encoded = transform(path)
    assert count_distinct_rows(encoded) == size
    assert (encoded.x[:, 1:] == -1).all()


@given(edge_lists, st.lists(st.integers(0, 7), min_size=1, max_size=3))
def test_distances_are_those_of_networkx(edges, anchors):
    graph = nx.DiGraph(edges)
    graph.add_nodes_from(range(8))
    lengths = [nx.shortest_path_length(graph, anchor) for anchor in anchors]
    expected = [[0] + [length.get(node, 99) for length in lengths] for node in range(8)]
    assert AnchorDistances(anchors, unreachable=99)(make_graph(edges)).x.tolist() == expected


@given(edge_lists)
def test_a_large_budget_separates_all_nodes_and_the_last_anchor_was_needed(edges):
    data = make_graph(edges)
    selected = AnchorDistances(8).choose(data)
    encoded = AnchorDistances(selected)(data)
    assert torch.equal(AnchorDistances(8)(data).x[:, : 1 + len(selected)], encoded.x)
    assert count_distinct_rows(encoded) == 8 > len(encoded.x[:, :-1].unique(dim=0))


@given(edge_lists, st.permutations(range(8)))
def test_renumbering_the_nodes_gives_the_same_rows(edges, order):
    renumbered = [(order[source], order[target]) for source, target in edges]
    first, second = (
        AnchorDistances(3)(make_graph(edge_list)).x.tolist() for edge_list in (edges, renumbered)
    )
    assert sorted(first) == sorted(second)


def test_the_budget_limits_the_anchor_count():
    star = from_networkx(nx.star_graph(6))
    assert len(AnchorDistances(2).choose(star)) == 2
    assert count_distinct_rows(AnchorDistances(2)(star)) == 4


def test_nodes_that_differ_already_need_no_anchor():
    assert AnchorDistances(2).choose(Data(x=torch.arange(4.0))) == []


@pytest.mark.parametrize("anchors", [[6], [0, -1], [10**30], [1.5], torch.tensor([9])])
def test_an_anchor_outside_the_graph_is_refused(anchors):
    with pytest.raises(gmv.Error, match="outside"):
        AnchorDistances(anchors)(from_networkx(nx.path_graph(6)))
