"""Every release must open, and answer from, the store in format_1.cypher. Never write that file again."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import GINEConv, global_add_pool

from tests.inference.cases import HeteroModel, assert_close, run_per_graph
from tests.views.helpers import make_path

INDEXES = ("format 1: nodes", "format 1: graphs", "format 1: types")


def set_fixed_weights(model):
    """Weights that depend on no random number generator."""
    for parameter in model.double().parameters():
        parameter.data = torch.arange(1, parameter.numel() + 1).double().sin().view_as(parameter)
    return model.eval()


class Atoms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (GINEConv(torch.nn.Linear(2, 2)) for _ in range(2))

    def forward(self, x, edge_index, edge_attr):
        return self.second(self.first(x, edge_index, edge_attr).tanh(), edge_index, edge_attr)


class Molecules(Atoms):
    def forward(self, x, edge_index, edge_attr, batch):
        return global_add_pool(super().forward(x, edge_index, edge_attr), batch)


ARGUMENT_NAMES = ("x", "edge_index", "edge_attr")


def make_molecule(word):
    data = make_path(word, name=word)
    data.edge_attr = torch.full((data.num_edges, 2), 0.5).double()
    return data


def make_household():
    data = HeteroData()
    data["person"].x, data["car"].x = make_path("aab").x, make_path("ab").x
    data["person", "knows", "person"].edge_index = torch.tensor([[0, 1, 2], [1, 0, 2]])
    data["person", "owns", "car"].edge_index = torch.tensor([[0, 1], [0, 0]])
    data["car", "carries", "person"].edge_index = torch.tensor([[1], [2]])
    return data


@pytest.fixture(scope="module", autouse=True)
def load_store(db):
    text = Path(__file__).with_name("format_1.cypher").read_text()
    for name in INDEXES:
        db.index(name, set_fixed_weights(Atoms())).drop()
    db.driver.execute_query(
        text, bytes={key: bytes.fromhex(key) for key in re.findall(r"\$bytes\['(\w*)'\]", text)}
    )
    yield
    for name in INDEXES:
        db.index(name).drop()


def test_views_seeds_and_remembered_answers_give_the_models_outputs(db):
    index, model = db.index(INDEXES[0]), set_fixed_weights(Atoms())
    for word, nodes in (("aaaaaaab", range(8)), ("abba", range(4)), ("babab", [2]), ("bb", [0, 1])):
        answer = index.predict(make_molecule(word), nodes)
        assert set(answer.route) == {"view_exact"}
        assert_close(answer.output, run_per_graph(model, make_molecule(word), ARGUMENT_NAMES)[nodes])


def test_an_approximate_answer_is_within_the_stored_bound(db):
    answer = db.index(INDEXES[0]).predict(make_molecule("abb"), [1], min_rounds=1, k=1)
    assert answer.route.tolist() == ["view_approx"]
    error = (
        (answer.output - run_per_graph(set_fixed_weights(Atoms()), make_molecule("abb"), ARGUMENT_NAMES)[1])
        .abs()
        .max()
    )
    assert 0 < error <= answer.bound[0] < np.inf


def test_views_can_be_read_counted_and_queried(db):
    index = db.index(INDEXES[0])
    stats = index.stats()
    assert (stats.views, stats.pruned_views, stats.answers - stats.outputs) == (3, 1, 1)
    view = index.view(next(view.id for view in index.views() if view.graph == "aaaaaab"))
    assert_close(run_per_graph(set_fixed_weights(Atoms()), view, ARGUMENT_NAMES), view.output)
    assert index.counterparts(make_molecule("abba"), 0)[0].graph == "abba"
    assert index.cypher("commonest", rounds=0)[0]["nodes"] == 8


def test_pooled_and_typed_outputs_are_answered(db):
    answer = db.index(INDEXES[1]).predict([make_molecule("baa"), make_molecule("abb")])
    assert answer.route.tolist() == ["view_exact", "unknown"]
    assert_close(
        answer.output[:1],
        run_per_graph(set_fixed_weights(Molecules()), make_molecule("baa"), (*ARGUMENT_NAMES, "batch")),
    )
    data = make_household()
    assert_close(
        db.index(INDEXES[2]).predict(data).output,
        set_fixed_weights(HeteroModel())(data.x_dict, data.edge_index_dict),
    )


def test_a_model_with_another_fingerprint_is_not_answered_from_the_stored_generation(db):
    # The file holds these weights under the fingerprint of an earlier tracer.
    model, data = set_fixed_weights(Atoms()), make_molecule("abba")
    index = db.index(INDEXES[0], model)
    answer = index.predict(data)
    assert set(answer.route) == {"fallback"}
    assert index.model_id not in db.index(INDEXES[0]).stats().generations
    assert_close(answer.output, run_per_graph(model, data, ARGUMENT_NAMES))


def test_view_ids_equal_those_of_release_0_1_0(db):
    index = db.index("format 1: view ids", set_fixed_weights(Atoms()))
    try:
        view_ids = index.add(make_molecule("abba")).views + index.add(make_molecule("bbaaa"), [2]).views
    finally:
        index.drop()
    assert view_ids == ("2a302c817d642374a5c9c9e07fa2d225", "d80fef6c1c53b8087fb4a15a9650aa93")
