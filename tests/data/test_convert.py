import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

import gmv_graphdb as gmv
from gmv_graphdb.data.conversion import to_data, to_graph_batch
from gmv_graphdb.data.signature import ModelSignature, OutputSpec

X = torch.arange(6.0).view(3, 2)
EDGES = torch.tensor([[0, 1], [1, 2]])


def make_hetero_graph(people, cars):
    data = HeteroData()
    data["person"].x = torch.rand(people, 2)
    data["car"].num_nodes = cars
    owns = data["person", "owns", "car"]
    owns.edge_index = torch.stack([torch.arange(cars) % max(people, 1), torch.arange(cars)])
    owns.edge_attr = torch.rand(cars, 1)
    return data


def test_hetero_graphs_are_joined_and_selected_as_pyg_batches_them():
    datas = [
        make_hetero_graph(2, 3),
        make_hetero_graph(4, 0),
        make_hetero_graph(1, 2),
        make_hetero_graph(0, 0),
    ]
    for selected in ([0, 1, 2, 3], [0, 2], [1, 3]):
        actual = to_data(to_graph_batch(datas).select_graphs(np.array(selected))[0])
        expected = Batch.from_data_list([datas[position] for position in selected])
        for name in ("x", "batch", "ptr", "edge_index", "edge_attr"):
            torch.testing.assert_close(actual.collect(name), expected.collect(name))


def test_a_batch_whose_edges_are_interleaved_is_regrouped_in_order():
    edges = torch.tensor([[2, 0, 3, 1], [3, 1, 2, 0]])
    data = Data(
        x=torch.ones(4, 1), edge_index=edges, edge_attr=torch.arange(4), batch=torch.tensor([0, 0, 1, 1])
    )
    assert to_data(to_graph_batch(data)).edge_attr.tolist() == [1, 3, 0, 2]


def test_levels_come_from_sizes_and_from_names_where_sizes_coincide():
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    data = Data(x=X, edge_index=ring, edge_attr=X, charge=X, u=X[:1], root_index=ring[0], name="ring")
    graphs = to_graph_batch(data)
    assert {name: level for (_, name), level in graphs.levels.items()} == {
        "x": "node",
        "edge_attr": "edge",
        "charge": "node",
        "u": "graph",
    }
    assert {name for _, name in graphs.schema.others} == {"root_index", "name"}


@pytest.mark.parametrize("edges", [EDGES.int(), EdgeIndex(EDGES), EDGES.T.contiguous().T])
def test_any_form_of_edge_index_and_feature_round_trips(edges):
    x = X.bfloat16().requires_grad_()
    data = to_data(to_graph_batch(Data(x=x, edge_index=edges)))
    assert data.x.equal(x) and data.edge_index.equal(EDGES)


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        (Data(x=X, edge_index=EDGES + 1000), "holds 1000, but there are 3 nodes.*raw ids"),
        ([Data(x=X, edge_index=EDGES), Data(x=X, edge_index=EDGES - 1)], "graph 1 holds -1"),
        ([Data(x=X[:2], edge_index=EDGES), Data(x=X, edge_index=EDGES)], "graph 0 holds 2"),
        (Data(x=X, edge_index=EDGES.float()), "torch.long"),
        (Data(x=X, edge_index=torch.zeros(3, 2).long()), r"shape \[2, edges\]"),
        (Data(x=X, num_nodes=5), "3 rows for 5 nodes"),
        (Data(x=X.numpy()), "must be a tensor"),
        (Data(edge_index=EDGES), "number of nodes is unknown"),
        (Data(x=X, batch=torch.tensor([1, 0, 1])), "ascending"),
        (Data(x=X, edge_index=EDGES, batch=torch.tensor([0, 1, 1])), "joins graph 0 of a batch to graph 1"),
        ([Data(x=X), Data(x=X[:, :1])], "differ in `x`"),
        (
            HeteroData({"a": {"x": X}, ("a", "to", "b"): {"edge_index": EDGES}}),
            "'b' nodes, but there are none",
        ),
        (nx.Graph([(0, 1, {"weight": 1}), (1, 2)]), "same attributes"),
        ("molecules.csv", "Expected a graph, but got str"),
        (X, "Expected a graph, but got Tensor"),
        ([None], "got NoneType"),
    ],
)
def test_bad_graphs_are_refused_with_the_cause(graphs, message):
    with pytest.raises(gmv.Error, match=message):
        to_graph_batch(graphs)


def test_a_signature_round_trips_through_json():
    schema = to_graph_batch(make_hetero_graph(2, 3)).schema
    signature = ModelSignature(
        2, "both", schema.features, schema.node_types, schema.edge_types, "graph",
        (OutputSpec("node", "car", "float32", (4,)),), (((("dict", "car"),), 0),), ((None, "scale", "2.0"),),
    )  # fmt: skip
    assert ModelSignature.from_json(signature.to_json()) == signature


def test_the_results_of_an_output_group_are_packed_into_one_row_and_back():
    group = ("node", None)
    signature = ModelSignature(
        1, results=(OutputSpec(*group, "float32", (2,)), OutputSpec(*group, "int64", ()))
    )
    rows = signature.pack_rows(group, [X.numpy(), np.arange(3)])
    assert signature.to_floats(group, rows).tolist() == [[0, 1, 0], [2, 3, 1], [4, 5, 2]]
    assert (signature.from_floats(group, signature.to_floats(group, rows)) == rows).all()
    np.testing.assert_equal(
        signature.to_floats(group, signature.create_unknown(group)), [[np.nan, np.nan, 0]]
    )
