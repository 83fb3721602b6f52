"""Models that the guard does not cover, models that change during a call, and the side effects of probes."""

import contextlib
import functools
import math
import os
import random
from collections import deque
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv
from torch_geometric.utils import scatter

import gmv_graphdb as gmv
from tests.inference.cases import (
    NodeModel,
    assert_close,
    get_routes,
    make_eval_model,
    make_graph,
    make_graphs,
    make_hetero_graph,
    run_per_graph,
)

CALL_COUNT = 0


class EnvironmentScaled(NodeModel):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index) * float(os.environ["GMV_TEST_SCALE"])


def test_report_names_the_change_detection(open_index):
    assert open_index(make_eval_model(NodeModel)).report().change_detection == "guard"
    report = open_index(make_eval_model(EnvironmentScaled)).report()
    assert report.change_detection == "trace"
    assert "os.environ" in report.change_detection_reason
    assert "os.environ" in str(report)


@pytest.mark.parametrize("convert", [lambda data: data, gmv.Graph], ids=["Data", "Graph"])
def test_random_sequence_of_unguarded_settings(open_index, monkeypatch, convert):
    model = make_eval_model(EnvironmentScaled)
    index = open_index(model)
    query = convert(make_graph())
    generator = random.Random(0)
    for _ in range(12):
        monkeypatch.setenv("GMV_TEST_SCALE", generator.choice("123"))
        answer = index.predict(query, [0, 5], remember=generator.random() < 0.3)
        assert_close(answer.output, run_per_graph(model, make_graph())[[0, 5]])
        assert answer.certified.all()


def test_unguarded_size_threshold(open_index, monkeypatch):
    def model(x):
        return -x if x.size(0) > int(os.environ["GMV_TEST_LIMIT"]) else x + 1

    index = open_index(model)
    data = make_graph(200)
    for limit in ("1000", "100", "1000"):
        monkeypatch.setenv("GMV_TEST_LIMIT", limit)
        assert_close(index.predict(data, remember=True).output, model(data.x))
    monkeypatch.setenv("GMV_TEST_LIMIT", "100")
    assert_close(open_index(model).predict(data).output, model(data.x))


def test_without_the_model_an_earlier_setting_is_not_served(open_index, monkeypatch):
    index = open_index(lambda x: x * float(os.environ["GMV_TEST_SCALE"]))
    single, double = Data(x=torch.ones(9, 2)), Data(x=torch.ones(9, 2).double())
    monkeypatch.setenv("GMV_TEST_SCALE", "2")
    index.predict(single, remember=True)
    index.predict(double, remember=True)
    monkeypatch.setenv("GMV_TEST_SCALE", "3")
    index.predict(single, remember=True)
    assert_close(open_index().predict(single).output, single.x * 3)
    with pytest.raises(gmv.Error, match="float32"):
        open_index().predict(double)


@pytest.mark.parametrize("method", ["predict", "add"])
@pytest.mark.parametrize("change", ["weights", "environment"])
def test_rows_of_a_model_that_changed_during_the_call_are_discarded(open_index, monkeypatch, method, change):
    monkeypatch.setenv("GMV_TEST_SCALE", "1")
    model = make_eval_model(NodeModel if change == "weights" else EnvironmentScaled)
    weights = deepcopy(model.state_dict())
    index = open_index(model)

    def generate_graphs():
        yield make_graph()
        monkeypatch.setenv("GMV_TEST_SCALE", "2")
        if change == "weights":
            model.load_state_dict(make_eval_model(NodeModel, seed=1).state_dict())

    with pytest.raises(gmv.Error, match="changed during the call"):
        index.add(generate_graphs()) if method == "add" else index.predict(generate_graphs(), remember=True)
    monkeypatch.setenv("GMV_TEST_SCALE", "1")
    model.load_state_dict(weights)
    answer = index.predict(make_graph())
    assert get_routes(answer) == {"fallback"}
    assert_close(answer.output, run_per_graph(model, make_graph()))


@pytest.mark.parametrize("form", ["module", "method", "closure", "cached getter"])
def test_cached_layer_stays_empty(open_index, form):
    conv = make_eval_model(GCNConv, 2, 2, cached=True)
    expected = torch.cat([run_per_graph(deepcopy(conv), data) for data in make_graphs(3)])
    get_conv = functools.cache(lambda: conv)
    model = {
        "module": conv,
        "method": conv.forward,
        "closure": lambda x, edge_index: conv(x, edge_index),
        "cached getter": lambda x, edge_index: get_conv()(x, edge_index),
    }[form]
    assert_close(open_index(model).predict(make_graphs(3)).output, expected)
    assert conv._cached_edge_index is None


def test_lazy_cached_layer_stays_empty(open_index):
    conv = GCNConv(-1, 2, cached=True).double().eval()
    output = open_index(conv).predict(make_graphs(3)).output
    assert conv._cached_edge_index is None
    assert_close(output, torch.cat([run_per_graph(deepcopy(conv), data) for data in make_graphs(3)]))


def test_probes_have_no_side_effects(open_index):
    model = make_eval_model(NodeModel)
    model.register_buffer("steps", torch.zeros(()))
    activations, shapes, latest = {}, deque(), None

    def save_activation(module, inputs, output):
        global CALL_COUNT
        nonlocal latest
        CALL_COUNT += 1
        latest = activations["first"] = output
        shapes.append(output.shape)
        module.output = output
        model.steps.add_(1)
        random.random(), np.random.rand(), torch.rand(1)

    def get_random_states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    model.first.register_forward_hook(save_activation)
    data = make_graph()
    random_states = get_random_states()
    open_index(model).session.get_generation(data)
    assert (CALL_COUNT, latest, activations, len(shapes), model.steps.item()) == (0, None, {}, 0, 0)
    assert not hasattr(model.first, "output")
    assert get_random_states() == random_states


def test_a_branch_on_python_random_numbers_has_no_certificate(open_index):
    answer = open_index(lambda x: -x if random.random() < 1e-9 else x + 1).predict(make_graph())
    assert "random" in answer.reason


def test_activation_saved_by_a_hook_is_certified(open_index):
    model = make_eval_model(NodeModel)
    activations = []
    model.first.register_forward_hook(lambda module, inputs, output: activations.append(output))

    def extract_activation(model, data):
        model(data.x, data.edge_index)
        return activations[-1]

    index = open_index(model, call=extract_activation)
    for data in make_graphs(2):
        answer = index.predict(data, remember=True)
        assert_close(answer.output, run_per_graph(model.first, data))
        assert answer.certified.all()


SIZE_TESTS = {
    "float comparison": lambda x: 40.0 < x.size(0),  # noqa: SIM300
    "math": lambda x: math.log(x.shape[0]) > 3.6,
    "range": lambda x: 40 in range(x.size(0)),
    "text": lambda x: f"{x.size(0)}".startswith("45"),
    "nested function": lambda x: (lambda count: 0.1 * count > 4)(x.size(0)),
}


@pytest.mark.parametrize("name", SIZE_TESTS)
def test_size_used_outside_integer_arithmetic(open_index, name):
    is_large = SIZE_TESTS[name]

    def model(x):
        return -x if is_large(x) else x + 1

    open_index(model).predict(make_graph(20), remember=True)
    assert_close(open_index(model).predict(make_graph(45)).output, -make_graph(45).x)
    assert get_routes(open_index().predict(make_graph(45))) == {"unknown"}


def test_size_passed_only_to_torch_is_verified_as_a_range(open_index):
    def model(x, edge_index):
        node_count, width = x.shape
        sums = scatter(x[edge_index[0]], edge_index[1], dim_size=x.size(0))
        return sums.view(node_count, width) + torch.zeros((node_count, width // 2)).double()

    open_index(model).predict(make_graph(20, 0), remember=True)
    assert get_routes(open_index().predict(make_graph(45, 0))) == {"view_exact"}


@pytest.mark.parametrize("handler", ["except", "suppress", "reraise"])
def test_caught_errors(open_index, handler):
    embedding = make_eval_model(torch.nn.Embedding, 4, 2)

    def use_except(x, z):
        try:
            return x + embedding(z)
        except Exception:
            return x

    def use_suppress(x, z):
        with contextlib.suppress(IndexError):
            x = x + embedding(z)
        return x

    def use_reraise(x, z):
        try:
            return x + embedding(z)
        except IndexError as error:
            raise ValueError("unknown id") from error

    model = {"except": use_except, "suppress": use_suppress, "reraise": use_reraise}[handler]
    datas = [data.update({"z": torch.arange(data.num_nodes) % 4}) for data in make_graphs(3)]
    if handler != "reraise":
        datas[1].z[0] = 4
    answer = open_index(model).predict(datas)
    assert_close(answer.output, run_per_graph(model, datas, ("x", "z")))
    assert answer.certified.all() == (handler == "reraise")


def test_attribute_tested_only_by_type_selects_a_further_attribute(open_index):
    def model(data):
        return data.x * (data.scale if type(data.mode) is str else -1)

    settings = [(0, 2.0), ("scaled", 2.0), ("scaled", 3.0)]
    datas = [make_graph().update({"mode": mode, "scale": scale}) for mode, scale in settings]
    assert_close(open_index(model).predict(datas).output, torch.cat([model(data) for data in datas]))


@pytest.mark.parametrize(
    "is_labelled",
    [lambda data: "y" in data, lambda data: data.y is not None, lambda data: len(data.keys()) > 4],
    ids=["in", "is None", "keys"],
)
@pytest.mark.parametrize("stored_index", [0, 1])
def test_without_the_model_presence_of_an_attribute_matters(open_index, is_labelled, stored_index):
    datas = [make_graph(), make_graph().update({"y": torch.zeros(12)})]
    stored = datas.pop(stored_index)
    open_index(lambda data: data.x * (2 if is_labelled(data) else 3)).predict(stored, remember=True)
    assert get_routes(open_index().predict(stored)) == {"view_exact"}
    assert get_routes(open_index().predict(datas)) == {"unknown"}


def test_without_the_model_an_attribute_that_it_never_looks_for_is_ignored(open_index):
    open_index(lambda data: data.to("cpu").x * 2).predict(make_graph(), remember=True)
    labelled = make_graph().update({"y": torch.zeros(12), "source": "assay"})
    assert get_routes(open_index().predict(labelled)) == {"view_exact"}


def test_without_the_model_types_in_another_order_are_unknown(open_index):
    data = make_hetero_graph(relations=())
    open_index(lambda x_dict: next(iter(x_dict.values())) + 1).predict(data, remember=True)
    reordered = HeteroData({name: {"x": data[name].x} for name in ("car", "person")})
    assert "order" in open_index().predict(reordered).reason


def test_increments_of_a_batch_are_removed(open_index):
    class Clustered(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return torch.tensor([3, 5]) if key == "cluster" else super().__inc__(key, value, *args, **kwargs)

    datas = [Clustered(**data.to_dict(), cluster=data.x.long()) for data in make_graphs(3)]
    batch = Batch.from_data_list(datas)
    before = batch.cluster.clone()
    answer = open_index(lambda x, cluster: x + cluster).predict(batch)
    assert_close(answer.output, torch.cat([2 * data.x for data in datas]))
    assert batch.cluster.equal(before)
