import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphNorm, SAGEConv

import gmv_graphdb as gmv
from gmv_graphdb.views import counterpart_search
from tests.inference.cases import (
    NodeModel,
    PooledModel,
    assert_close,
    make_eval_model,
    make_graph,
    make_graphs,
    run_per_graph,
)
from tests.views.helpers import make_path, make_paths


def get_graph_names(index, views):
    graphs = {view.id: view.graph for view in index.views()}
    return [graphs[view] for view in views]


def test_an_approximate_answer_is_the_weighted_mean_of_the_deepest_counterparts(index, model):
    stored = make_paths("abaaba", "abb", "aa")
    index.add(stored)
    # The end of "ab" has an a beside a b, as both ends of the first graph and one of the second have.
    answer = index.predict(make_path("ab"), [0], min_rounds=1)
    assert (answer.route.tolist(), answer.depth.tolist()) == (["view_approx"], [1])
    assert_close(
        answer.output[0], (2 * run_per_graph(model, stored[0])[0] + run_per_graph(model, stored[1])[0]) / 3
    )
    assert sorted(get_graph_names(index, answer.views[0])) == ["abaaba", "abb"]


def test_each_row_takes_the_best_route_that_min_rounds_allows(index, model):
    index.add(make_path("aaaaa"))
    data = make_path("aaaab")
    assert index.predict(data).route.tolist() == ["view_exact"] * 2 + ["fallback"] * 3
    answer = index.predict(data, min_rounds=1)
    assert answer.route.tolist() == ["view_exact"] * 2 + ["view_approx"] + ["fallback"] * 2
    assert answer.depth.tolist() == [2, 2, 1, -1, -1]
    assert (answer.bound > 0).tolist() == [False, False, True, False, False]
    assert_close(answer.output[[0, 1, 3, 4]], run_per_graph(model, data)[[0, 1, 3, 4]])
    assert index.predict(data, min_rounds=0).depth.tolist() == [2, 2, 1, 0, -1]


def test_an_approximate_answer_is_never_kept_as_an_exact_one(db, index, model):
    index.add(make_path("aaaaa"))
    data = make_path("aaaab")
    index.predict(data, min_rounds=1, remember=True)
    assert db.index(index.name).predict(data).route[2] == "unknown"
    assert_close(index.predict(data).output, run_per_graph(model, data))


def test_a_sample_of_many_counterparts_is_stratified_by_colour(index, monkeypatch):
    monkeypatch.setattr(counterpart_search, "_MAX_MATCHES", 16)
    words = ["aba", "abb"]
    index.add(make_paths(*words) * 20, minimise=False)
    answer = index.predict(make_path("ab"), [0], min_rounds=1)
    assert len(answer.views[0]) <= 16
    assert set(get_graph_names(index, answer.views[0])) == set(words)


def make_gin_conv(channels, out):
    return GINConv(torch.nn.Linear(channels, out))


@pytest.mark.parametrize("conv", [SAGEConv, GCNConv, GATConv, make_gin_conv])
def test_no_error_is_above_its_bound(db, index_name, conv):
    model = make_eval_model(NodeModel, conv)
    index = db.index(index_name, model)
    index.add(make_graphs(8))
    bounds = []

    @settings(max_examples=12)
    @given(st.integers(1, 12), st.integers(0, 40), st.integers(0, 999), st.floats(-30, 30))
    def check_bounds(nodes, edges, seed, outlier):
        data = make_graph(nodes, edges, seed)
        data.x[0, 0] = outlier  # a neighbour unlike any that is stored
        for handle in (index, db.index(index_name)):
            answer = handle.predict(data, min_rounds=0)
            errors = (answer.output - run_per_graph(model, data)).abs().amax(dim=1).numpy()
            assert not (errors > answer.bound + 1e-9).any()
            bounds.extend(answer.bound[answer.route == "view_approx"])

    check_bounds()
    assert np.isfinite(bounds).any()


def test_without_the_model_a_bound_holds_only_within_the_views_limits(db, index):
    index.add(make_paths("aaaaa", "bb"))
    inside, outside = make_path("aaaab"), make_path("aaaab")
    outside.x[4] = 100
    without_model = db.index(index.name)
    assert (
        without_model.predict(inside, min_rounds=1).bound[2]
        == index.predict(inside, min_rounds=1).bound[2]
        < np.inf
    )
    assert (
        index.predict(outside, min_rounds=1).bound[2]
        < without_model.predict(outside, min_rounds=1).bound[2]
        == np.inf
    )


def test_combining_counterparts_beats_taking_any_one(index, model):
    index.add(make_graphs(20))
    combined, single = [], []
    for data in make_graphs(6, seed=1):
        answer, expected = index.predict(data, min_rounds=1), run_per_graph(model, data)
        for node in np.flatnonzero(answer.route == "view_approx").tolist():
            combined.append((answer.output[node] - expected[node]).square().sum())
            (first,) = index.counterparts(data, node, limit=1)
            single.append((torch.tensor(first.output) - expected[node]).square().sum())
    assert len(single) >= 10
    assert sum(combined) < sum(single)


def test_gvsel_ranks_by_depth_and_then_by_coverage(index):
    # "ababb" has all the query's colours around its first node, but "abb" matches that node itself deeper.
    index.add(make_paths("ab", "abb", "ababb"), minimise=False)
    assert get_graph_names(index, index.predict(make_path("abba"), [0], k=3, min_rounds=0).views[0]) == [
        "abb"
    ]
    index.trim(max_views=0)
    # All match the first node for one round. Only one has its neighbour's colour, a b between a and b.
    index.add(make_paths("ab", "aba", "abaabb", "abaa"), minimise=False)
    assert get_graph_names(index, index.predict(make_path("abba"), [0], k=1, min_rounds=1).views[0]) == [
        "abaabb"
    ]


def test_gvsel_answers_all_that_all_views_can_and_random_far_less(db, index, model):
    index.add(make_graphs(12), nodes=range(150))
    queries, without_model = make_graphs(5, seed=1), db.index(index.name)
    unlimited, selected = (
        without_model.predict(queries, min_rounds=1),
        without_model.predict(queries, min_rounds=1, k=2),
    )
    assert selected.depth.tolist() == unlimited.depth.tolist()
    assert max(map(len, selected.views)) == 2
    drawn = index.predict(queries, k=2, select="random", seed=0)
    assert 4 * (drawn.route == "view_exact").sum() < (selected.route == "view_exact").sum()
    assert drawn.views == index.predict(queries, k=2, select="random", seed=0).views
    assert_close(drawn.output, run_per_graph(model, queries))


def test_random_answers_from_the_sampled_views(index):
    index.add(make_paths("aa", "bb"))
    answer = index.predict([make_path("aa")] * 20, k=1, select="random", seed=1)
    assert set(answer.route) == {"view_exact", "fallback"}
    assert {tuple(get_graph_names(index, views)) for views in answer.views} == {("aa",), ()}


def test_forgetting_prefers_the_view_in_use_and_records_its_use(db, index):
    index.add(make_paths("aa", "aa"), minimise=False)
    (default_view,) = index.predict(make_path("aa"), [0], k=1).views[0]
    db.driver.execute_query("MATCH (v:GmvView {id: $id}) SET v.used_at = datetime('2020')", id=default_view)
    assert index.predict(make_path("aa"), [0], k=1).views == [(default_view,)]
    (recent_view,) = index.predict(make_path("aa"), [0], k=1, select="forgetting").views[0]
    assert {view.id: view.uses for view in index.views()} == {default_view: 0, recent_view: 1}


def test_calibration_measures_what_predict_would_give(index, model):
    index.add(make_graphs(8))
    queries = make_graphs(4, seed=1)
    calibration, expected = index.calibrate(queries), run_per_graph(model, queries)
    assert [depth.min_rounds for depth in calibration] == [0, 1, 2]
    for depth in calibration:
        answer = index.predict(queries, min_rounds=depth.min_rounds)
        served = torch.from_numpy(answer.route != "fallback")
        assert depth.coverage == pytest.approx(served.double().mean().item())
        agrees = answer.output.argmax(dim=1) == expected.argmax(dim=1)
        assert depth.fidelity == pytest.approx(agrees[served].double().mean().item())
        assert depth.largest == pytest.approx((answer.output - expected).abs().max().item(), abs=1e-9)
        assert depth.median <= depth.p90 <= depth.p99 <= depth.largest <= depth.bound + 1e-9
    assert "coverage" in repr(calibration)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_rounds": 3}, "min_rounds must be an integer, from 0 to 2"),
        ({"min_rounds": -1}, "from 0 to 2"),
        ({"min_rounds": 1.5}, "from 0 to 2"),
        ({"k": 0}, "k must be an integer, 1 or more"),
        ({"k": True}, "k must be"),
        ({"k": 1, "select": "best"}, "gvsel, forgetting, random"),
        ({"select": "random"}, "needs k"),
        ({"k": 1, "seed": -1}, "seed must be"),
        ({"k": 1, "nodes": [2]}, "outside the graph.*0 to 1"),
    ],
)
def test_an_invalid_option_is_rejected_with_the_allowed_values(index, options, message):
    with pytest.raises(gmv.Error, match=message):
        index.predict(make_path("ab"), **options)


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.norm = NodeModel(), GraphNorm(4)

    def forward(self, x, edge_index, batch):
        return self.norm(self.nodes(x, edge_index), batch)


@pytest.mark.parametrize(
    ("model_class", "reason"), [(PooledModel, "pools"), (Normalised, "reads the whole graph")]
)
def test_min_rounds_says_why_it_does_not_apply(db, index_name, model_class, reason):
    with pytest.raises(gmv.Error, match=f"min_rounds does not apply, because the model {reason}"):
        db.index(index_name, make_eval_model(model_class)).predict(make_path("ab"), min_rounds=1)
