"""Every release must answer from release_0_1_0.cypher, with and without the model. Never regenerate it."""

import re
from inspect import signature
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.utils import from_networkx

from tests.inference.test_stored_ids import CASES, set_deterministic_weights

# Each has an index that holds one graph: "sage max" as remembered answers, the others as views.
STORED_MODELS = ("sage", "sage max", "gine sum", "hetero")
HISTORY_INDEX = "0.1.0: history"


def make_model(name="sage"):
    model_factory, *_ = CASES[name]
    model = model_factory().eval()
    set_deterministic_weights(model)
    return model


def make_graph(version):
    """Versions 1 and 2 are stored. Version 2 adds one node and removes another, and 3 changes a feature."""
    graph = nx.path_graph(["a", "b", "c", "d", "e", "é"], nx.DiGraph)
    nx.set_node_attributes(graph, {node: [1.0, index % 2.0] for index, node in enumerate(graph)}, "x")
    if version >= 2:
        graph.remove_node("é")
        graph.add_node("f", x=[4.0, -2.0])
        graph.add_edge("f", "e")
    if version >= 3:
        graph.nodes["f"]["x"] = [-3.0, 5.0]
    return graph


def assert_equals_eager(history, version, **options):
    graph = make_graph(version)
    data = from_networkx(graph)
    expected = make_model()(data.x, data.edge_index).detach()
    torch.testing.assert_close(history.predict(nodes=list(graph), **options).output, expected)


@pytest.fixture(scope="module", autouse=True)
def load_store(db):
    text = Path(__file__).with_name("release_0_1_0.cypher").read_text(encoding="utf-8")
    byte_arrays = {digits: bytes.fromhex(digits) for digits in re.findall(r"\$bytes\['(\w*)'\]", text)}
    index_names = [f"0.1.0: {name}" for name in (*STORED_MODELS, "history")]
    for name in index_names:
        db.index(name, make_model()).drop()
    db.driver.execute_query(text, bytes=byte_arrays)
    yield
    for name in index_names:
        db.index(name).drop()


@pytest.mark.parametrize("with_model", [False, True], ids=["without model", "with model"])
@pytest.mark.parametrize("name", STORED_MODELS)
def test_stored_answers_are_found(db, name, with_model):
    model = make_model(name)
    _, make_input, dtype, _ = CASES[name]
    data = make_input(dtype)
    batch = Batch.from_data_list([data])
    with torch.no_grad():
        expected = model(*(getattr(batch, argument) for argument in signature(model.forward).parameters))
    answer = db.index(f"0.1.0: {name}", model if with_model else None).predict(data)
    torch.testing.assert_close(answer.output, expected)
    routes = answer.route.values() if isinstance(answer.route, dict) else [answer.route]
    assert {route for array in routes for route in array} == {"view_exact"}


def test_stored_versions_are_answered_without_the_model(db):
    history = db.index(HISTORY_INDEX).history("payments")
    assert_equals_eager(history, 1, as_of="2025-01-15")
    assert_equals_eager(history, 2)
    changes = {change.node: change.kind for change in history.changes(1, 2)}
    assert changes == {"e": "changed", "f": "added", "é": "removed"}


def test_a_commit_with_the_model_stores_only_the_changed_nodes(db):
    history = db.index(HISTORY_INDEX, make_model()).history("payments")
    assert history.commit(make_graph(3)) == 3
    latest = history.versions()[-1]
    assert (latest.added, latest.changed, latest.removed) == (0, 2, 0)
    for version in (1, 2, 3):
        assert_equals_eager(history, version, as_of=version)
