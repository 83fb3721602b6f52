import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GIN, GraphSAGE, SAGEConv, global_add_pool

from gmv_graphdb.compiler.analysis.bounds import compute_error_bounds
from gmv_graphdb.compiler.analysis.certificate import Limits
from gmv_graphdb.compiler.analysis.model_tracing import analyze_model
from gmv_graphdb.data.conversion import to_graph_batch
from gmv_graphdb.data.refinement import compute_colours
from scripts.layers.catalogue import CASES
from scripts.layers.checks import create_signature
from scripts.layers.graphs import create_batch
from scripts.layers.matrix import CaseModel

LEVELS = {(None, "x"): "node"}
MODELS = {
    "gcn": lambda: GCN(2, 6, 2, 3),
    "sage": lambda: GraphSAGE(2, 6, 3, 3, act="tanh"),
    "sage max": lambda: GraphSAGE(2, 6, 2, 3, aggr="max", act="elu", jk="cat"),
    "sage outward": lambda: GraphSAGE(2, 6, 2, 3, flow="target_to_source", act="gelu"),
    "gat": lambda: GAT(2, 6, 2, 3, heads=2),
    "gin": lambda: GIN(2, 6, 2, 3, norm="batch_norm", act="leaky_relu", jk="max"),
}


def create_random_graph(seed, nodes=61, edges=83):
    generator = torch.Generator().manual_seed(seed)
    x = torch.eye(2)[torch.randint(0, 2, (nodes,), generator=generator)]
    return Data(x=x, edge_index=torch.randint(0, nodes, (2, edges), generator=generator))


def compute_bounds(function, graph):
    degree = max(int(row.bincount().max()) for row in graph.edge_index)
    return compute_error_bounds(
        function, graph, LEVELS, Limits({(None, "x"): (torch.zeros(2), torch.ones(2))}, degree)
    )


def iterate_colours(graph, rounds, outward):
    edges = (graph.edge_index.flip(0) if outward else graph.edge_index).T.tolist()
    colours = graph.x.argmax(1).tolist()
    for _ in range(rounds):
        yield colours
        names = [
            (own, *sorted((colours[s], s == t) for s, t in edges if t == node))
            for node, own in enumerate(colours)
        ]
        colours = [names.index(name) for name in names]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=5)
@given(seed=st.integers(0, 10_000))
def test_nodes_that_match_for_some_rounds_differ_by_no_more_than_a_finite_bound(name, seed):
    torch.manual_seed(seed)
    model, graph = MODELS[name]().eval(), create_random_graph(seed)
    bounds = compute_bounds(lambda data: model(data.x, data.edge_index), graph)
    output = model(graph.x, graph.edge_index).detach()
    gaps = (output[:, None] - output[None]).abs().amax(2)
    assert bounds[-1] == 0 and bounds == sorted(bounds, reverse=True) and bounds[0] < 1e5
    for bound, classes in zip(
        bounds, iterate_colours(graph, len(bounds) - 1, "outward" in name), strict=False
    ):
        is_equal_colour = torch.tensor(classes)[:, None] == torch.tensor(classes)
        assert gaps[is_equal_colour].max() <= bound


def test_the_bound_of_one_mean_layer_is_its_lipschitz_constant():
    conv = SAGEConv(2, 1)
    bounds = compute_bounds(lambda data: conv(data.x, data.edge_index), create_random_graph(0))
    assert bounds == pytest.approx([conv.lin_l.weight.abs().sum().item(), 0], abs=1e-3)


def test_an_operation_without_a_known_constant_or_a_pooled_result_proves_nothing():
    conv, graph = SAGEConv(2, 1), create_random_graph(0)
    assert compute_bounds(lambda data: conv(data.x, data.edge_index).tan(), graph) == [math.inf, 0]
    assert (
        compute_bounds(lambda data: global_add_pool(conv(data.x, data.edge_index), None), graph)
        == [math.inf] * 2
    )


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.local and not case.hetero], ids=lambda c: c.name
)
def test_no_layer_of_the_matrix_exceeds_its_bounds(case):
    model, data = CaseModel(case), create_batch()
    graph_batch = to_graph_batch(data)
    analysis = analyze_model(model, data, graph_batch.levels)
    if analysis.scope != "local":
        assert set(compute_error_bounds(model, data, graph_batch.levels, Limits({}, 1))) == {math.inf}
        return
    ranges = {key: (data[key[1]].amin(0).double(), data[key[1]].amax(0).double()) for key in analysis.reads}
    degree = max(int(row.bincount().max()) for row in data.edge_index)
    bounds = compute_error_bounds(model, data, graph_batch.levels, Limits(ranges, degree))
    signature = create_signature(analysis, graph_batch.schema)
    with torch.no_grad():
        output = torch.cat([leaf.reshape(data.num_nodes, -1) for leaf in tree_leaves(model(data))], 1)
    gaps = (output[:, None] - output[None]).abs().amax(2)
    for bound, keys in zip(bounds, compute_colours(graph_batch, signature), strict=True):
        assert gaps[torch.from_numpy(keys[:, None, 0] == keys[:, 0])].max() <= bound + 1e-9
