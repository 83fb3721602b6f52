"""Models whose rows are easy to reuse wrongly. Each must give its eager outputs, also from the store."""

import pytest
import torch
from torch_geometric import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree

from gmv_graphdb.inference.model_analyzer import ModelAnalyzer
from tests.inference.cases import (
    NodeModel,
    assert_close,
    get_routes,
    make_eval_model,
    make_graph,
    make_graphs,
    run_per_graph,
)


class Layer(torch.nn.Module):
    def __init__(self, layer, run=lambda layer, data: layer(data.x, data.edge_index)):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, data):
        return self.run(self.layer, data)


def make_normalised_model(make, batched):
    def run(layers, data):
        return layers[1](layers[0](data.x, data.edge_index), *([data.batch] if batched else []))

    return lambda: Layer(torch.nn.ModuleList([nn.SAGEConv(2, 4), make()]), run)


def scale_by_out_degree(layer, data):
    return layer(data.x * degree(data.edge_index[0], data.x.size(0), data.x.dtype)[:, None], data.edge_index)


def pool_edges(layer, data):
    source, target = data.edge_index
    states = layer(data.x, data.edge_index)
    return nn.global_add_pool((states[source] * states[target]).tanh(), data.batch[source])


def pool_and_squeeze(layer, data):
    return nn.global_add_pool(layer(data.x, data.edge_index), data.batch).squeeze().view(-1)


CERTIFIED = {
    "gcn": lambda: Layer(NodeModel(nn.GCNConv)),
    "gat": lambda: Layer(NodeModel(nn.GATConv)),
    "target to source": lambda: Layer(NodeModel(flow="target_to_source")),
    "bidirectional": lambda: Layer(nn.DirGNNConv(nn.SAGEConv(2, 4))),
    "chebyshev": lambda: Layer(nn.ChebConv(2, 4, K=3)),
    "many hops": lambda: Layer(nn.SGConv(2, 4, K=3)),
    "out-degrees": lambda: Layer(nn.SAGEConv(2, 4), scale_by_out_degree),
    "graph norm": make_normalised_model(lambda: nn.GraphNorm(4), batched=True),
}
OTHERS = {
    "layer norm over the batch": make_normalised_model(lambda: nn.LayerNorm(4), batched=False),
    "batch statistics": make_normalised_model(
        lambda: nn.BatchNorm(4, track_running_stats=False), batched=False
    ),
    "pooled edges": lambda: Layer(nn.SAGEConv(2, 4), pool_edges),
    "squeezed": lambda: Layer(nn.SAGEConv(2, 1), pool_and_squeeze),
    "embedding by id": lambda: Layer(
        torch.nn.Embedding(50, 2), lambda table, d: table(torch.arange(len(d.x))) + d.x
    ),
    "size as a constant": lambda: Layer(NodeModel(), lambda net, d: net(d.x, d.edge_index) / d.num_nodes),
    "branch on values": lambda: Layer(
        NodeModel(), lambda net, d: net(d.x, d.edge_index) * (2 if d.x[0, 0] else 3)
    ),
}
UNCERTIFIED = {"embedding by id", "size as a constant", "branch on values"}


@pytest.mark.parametrize("name", [*CERTIFIED, *OTHERS])
def test_outputs_equal_the_eager_outputs_per_graph(open_index, name):
    model, stored, new = (
        make_eval_model({**CERTIFIED, **OTHERS}[name]),
        make_graphs(),
        make_graphs(seed=1) + make_graphs(2),
    )
    assert_close(open_index(model).predict(stored, remember=True).output, run_per_graph(model, stored, ()))
    expected = run_per_graph(model, new, ())
    assert_close(open_index(model).predict(Batch.from_data_list(new)).output, expected)
    answer = open_index().predict(new)
    known = answer.route == "view_exact"
    assert_close(answer.output[known], expected[known])
    # The last two graphs were stored. With or without a certificate, they are found.
    repeated_row_count = len(run_per_graph(model, new[-2:], ()))
    assert known[-repeated_row_count:].all(), answer.reason
    has_certificate = open_index(model).predict(stored).certified.all()
    assert has_certificate == (name not in UNCERTIFIED)


def test_a_branch_on_the_size_is_found_even_if_every_row_is_stored(open_index):
    model = make_eval_model(
        Layer, NodeModel(), lambda net, d: net(d.x, d.edge_index) * (2 if d.x.size(0) > 100 else 1)
    )
    small = make_graph(20)
    union = Batch.from_data_list([small] * 6)
    large = Data(x=union.x, edge_index=union.edge_index)
    open_index(model).predict(small, remember=True)
    assert get_routes(open_index().predict(small)) == {"view_exact"}
    assert get_routes(open_index().predict(large)) == {"unknown"}
    assert_close(
        open_index(model).predict([large, small], remember=True).output,
        run_per_graph(model, [large, small], ()),
    )
    assert_close(open_index(model).predict(large, [3]).output, run_per_graph(model, large, ())[3:4])
    small_graphs = [make_graph(20, seed=seed) for seed in range(9)]
    assert_close(open_index(model).predict(small_graphs).output, run_per_graph(model, small_graphs, ()))


def test_sizes_verified_for_other_code_are_not_trusted(open_index):
    def make_model_scaled_above(limit):
        return make_eval_model(
            lambda: Layer(NodeModel(), lambda net, d: net(d.x * 2 if len(d.x) > limit else d.x, d.edge_index))
        )

    open_index(make_model_scaled_above(1000)).predict(make_graph(200), remember=True)
    model = make_model_scaled_above(100)
    assert_close(open_index(model).predict(make_graph(200)).output, run_per_graph(model, make_graph(200), ()))


def test_sizes_verified_by_one_process_are_not_traced_by_the_next(open_index, monkeypatch):
    model = make_eval_model(
        Layer, NodeModel(), lambda net, d: net(d.x, d.edge_index) if len(d.x) > 1 else d.x
    )
    traced, trace = [], ModelAnalyzer._trace_model
    open_index(model).predict(make_graphs(10), remember=True)
    monkeypatch.setattr(
        ModelAnalyzer, "_trace_model", lambda *args, **kwargs: traced.append(1) or trace(*args, **kwargs)
    )
    assert get_routes(open_index(model).predict(make_graphs(10))) == {"view_exact"} and len(traced) <= 3


def test_verifying_a_large_size_computes_nothing_even_if_the_model_keeps_its_states(open_index):
    class StoresStates(NodeModel):
        def forward(self, x, edge_index):
            self.states = super().forward(x, edge_index)
            return self.states.tanh()

    index = open_index(make_eval_model(StoresStates))
    index.predict(make_graph())
    with torch.profiler.profile(profile_memory=True) as profile:
        assert index.session.verify_size(make_graph(), 1_000_000, 10)
    assert max(event.cpu_memory_usage for event in profile.events()) < 1_000_000


def test_two_weighted_loops_on_a_node_fall_back_to_the_model(open_index):
    model = make_eval_model(Layer, nn.GCNConv(2, 2), lambda conv, d: conv(d.x, d.edge_index, d.edge_weight))
    edges = torch.tensor([[0, 0, 1], [0, 0, 0]])
    datas = [
        Data(x=torch.eye(2).double(), edge_index=edges, edge_weight=torch.tensor(w).double())
        for w in ([1, 5, 1], [5, 1, 1])
    ]
    assert_close(open_index(model).predict(datas, remember=True).output, run_per_graph(model, datas, ()))


def test_a_model_that_depends_on_edge_order_is_not_certified(open_index):
    model = make_eval_model(Layer, nn.SAGEConv(2, 2, aggr="lstm"))
    datas = [
        Data(x=torch.eye(3, 2).double(), edge_index=torch.tensor([sources, [2, 2]]))
        for sources in ([0, 1], [1, 0])
    ]
    answer = open_index(model).predict(datas, remember=True)
    assert_close(answer.output, run_per_graph(model, datas, ()))
    assert answer.reason and not answer.certified.any()


def test_a_caching_layer_keeps_an_empty_cache_and_gives_uncached_outputs(open_index):
    model = make_eval_model(NodeModel, nn.GCNConv, cached=True)
    assert_close(
        open_index(model).predict(make_graphs(3)).output,
        run_per_graph(make_eval_model(NodeModel, nn.GCNConv), make_graphs(3)),
    )
    assert model.first._cached_edge_index is None


def test_a_random_model_is_run_every_time_with_the_users_random_numbers(open_index):
    model = make_eval_model(Layer, NodeModel(), lambda net, d: net(d.x + torch.randn_like(d.x), d.edge_index))
    index = open_index(model)
    torch.manual_seed(1)
    answers = [index.predict(make_graph(), remember=True) for _ in range(2)]
    torch.manual_seed(1)
    assert_close(
        torch.cat([answer.output for answer in answers]), run_per_graph(model, [make_graph()] * 2, ())
    )
    assert index.stats().answers == 0 and get_routes(open_index().predict(make_graph())) == {"unknown"}


def test_graph_level_features_are_part_of_the_key_and_labels_are_not(open_index):
    model = make_eval_model(
        Layer, NodeModel(), lambda net, d: net(d.x + d.u[d.batch], d.edge_index) * d.scale
    )

    def make_labelled_graph(u, scale, label):
        return make_graph().update(
            {"u": torch.full((1, 2), u).double(), "scale": scale, "y": label, "id": str(label)}
        )

    datas = [make_labelled_graph(1, 2.0, 0), make_labelled_graph(2, 2.0, 1), make_labelled_graph(1, 3.0, 2)]
    with torch.no_grad():
        expected = torch.cat([model.layer(d.x + d.u, d.edge_index) * d.scale for d in datas])
    assert_close(open_index(model).predict(datas, remember=True).output, expected)
    answer = open_index().predict(
        [
            make_labelled_graph(1, 2.0, 7),
            make_labelled_graph(1, 3.0, 8),
            make_labelled_graph(1, 4.0, 0),
            make_labelled_graph(3, 2.0, 0),
        ]
    )
    assert answer.route[::12].tolist() == ["view_exact", "view_exact", "unknown", "unknown"]


def test_without_the_model_an_attribute_that_it_might_read_blocks_the_answer(open_index):
    open_index(make_eval_model(nn.GCNConv, 2, 2)).predict(make_graph(), remember=True)
    answer = open_index().predict(make_graph().update({"edge_weight": torch.rand(12).double()}))
    assert get_routes(answer) == {"unknown"} and "edge_weight" in answer.reason


def test_the_audit_invalidates_a_certificate_that_real_outputs_contradict(open_index):
    # The model behaves differently on the proxy tensors of a trace.
    class DetectsProxies(NodeModel):
        def forward(self, x, edge_index):
            states = super().forward(x, edge_index)
            return states + torch.arange(len(x))[:, None] if type(x) is torch.Tensor else states

    model = make_eval_model(DetectsProxies)
    index = open_index(model)
    with pytest.warns(UserWarning, match="different outputs"):
        answer = index.predict(make_graphs(), remember=True)
    assert_close(answer.output, run_per_graph(model, make_graphs()))
    assert index.stats().answers == 0 and "different outputs" in open_index().predict(make_graph()).reason
