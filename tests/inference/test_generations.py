import subprocess
import sys
from argparse import Namespace
from copy import deepcopy

import pytest
import torch
from torch_geometric.nn import GATConv, SAGEConv

import gmv_graphdb as gmv
from gmv_graphdb.compiler.guards.model_state import ModelStateGuard
from tests.inference.cases import (
    NodeModel,
    assert_close,
    get_routes,
    make_eval_model,
    make_graph,
    make_graphs,
    run_per_graph,
)

SCALE = 1.0


class Tunable(NodeModel):
    shift = 0.0

    def __init__(self):
        super().__init__(GATConv)
        self.first.lin.weight.data.abs_()
        self.first.att_src.data.fill_(-9)  # so that the slope matters
        self.register_buffer("offset", torch.zeros(4))
        self.settings, self.powers = Namespace(gain=1.0), [1]

    def forward(self, x, edge_index):
        states = super().forward(x, edge_index) ** self.powers[0]
        return states * SCALE * self.settings.gain + self.offset + self.shift


EDITS = {
    "data in place": lambda model, patch: model.first.lin.weight.data.mul_(2),
    "data replaced": lambda model, patch: setattr(model.first.bias, "data", torch.ones(4).double()),
    "data transposed": lambda model, patch: setattr(w := model.second.lin.weight, "data", w.data.t()),
    "through numpy": lambda model, patch: model.offset.numpy().fill(1),
    "parameter": lambda model, patch: setattr(
        model.first, "bias", torch.nn.Parameter(torch.ones(4).double())
    ),
    "module": lambda model, patch: setattr(model, "second", make_eval_model(SAGEConv, 4, 4)),
    "attribute": lambda model, patch: [setattr(conv, "negative_slope", 0.9) for conv in model.children()],
    "list": lambda model, patch: model.powers.insert(0, 2),
    "settings": lambda model, patch: setattr(model.settings, "gain", 2.0),
    "hook": lambda model, patch: model.first.register_forward_hook(lambda module, args, result: -result),
    "class attribute": lambda model, patch: patch.setattr(Tunable, "shift", 1.0),
    "method": lambda model, patch: patch.setattr(
        NodeModel, "forward", lambda self, x, edges: self.first(x, edges)
    ),
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 3.0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_of_the_model_gives_its_new_outputs(open_index, monkeypatch, edit):
    model, data = make_eval_model(Tunable), make_graph(12, 30)
    index = open_index(model)
    before = index.predict(data, remember=True).output
    EDITS[edit](model, monkeypatch)
    answer = index.predict(data)
    assert get_routes(answer) == {"fallback"} and not answer.output.allclose(before)
    assert_close(answer.output, run_per_graph(model, data))


def test_running_or_copying_a_model_is_no_change_and_nor_is_a_global_named_like_an_attribute(monkeypatch):
    monkeypatch.setitem(globals(), "offset", 1)
    model = make_eval_model(Tunable)
    guard = ModelStateGuard(model)
    run_per_graph(model, make_graph()), deepcopy(model)
    monkeypatch.setitem(globals(), "offset", 2)
    assert guard.is_unchanged()


def test_other_weights_start_a_generation_and_keep_the_earlier_one(open_index, db, index_name):
    old, new = make_eval_model(NodeModel), make_eval_model(NodeModel, seed=1)
    open_index(old).predict(make_graph(), remember=True)
    assert get_routes(open_index(new).predict(make_graph(), remember=True)) == {"fallback"}
    assert_close(open_index().predict(make_graph()).output, run_per_graph(new, make_graph()))
    assert get_routes(open_index(old).predict(make_graph())) == {"view_exact"}

    latest, earlier = (generation.id for generation in open_index().generations())
    assert_close(
        open_index(generation=earlier).predict(make_graph()).output, run_per_graph(old, make_graph())
    )
    open_index().drop(latest)
    assert_close(open_index().predict(make_graph()).output, run_per_graph(old, make_graph()))
    open_index().drop()
    assert index_name not in db.indexes()
    with pytest.raises(gmv.Error, match="holds nothing"):
        open_index().predict(make_graph())


def test_what_was_dropped_is_remembered_again(open_index):
    index = open_index(make_eval_model(NodeModel))
    index.predict(make_graph(), remember=True)
    open_index().drop()
    assert get_routes(index.predict(make_graph(), remember=True)) == {"fallback"}
    assert get_routes(open_index().predict(make_graph())) == {"view_exact"}


def test_a_counter_of_calls_starts_no_generation(open_index):
    class Counting(NodeModel):
        calls = 0

        def forward(self, x, edge_index):
            self.calls += 1
            return super().forward(x[: len(x)], edge_index)

    index = open_index(make_eval_model(Counting))
    for data in make_graphs(3):
        index.predict(data, remember=True)
    assert len(index.generations()) == 1 and get_routes(open_index().predict(make_graphs(3))) == {
        "view_exact"
    }


def test_another_process_finds_the_same_generation(open_index, index_name, neo4j_env, pytestconfig):
    index = open_index(make_eval_model(NodeModel, GATConv))
    index.predict(make_graphs(), remember=True)
    script = f"""
import gmv_graphdb as gmv
from torch_geometric.nn import GATConv
from tests.inference.cases import NodeModel, get_routes, make_eval_model, make_graphs
with gmv.connect() as db:
    index = db.index({index_name!r}, make_eval_model(NodeModel, GATConv))
    print(*get_routes(index.predict(make_graphs())), index.session.get_generation().family)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=pytestconfig.rootpath
    )
    assert process.stdout.split() == ["view_exact", index.session.get_generation().family], process.stderr


def test_stats_count_the_generation_of_a_model_that_has_seen_no_graph(open_index):
    def make_model(scale):
        model = make_eval_model(NodeModel)
        next(model.parameters()).data.mul_(scale)
        return model

    expected = []
    for scale in (1, 2):
        index = open_index(make_model(scale))
        index.predict(make_graphs(scale), remember=True)
        expected.append(index.stats().answers)
    assert 0 < expected[0] < expected[1]
    assert [open_index(make_model(scale)).stats().answers for scale in (1, 2, 3)] == [*expected, 0]
