import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import from_networkx

import gmv_graphdb as gmv
from gmv_graphdb.transforms import AnchorDistances, ClosedWalks, parse_transform

edge_lists = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=20)


def make_graph(edges, node_count=7, dtype=torch.int64):
    return Data(
        x=torch.zeros(node_count, 1, dtype=dtype), edge_index=torch.tensor(edges).long().view(-1, 2).T
    )


def compute_power_diagonals(data, length):
    adjacency = np.zeros((data.num_nodes, data.num_nodes), np.int64)
    np.add.at(adjacency, tuple(data.edge_index.numpy()), 1)
    return np.stack([np.linalg.matrix_power(adjacency, k).diagonal() for k in range(1, length + 1)], axis=1)


@given(edge_lists, st.integers(1, 9))
def test_counts_are_the_diagonals_of_the_powers_with_direction_loops_and_repeats(edges, length):
    data = make_graph(edges)
    assert ClosedWalks(length)(data).x[:, 1:].tolist() == compute_power_diagonals(data, length).tolist()


def test_deduplicated_neighbours_of_a_hub_get_exact_counts():
    random = np.random.default_rng(0)
    spokes = [(0, leaf) for leaf in range(1, 120)] * 5 + [(leaf, 0) for leaf in range(1, 100)] * 4
    data = make_graph(spokes + random.integers(60, size=(90, 2)).tolist(), node_count=120)
    assert ClosedWalks(5)(data).x[:, 1:].tolist() == compute_power_diagonals(data, 5).tolist()


def test_a_large_star_needs_no_square_matrix():
    leaves = torch.arange(1, 200_001)
    spokes = torch.stack([leaves * 0, leaves])
    data = Data(edge_index=torch.cat([spokes, spokes.flip(0)], dim=1), x=torch.zeros(200_001, 0).long())
    assert ClosedWalks(4)(data).x[:2].tolist() == [[0, 200_000, 0, 200_000**2], [0, 1, 0, 200_000]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_counts_are_exact_up_to_the_length_that_the_error_names(dtype):
    data = make_graph(list(nx.complete_graph(5).to_directed().edges), 5, dtype)
    with pytest.raises(gmv.Error, match="overflow") as raised:
        ClosedWalks(100)(data)
    length = int(str(raised.value).split("below ")[1].split(",")[0].rstrip(".")) - 1
    assert int(ClosedWalks(length)(data).x[0, -1]) == (4**length + 4 * (-1) ** length) // 5
    with pytest.raises(gmv.Error, match="overflow"):
        ClosedWalks(length + 1)(data)


def test_walks_that_never_close_do_not_overflow():
    ladder = make_graph([(node, node + 1) for node in range(99)] * 8, node_count=100)
    assert not ClosedWalks(90)(ladder).x.any()


@pytest.mark.parametrize("transform", [ClosedWalks(4), AnchorDistances(3), AnchorDistances([2, 0])])
def test_a_batch_is_treated_graph_by_graph_and_left_unchanged(transform):
    graphs = [from_networkx(graph) for graph in (nx.cycle_graph(3), nx.path_graph(6), nx.star_graph(4))]
    batch = Batch.from_data_list(graphs)
    for batched, separate in zip(transform(batch).to_data_list(), map(transform, graphs), strict=True):
        assert torch.equal(batched.x, separate.x)
    assert batch.x is None
    assert batch.to_data_list()[0].x is None


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"),
    [(torch.uint8, torch.int64), (torch.bool, torch.float32), (torch.bfloat16, torch.float32)],
)
def test_narrow_features_are_widened(input_dtype, expected_dtype):
    triangle = from_networkx(nx.cycle_graph(3))
    triangle.x = torch.ones(3, dtype=input_dtype)
    x = ClosedWalks(3)(triangle).x
    assert (x.dtype, x[0].tolist()) == (expected_dtype, [1, 0, 2, 2])


def test_gradients_reach_the_original_features():
    data = make_graph([(0, 1)], dtype=torch.float32)
    ClosedWalks(2)(Data(x=data.x.requires_grad_(), edge_index=data.edge_index)).x.sum().backward()
    assert data.x.grad.tolist() == [[1.0]] * 7


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (make_graph([(0, 7)]), "leaves its graph"),
        (make_graph([(-1, 0)]), "leaves its graph"),
        (
            Data(x=torch.ones(2), edge_index=torch.tensor([[0], [1]]), batch=torch.arange(2)),
            "leaves its graph",
        ),
        (Data(x=torch.ones(2), edge_index=torch.zeros(2, 1)), "must be integers"),
        (HeteroData(), "to_homogeneous"),
    ],
)
def test_an_invalid_graph_is_refused(data, cause):
    with pytest.raises(gmv.Error, match=cause):
        ClosedWalks(3)(data)


@pytest.mark.parametrize("length", [0, -1, 2.5, "3", 10**9])
def test_a_length_out_of_range_is_refused(length):
    with pytest.raises(gmv.Error, match="from 1 to 1024"):
        ClosedWalks(length)


def test_transforms_are_parsed_by_name():
    assert parse_transform("Closed_Walks:6").length == 6
    assert parse_transform("anchors:4").anchors == 4
    assert parse_transform("anchors-at:0, 5").anchors == [0, 5]
    with pytest.raises(gmv.Error, match="closed-walks:LENGTH"):
        parse_transform("walks")
