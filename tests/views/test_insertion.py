import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import DirGNNConv, GATConv, GCNConv, GINEConv, SAGEConv

import gmv_graphdb as gmv
from gmv_graphdb.inference import query
from gmv_graphdb.store import batches
from tests.inference.cases import (
    HeteroModel,
    NodeModel,
    PooledModel,
    assert_close,
    make_eval_model,
    make_graph,
    make_graphs,
    make_hetero_graph,
    run_per_graph,
    run_pooled_per_graph,
)
from tests.views.helpers import assert_consistent, make_path, make_paths


def list_graph_names(index):
    return sorted(view.graph for view in index.views())


def test_added_graphs_are_answered_without_the_model(db, index, model):
    added = index.add(make_graphs())
    answer = db.index(index.name).predict(make_graphs())
    assert set(answer.route) == {"view_exact"}
    assert_close(answer.output, run_per_graph(model, make_graphs()))
    assert sorted(added.views) == [view.id for view in index.views()]
    assert_consistent(index)


@pytest.mark.parametrize("minimise", [True, False])
def test_adding_the_same_graphs_again_changes_nothing(index, minimise):
    inputs = [make_path("abba"), make_path("abba"), make_path("ab")]
    index.add(inputs, minimise=minimise)
    before = index.stats()
    index.add(inputs[::-1], minimise=minimise)
    assert index.stats() == before
    assert before.views == (2 if minimise else 3)


def test_stats_report_what_minimising_saved(index):
    added = index.add(make_paths("abba", "abba", "aba"))
    stats = index.stats()
    assert (added.offered, added.pruned) == (3, 1)
    # The two b of abba are neighbours, so both stay. Their outputs are kept once.
    assert (stats.views, stats.nodes, stats.outputs) == (2, 5, 4)
    assert (stats.pruned_views, stats.added_nodes, stats.added_outputs) == (1, 11, 11)
    assert stats.saving == pytest.approx(7 / 11)


def make_bidirectional_conv(channels, out):
    return DirGNNConv(SAGEConv(channels, out))


def make_reversed_conv(channels, out):
    return SAGEConv(channels, out, flow="target_to_source")


@pytest.mark.parametrize("conv", [GCNConv, GATConv, make_bidirectional_conv, make_reversed_conv])
@pytest.mark.parametrize("seeded", [False, True])
def test_the_model_gives_the_stored_outputs_on_a_minimised_view(db, index_name, conv, seeded):
    model = make_eval_model(NodeModel, conv)
    index, inputs = db.index(index_name, model), [*make_graphs(3), make_path("a" * 12)]
    added = index.add(inputs, range(0, 39, 3) if seeded else None)
    assert index.stats().nodes < index.stats().added_nodes or conv is make_bidirectional_conv
    for view in map(index.view, added.views):
        stored = ~view.output.isnan().any(dim=1)
        assert stored.sum() == (1 if seeded else view.num_nodes)
        assert_close(run_per_graph(model, view)[stored], view.output[stored])


class BondModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.conv = torch.nn.Embedding(3, 2), GINEConv(torch.nn.Linear(2, 2), edge_dim=1)

    def forward(self, z, edge_index, edge_attr):
        return self.conv(self.atoms(z), edge_index, edge_attr)[:, 0]


def test_a_view_keeps_features_of_any_name_shape_and_dtype(db, index_name):
    model, data = make_eval_model(BondModel), make_path("aaaa")
    data = Data(
        z=torch.tensor([2, 1, 1, 2]), edge_index=data.edge_index, edge_attr=torch.ones(6, 1).double() / 3
    )
    index = db.index(index_name, model)
    view = index.view(index.add(data).views[0])
    assert (view.z.tolist(), view.count.tolist(), view.origin) == ([2, 1, 1], [2, 1, 1], [0, 1, 2])
    assert_close(run_per_graph(model, view, ("z", "edge_index", "edge_attr")), view.output)


@pytest.mark.parametrize("nodes", [None, {"car": [0, 3], "person": [1]}])
def test_a_typed_view_gives_its_stored_outputs(db, index_name, nodes):
    model = make_eval_model(HeteroModel)
    index = db.index(index_name, model)
    views = [index.view(view) for view in index.add(make_hetero_graph(), nodes, minimise=nodes is None).views]
    assert len(views) == (1 if nodes is None else 3)
    for view in views:
        for node_type, output in model(view.x_dict, view.edge_index_dict).items():
            stored = ~view[node_type].output.isnan().any(dim=1)
            assert_close(output[stored], view[node_type].output[stored])


def test_a_pooled_view_is_the_whole_graph_with_its_output(db, index_name):
    model = make_eval_model(PooledModel)
    index = db.index(index_name, model)
    added = index.add(Batch.from_data_list(make_paths("aab", "baa", "abab")))
    assert list_graph_names(index) == ["aab", "abab"]
    for view in map(index.view, added.views):
        assert_close(run_pooled_per_graph(model, view), view.output)
    assert_close(
        db.index(index_name).predict(make_path("baa")).output, run_pooled_per_graph(model, make_path("baa"))
    )
    assert index.trim(max_views=0) == 2
    assert index.stats().answers == 0


def test_a_seed_view_stores_the_seeds_output_alone(db, index, model):
    data = make_path("aababbbaab")
    index.add(gmv.Graph(data), nodes=[4])
    (view,) = index.views()
    assert (view.seed, view.outputs) == (4, 1)
    assert set(index.view(view.id).origin) <= {2, 3, 4, 5, 6}
    answer = db.index(index.name).predict(data)
    assert (answer.route == "view_exact").nonzero()[0].tolist() == [4]
    assert_close(answer.output[4], run_per_graph(model, data)[4])


def test_a_view_as_networkx_keeps_the_users_names(index):
    inputs = nx.Graph([("`x`", "y"), ("y", "z")], name="it's")
    nx.set_node_attributes(inputs, {"`x`": [1.0, 0], "y": [0, 1.0], "z": [0, 1.0]}, "x")
    index.model.float()
    view = index.view(index.add(inputs).views[0], networkx=True)
    assert view.graph["origin"] == "it's"
    assert [origin for _, origin in view.nodes(data="origin")] == ["`x`", "y", "z"]
    assert view.number_of_edges() == 4


@pytest.mark.parametrize("calls", [[[0, 1, 2]], [[0], [1], [2]], [[2], [1], [0]], [[0, 2], [1]]])
def test_a_dominated_view_is_pruned_in_any_insertion_order(index, calls):
    inputs = make_paths("aaaaa", "aaaaaab", "bb")
    for call in calls:
        index.add([inputs[position] for position in call])
    assert list_graph_names(index) == ["aaaaaab", "bb"]
    assert index.stats().pruned_views == 1
    assert_consistent(index)


def test_views_added_without_minimising_are_never_pruned(index):
    index.add(make_paths("aaaaa"), minimise=False)
    index.add(make_paths("aaaaaab"))
    assert list_graph_names(index) == ["aaaaa", "aaaaaab"]


@pytest.mark.parametrize("window", [1, 400_000])
def test_a_budget_keeps_the_views_that_cover_most(index, monkeypatch, window):
    monkeypatch.setattr(query, "WINDOW", window)
    added = index.add(make_paths("aab", "bb", "a" * 9, "bb", "a" * 8, "bb", "a"), max_views=2)
    assert (list_graph_names(index), added.offered) == (["a" * 9, "bb"], 7)
    index.add(make_paths("aab", "bb", "a"), max_views=1)
    assert list_graph_names(index) == ["a" * 9, "aab", "bb"]
    assert_consistent(index)


def test_a_graph_larger_than_a_transaction_is_one_view(index, model, monkeypatch):
    monkeypatch.setattr(batches, "MAX_ROWS", 16)
    data = make_graph(60, 90)
    view = index.view(index.add(data, minimise=False).views[0])
    assert_close(view.output, run_per_graph(model, data))
    assert_close(run_per_graph(model, view), view.output)


class RandomModel(torch.nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_nothing_is_stored_without_a_certificate(db, index_name):
    index = db.index(index_name, make_eval_model(RandomModel))
    with pytest.warns(UserWarning, match="2 of 2 views were not stored"):
        added = index.add(make_graphs(2))
    assert (added.views, added.skipped, index.stats().answers) == ((), 2, 0)
    with pytest.raises(gmv.Error, match=r"min_rounds does not apply.*no certificate"):
        index.predict(make_graph(), min_rounds=0)


def test_invalid_arguments_of_add_and_view_are_rejected(db, index):
    assert index.add([]).offered == 0
    for attempt, message in [
        (lambda: index.add(make_path("ab"), max_views=-1), "max_views must be an integer, 0 or more"),
        (lambda: index.add(make_path("ab"), nodes=[2]), "outside the graph.*0 to 1"),
        (lambda: db.index(index.name).add(make_path("ab")), "needs the model"),
        (lambda: index.view("nothing"), "no view 'nothing'"),
    ]:
        with pytest.raises(gmv.Error, match=message):
            attempt()
    assert index.stats().views == 0


def test_a_graph_in_neo4j_is_added_under_its_own_keys(db, index):
    label = index.name
    db.driver.execute_query(
        f"CREATE (:{label} {{key: 70, x: [1.0, 0.0]}})-[:NEXT]->(:{label} {{key: 71, x: [0.0, 1.0]}})"
    )
    db.driver.execute_query(f"CREATE INDEX {label} FOR (n:{label}) ON (n.key)")
    index.model.float()
    live = db.graph(labels=[label], types=["NEXT"], key="key", features=["x"])
    index.add(live, nodes=[71])
    assert [view.seed for view in index.views()] == [71]
    assert [(found.depth, found.node) for found in index.counterparts(live, 71)] == [(2, 71)]
    assert index.calibrate(live)[2].coverage == 0.5


def test_wide_features_are_kept_sparse_and_round_trip_exactly(db, index_name):
    data = make_path("aaa")
    data.x = torch.zeros(3, 300).double()
    data.x[1, [7, 299]], data.x[2] = torch.tensor([-0.0, 0.3]).double(), 1.0
    index = db.index(
        index_name, make_eval_model(SAGEConv, 300, 2), call=lambda conv, data: conv(data.x, data.edge_index)
    )
    (view,) = index.add(data).views
    assert [columns for _, columns in index.view(view, networkx=True).nodes(data="columns_x")] == [
        [],
        [7, 299],
        None,
    ]
    assert index.view(view).x.numpy().tobytes() == data.x.numpy().tobytes()
