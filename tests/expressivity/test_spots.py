import itertools

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GraphConv, aggr
from torch_geometric.utils import from_networkx, from_smiles, to_networkx

import gmv_graphdb as gmv
from gmv_graphdb.expressivity import duplicates
from gmv_graphdb.transforms import AnchorDistances, ClosedWalks

C3, C4, C6 = (nx.cycle_graph(size) for size in (3, 4, 6))
TWO_C3 = nx.disjoint_union(C3, C3)
DECALIN, BICYCLOPENTYL = "C1CCC2CCCCC2C1", "C1CCC(C1)C1CCCC1"


@st.composite
def generate_small_graphs(draw):
    size = draw(st.integers(1, 4))
    node = st.integers(0, size - 1)
    edges = draw(st.lists(st.tuples(node, node), max_size=4))
    x = draw(st.lists(st.sampled_from([1.0, 1.0, 2.0]), min_size=size, max_size=size))
    return Data(x=torch.tensor(x).double()[:, None], edge_index=torch.tensor(edges).long().view(-1, 2).T)


def make_shrikhande_graph():
    steps = [(0, 1), (1, 0), (1, 1)]
    cells = itertools.product(range(4), repeat=2)
    return nx.Graph(((a, b), ((a + c) % 4, (b + d) % 4)) for a, b in cells for c, d in steps)


def test_mean_readout_merges_all_cycles_and_sum_readout_those_of_equal_size():
    cycles = [C3, C4, C6, TWO_C3]
    assert gmv.blind_spots(cycles, rounds=3, readout="mean").groups == [[0, 1, 2, 3]]
    assert gmv.blind_spots(cycles, rounds=3, readout="sum").groups == [[2, 3]]
    encoded = [ClosedWalks(4)(from_networkx(cycle)) for cycle in cycles]
    assert gmv.blind_spots(encoded, rounds=3, readout="sum").groups == []


def test_max_readout_also_ignores_proportions():
    graphs = [Data(x=torch.tensor(x).float()[:, None]) for x in ([0, 1], [0, 0, 1, 1], [0, 0, 1], [0])]
    actual = {readout: gmv.blind_spots(graphs, readout=readout).groups for readout in ("sum", "mean", "max")}
    assert actual == {"sum": [], "mean": [[0, 1]], "max": [[0, 1, 2]]}


def test_depth_separates_what_a_shallow_model_cannot():
    graphs = [nx.path_graph(9), nx.disjoint_union(nx.path_graph(5), C4)]
    assert [bool(gmv.blind_spots(graphs, rounds).groups) for rounds in (0, 2, 3, None)] == [1, 1, 0, 0]


def test_an_anchor_distinguishes_the_symmetric_nodes_of_a_path():
    path = from_networkx(nx.path_graph(6))
    assert gmv.blind_spots(path, level="node").groups == [[0, 5], [1, 4], [2, 3]]
    assert gmv.blind_spots(AnchorDistances([0])(path), level="node").groups == []


def test_closed_walks_separate_decalin_from_bicyclopentyl():
    molecules = [from_smiles(smiles) for smiles in (DECALIN, "CCO", BICYCLOPENTYL, "OCC")]
    spots = gmv.blind_spots(molecules)
    assert (spots.groups, spots.duplicates) == ([[0, 2]], [[1, 3]])
    assert gmv.blind_spots(map(ClosedWalks(5), molecules)).groups == []


@given(
    st.lists(generate_small_graphs(), min_size=2, max_size=6),
    st.sampled_from(["sum", "mean", "max"]),
    st.integers(0, 3),
)
def test_a_real_model_gives_one_output_to_each_group(graphs, readout, rounds):
    graphs = [
        *graphs,
        Data(**{name: Batch.from_data_list(graphs[:1] * 2)[name] for name in ("x", "edge_index")}),
    ]
    batch = Batch.from_data_list(graphs)
    torch.manual_seed(0)
    hidden = batch.x
    for _ in range(rounds):
        hidden = GraphConv(hidden.size(1), 8).double()(hidden, batch.edge_index).sin()
    pooled = aggr.MultiAggregation([readout])(hidden, batch.batch)
    spots = gmv.blind_spots(graphs, rounds, readout)
    assert readout == "sum" or any({0, len(graphs) - 1} <= set(group) for group in spots.groups)
    for output, groups in (
        (pooled, spots.groups),
        (hidden, gmv.blind_spots(batch, rounds, level="node").groups),
    ):
        for group in groups:
            assert torch.allclose(output[group], output[group[0]])


@given(st.lists(generate_small_graphs(), min_size=2, max_size=6), st.randoms())
def test_duplicates_are_exactly_the_isomorphic_graphs(graphs, random):
    order = torch.tensor(random.sample(range(graphs[0].num_nodes), graphs[0].num_nodes))
    graphs = [*graphs, Data(x=graphs[0].x[order.argsort()], edge_index=order[graphs[0].edge_index])]
    networkx_graphs = [to_networkx(graph, ["x"], to_multi=True) for graph in graphs]
    pairs = itertools.combinations(range(len(graphs)), 2)
    expected = {
        (a, b) for a, b in pairs if nx.is_isomorphic(networkx_graphs[a], networkx_graphs[b], dict.__eq__)
    }
    actual = gmv.blind_spots(graphs, rounds=1).duplicates
    assert {
        distinct_sources for group in actual for distinct_sources in itertools.combinations(group, 2)
    } == expected


def test_graphs_with_equal_closed_walks_need_the_isomorphism_search(monkeypatch):
    rooks = nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4))
    shuffled = nx.Graph(sorted(rooks.edges, key=lambda edge: hash(edge) % 7))
    spots = gmv.blind_spots([rooks, make_shrikhande_graph(), shuffled])
    assert (spots.groups, spots.duplicates, spots.undecided) == ([[0, 1, 2]], [[0, 2]], [])
    monkeypatch.setattr(duplicates, "MAX_STEPS", 5)
    assert gmv.blind_spots([rooks, make_shrikhande_graph()]).undecided == [[0, 1]]


def test_direction_and_features_follow_the_model():
    shared_source, distinct_sources = (
        Data(edge_index=torch.tensor([sources, [2, 3]]), num_nodes=4) for sources in ([0, 0], [0, 1])
    )
    assert gmv.blind_spots([shared_source, distinct_sources]).groups == [[0, 1]]
    assert gmv.blind_spots([shared_source, distinct_sources], direction="both").groups == []
    shared_source.charge, distinct_sources.charge = torch.zeros(4), torch.ones(4)
    assert gmv.blind_spots([shared_source, distinct_sources], features=["charge"]).groups == []


def test_typed_nodes_are_counted_graph_by_graph():
    graph = HeteroData()
    graph["user"].x, graph["user"].y, graph["item"].x = torch.ones(2, 1), torch.arange(2), torch.ones(1, 1)
    graph["item", "to", "user"].edge_index = torch.tensor([[0, 0], [0, 1]])
    spots = gmv.blind_spots([graph, graph], level="node", labels="y")
    assert (spots.groups, spots.conflicts, spots.best_accuracy) == (
        [[0, 1, 3, 4], [2, 5]],
        [[0, 1, 3, 4]],
        0.5,
    )
    assert gmv.blind_spots([graph, graph]).duplicates == [[0, 1]]


@pytest.mark.parametrize("labels", [["a", "b", "a", "c", "d", ""], [1, 0, "1.0", 2, 3, None]])
def test_classes_give_the_best_accuracy_over_the_labelled_graphs(labels):
    spots = gmv.blind_spots([C6, TWO_C3, C6, C3, C3, C4], labels=labels)
    assert (spots.conflicts, spots.duplicate_conflicts) == ([[0, 1, 2]], [[3, 4]])
    assert (spots.best_accuracy, spots.least_mae) == (3 / 5, None)


def test_regression_labels_give_the_minimum_errors():
    spots = gmv.blind_spots([C6, TWO_C3, C6, C3], labels=torch.tensor([[0.5], [3.5], [0.5], [9.0]]))
    assert (spots.least_mae, spots.least_rmse) == pytest.approx((3 / 4, (6 / 4) ** 0.5))
    assert gmv.blind_spots([C6, TWO_C3], labels=[1, 3], task="regression").least_mae == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"readout": "median"}, "readout 'median'. Choose from sum, mean, max"),
        ({"rounds": -1}, "rounds"),
        ({"level": "edge"}, "level 'edge'"),
        ({"labels": "y"}, "no tensor 'y'"),
        ({"labels": [1, 2]}, "3 graphs"),
        ({"labels": [None, "", float("nan")]}, "No graph has a label"),
        ({"labels": [0.5, 1.5, ">10"]}, "'>10' is not a number"),
        ({"features": ["charge"]}, "feature 'charge'"),
    ],
)
def test_invalid_options_name_the_cause(options, cause):
    with pytest.raises(gmv.Error, match=cause):
        gmv.blind_spots([C3, C4, C6], **options)


def test_refinement_that_does_not_converge_requires_rounds():
    chain = Data(edge_index=torch.stack([torch.arange(1100), torch.arange(1, 1101)]), num_nodes=1101)
    with pytest.raises(gmv.Error, match="Give `rounds`"):
        gmv.blind_spots(chain, level="node")
