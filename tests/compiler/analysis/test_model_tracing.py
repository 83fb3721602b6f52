"""Certificates say exactly how far a model reads, and fail closed."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter, segment

from gmv_graphdb.data.conversion import to_graph_batch
from scripts.layers import custom_models
from scripts.layers.checks import (
    analyze_batch,
    assert_certificate_holds,
    certify_model,
    create_probe_like,
    keys_determine_outputs,
)
from scripts.layers.graphs import METADATA, WIDTH, create_batch

W = WIDTH


def bind_attributes(layer, *names):
    layer.double().eval()
    return lambda data: layer(data.x, *(data[name] for name in names or ["edge_index"]))


def compute_fingerprint(model, sizes=(23, 29), graphs=1, data=None):
    return analyze_batch(
        model, create_probe_like(to_graph_batch(data or create_batch()), sizes, graphs)
    ).program


def sum_incoming(values, data):
    return scatter(values, data.edge_index[1], 0, data.num_nodes)


@pytest.mark.parametrize(
    ("create_layer", "rounds", "direction"),
    [
        (lambda: gnn.GraphSAGE(W, W, 3, act="tanh"), 3, "in"),
        (lambda: gnn.GAT(W, W, 2, act="tanh"), 2, "in"),
        (lambda: gnn.GIN(W, W, 2, act="tanh"), 2, "in"),
        (lambda: gnn.GCN(W, W, 3, act="tanh"), 4, "in"),
        (lambda: gnn.SGConv(W, W, K=2), 3, "in"),
        (lambda: gnn.SSGConv(W, W, 0.1, K=2), 3, "in"),
        (lambda: gnn.APPNP(3, 0.1), 4, "in"),
        (lambda: gnn.TAGConv(W, W, K=2), 3, "in"),
        (lambda: gnn.ARMAConv(W, W, num_layers=2, act=nn.Tanh()), 3, "in"),
        (lambda: gnn.MixHopConv(W, W, powers=[0, 2]), 3, "in"),
        (lambda: gnn.GatedGraphConv(W, 3), 3, "in"),
        (lambda: gnn.ChebConv(W, W, K=3), 3, "both"),
        (lambda: gnn.SAGEConv(W, W, flow="target_to_source"), 1, "out"),
        (lambda: gnn.DirGNNConv(gnn.SAGEConv(W, W)), 1, "both"),
        (lambda: gnn.HypergraphConv(W, W), 2, "both"),
    ],
)
def test_the_rounds_are_enough_and_one_fewer_is_not(create_layer, rounds, direction):
    model, data = bind_attributes(create_layer()), create_batch()
    analysis = certify_model(model, data)
    assert (analysis.scope, analysis.rounds, analysis.direction, analysis.separable) == (
        "local",
        rounds,
        direction,
        True,
    )
    outputs = [model(data).detach()]
    assert keys_determine_outputs(analysis, data, outputs)
    assert not keys_determine_outputs(replace(analysis, rounds=rounds - 1), data, outputs)


def test_out_degrees_need_both_directions():
    layer, data = custom_models.OgbGcn().double(), create_batch()
    analysis = certify_model(lambda graph: layer(graph.x, graph), data)
    assert (analysis.direction, analysis.reads_sizes) == ("both", False)
    assert not keys_determine_outputs(replace(analysis, direction="in"), data, [layer(data.x, data).detach()])


@pytest.mark.parametrize(
    ("create_layer", "names", "separable"),
    [
        (lambda: gnn.LayerNorm(W), ["batch"], True),
        (lambda: gnn.GraphNorm(W), ["batch"], True),
        (lambda: gnn.InstanceNorm(W), ["batch"], True),
        (gnn.PairNorm, ["batch"], True),
        (lambda: gnn.ChebConv(W, W, K=2), ["edge_index", "edge_weight"], False),
    ],
)
def test_statistics_need_the_whole_graph(create_layer, names, separable):
    model = bind_attributes(create_layer(), *names)
    analysis = certify_model(model, create_batch())
    assert (analysis.scope, analysis.separable) == ("graph", separable)
    assert_certificate_holds(analysis, model, create_batch())


def test_statistics_without_a_batch_vector_forbid_batching():
    analysis = certify_model(lambda data: data.x - data.x.mean(0), create_batch())
    assert (analysis.scope, analysis.separable) == ("graph", False)


def test_pooling_over_edges_needs_a_round_more():
    over_nodes = certify_model(lambda data: scatter(data.x, data.batch), create_batch())
    over_edges = certify_model(lambda data: custom_models.pool_edges(torch.sin, data.x, data), create_batch())
    assert (over_nodes.rounds, over_edges.rounds, over_edges.outputs[0].level) == (0, 1, "graph")


def test_pooling_by_pointers_is_pooling_by_graph():
    analysis = certify_model(lambda data: segment(data.x, data.ptr, "mean"), create_batch())
    assert (analysis.scope, analysis.separable, analysis.outputs[0].level) == ("graph", True, "graph")


def test_only_what_reaches_the_result_is_read():
    analysis = certify_model(
        lambda data: (data.z + 1, sum_incoming(data.edge_attr, data) + data.pos[:, :1])[1], create_batch()
    )
    assert analysis.reads == {(None, "edge_attr"), (None, "pos")}


def test_weighted_self_loops_need_their_guard():
    assert certify_model(
        bind_attributes(gnn.GCNConv(W, W), "edge_index", "edge_weight"), create_batch()
    ).needs_single_loops
    assert not certify_model(bind_attributes(gnn.GCNConv(W, W)), create_batch()).needs_single_loops


TABLE = torch.randn(200, W, dtype=torch.float64)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda d: nn.functional.dropout(d.x, 0.5), id="dropout left on"),
        pytest.param(lambda d: nn.functional.dropout(d.x + 1, 0.5, inplace=True), id="dropout in place"),
        pytest.param(lambda d: d.x + torch.randn(W), id="random features"),
        pytest.param(lambda d: d.x + TABLE[torch.arange(d.num_nodes)], id="embedding by node id"),
        pytest.param(lambda d: d.x + TABLE[: d.num_nodes], id="a weight for each node"),
        pytest.param(lambda d: sum_incoming(TABLE[d.edge_index[0]], d), id="embedding by edge end"),
        pytest.param(lambda d: d.x / d.num_nodes, id="node count as a constant"),
        pytest.param(lambda d: d.x / torch.ones_like(d.x).sum(0), id="node count by summing ones"),
        pytest.param(lambda d: d.x + torch.ones_like(d.x[d.z > 9]).sum(), id="count that is 0 on probes"),
        pytest.param(lambda d: d.x + torch.ones(d.x[d.z > 9].shape).sum(), id="shape that is 0 on probes"),
        pytest.param(lambda d: d.x + d.x[d.z > 9].size(0), id="size that is 0 on probes"),
        pytest.param(lambda d: d.x + len((d.z > 9).nonzero()), id="positions that probes lack"),
        pytest.param(lambda d: d.x.t().reshape(-1, W), id="reshape that mixes rows"),
        pytest.param(lambda d: sum_incoming(d.edge_attr.flip(0), d), id="edge tensors out of line"),
        pytest.param(lambda d: sum_incoming(d.x[d.edge_index[0].sort().values], d), id="one end sorted"),
        pytest.param(lambda d: d.x if d.x.max() < 1e9 else -d.x, id="branch on values"),
        pytest.param(lambda d: d.x * (d.z.tolist()[0] * 0 + 1), id="tolist"),
        pytest.param(lambda d: d.x * (d.x.numpy().ndim - 1), id="numpy"),
        pytest.param(lambda d: d.x - d.x[0], id="first node"),
        pytest.param(
            lambda d: d.x.clone().index_copy_(0, d.edge_index[1], d.x[d.edge_index[0]]), id="last edge"
        ),
        pytest.param(lambda d: d.x[d.edge_index[0]], id="a row for each edge"),
        pytest.param(lambda d: gnn.SortAggregation(1)(d.x, d.batch), id="sort aggregation"),
        pytest.param(lambda d: gnn.GRUAggregation(W, W).double()(d.x, d.batch), id="GRU aggregation"),
    ],
)
def test_what_colours_do_not_decide_is_refused_with_a_reason(model):
    analysis = certify_model(model, create_batch())
    assert analysis.scope is None
    assert analysis.reason


def test_a_cached_layer_is_refused():
    assert (
        "cached=True" in certify_model(bind_attributes(gnn.GCNConv(W, W, cached=True)), create_batch()).reason
    )


@pytest.mark.parametrize(
    "size",
    [
        lambda d: d.x.size(0),
        lambda d: d.x.shape[0] + 1,
        lambda d: len(d.x),
        lambda d: d.num_nodes,
        lambda d: d.num_edges,
        lambda d: d.x.numel() // W,
        lambda d: [*d.x.t().shape][1],
        lambda d: max(d.x.size()),
    ],
)
def test_a_branch_on_the_size_is_noticed_and_changes_the_program(size):
    def model(data):
        return -data.x if size(data) > 1000 else data.x.sin()

    assert certify_model(model, create_batch()).reads_sizes
    assert compute_fingerprint(model) != compute_fingerprint(model, (1009, 1013))


def test_a_size_that_only_shapes_a_tensor_is_no_branch():
    analysis = certify_model(
        lambda d: d.x + d.x.new_ones(d.x.size(0), d.x.shape[1] * 1) + d.x.new_ones(d.x.shape), create_batch()
    )
    assert (analysis.scope, analysis.reads_sizes) == ("local", False)


def test_a_slice_that_cuts_only_large_graphs_changes_their_program():
    assert compute_fingerprint(lambda data: data.x[:100]) != compute_fingerprint(
        lambda data: data.x[:100], (101, 103)
    )


@pytest.mark.parametrize("sizes", [(1, 0), (1, 1), (2, 2), (3, 0), (W, W), (2, 1), (4099, 9001)])
@pytest.mark.parametrize("model_class", [gnn.GCN, gnn.GraphSAGE, gnn.GIN, gnn.GAT])
def test_the_program_is_the_same_at_any_size(model_class, sizes):
    layers = bind_attributes(model_class(W, W, 2, 1))

    def model(data):
        return gnn.global_mean_pool(layers(data), data.batch).squeeze(-1)

    assert (
        compute_fingerprint(model, sizes)
        == compute_fingerprint(model)
        == compute_fingerprint(model, (67, 71), graphs=7)
    )


def test_the_program_is_the_same_when_node_types_are_equally_many():
    layer = gnn.HeteroConv({store: gnn.GCNConv(W, W) for store in METADATA[1][:1]}).double()

    def model(data):
        return layer(data.x_dict, data.edge_index_dict)

    data = create_batch(hetero=True)
    assert compute_fingerprint(model, [3] * 5, data=data) == compute_fingerprint(
        model, [23, 29, 31, 37, 41], data=data
    )


def test_the_program_follows_weights_and_plain_attributes():
    layer = gnn.GATConv(W, W)
    model = bind_attributes(layer)
    programs = [compute_fingerprint(model), compute_fingerprint(model)]
    layer.negative_slope = 0.3
    programs.append(compute_fingerprint(model))
    layer.lin.weight.data[0, 0] += 1e-9
    programs.append(compute_fingerprint(model))
    assert len({*programs}) == 3


def test_the_program_is_pinned_so_that_every_process_agrees():
    weight = torch.full((W, W), 0.5, dtype=torch.float64)
    assert (
        compute_fingerprint(
            lambda data: sum_incoming((data.x @ weight.exp())[data.edge_index[0]], data).relu()
        )
        == "a1ad3b278e9d4fd628afa97d556a6451"
    )


def test_the_program_ignores_how_a_derived_weight_was_rounded():
    """Sums of many numbers round differently with the number of threads."""
    weights, threads = (
        torch.randn(1 << 18, generator=torch.Generator().manual_seed(0)),
        torch.get_num_threads(),
    )

    def model(data):
        return data.x * weights.sum().mul_(2)

    programs = set()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            programs.add(compute_fingerprint(model))
    finally:
        torch.set_num_threads(threads)
    weights[5] += 1e-6  # far too little to move the sum
    assert len(programs) == 1
    assert compute_fingerprint(model) not in programs
