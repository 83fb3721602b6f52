"""Compares shared execution and certificates with the eager model."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Batch

from gmv_graphdb.compiler.analysis.model_tracing import analyze_model
from gmv_graphdb.data.conversion import to_data, to_graph_batch
from gmv_graphdb.data.refinement import compute_final_colours, compute_graph_keys
from gmv_graphdb.data.signature import ModelSignature
from gmv_graphdb.inference.probes import create_probe, sample_features
from gmv_graphdb.ops.hashing import combine_keys, deduplicate_keys

# Nodes and edges of each type, and graphs. They differ from each other and from all widths.
_PROBES = (([23, 29, 31, 37, 41], 1), ([43, 47, 53, 59, 61], 1), ([67, 71, 73, 79, 83], 7))


def assert_close(actual, expected):
    """Asserts that `actual` equals `expected` up to rounding, and holds no proxy."""
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(actual_leaf) is type(expected_leaf)
        if isinstance(expected_leaf, torch.Tensor):
            tolerance = (
                1e-9 if expected_leaf.dtype is torch.float64 else 1e-3 * expected_leaf.is_floating_point()
            )
            torch.testing.assert_close(
                actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        else:
            assert actual_leaf == expected_leaf


def analyze_batch(model, graph_batch):
    return analyze_model(model, to_data(graph_batch, batch=True, copy=True), graph_batch.levels)


def create_probe_like(graph_batch, sizes, graphs=1):
    type_count = len(graph_batch.schema.node_types) + len(graph_batch.schema.edge_types)
    return create_probe(
        sample_features(graph_batch, graph_batch.schema, {}), np.array(sizes[:type_count]), graphs
    )


def certify_model(model, data):
    """Returns what the traces of `model` agree on, on probes with the attributes of `data`."""
    graph_batch = to_graph_batch(data)
    first = analyze_batch(model, create_probe_like(graph_batch, *_PROBES[0]))
    if first.scope is None:
        return first
    second, batched = (analyze_batch(model, create_probe_like(graph_batch, *sizes)) for sizes in _PROBES[1:])
    if second.program != first.program:
        return replace(first, scope=None, reason="it runs other operations on other graphs")
    return replace(
        first, separable=first.separable and batched.separable and batched.program == first.program
    )


def run_per_graph(model, data):
    """Returns the concatenated results of `model` on each graph of `data`."""
    with torch.no_grad():
        results = [tree_leaves(model(Batch.from_data_list([graph]))) for graph in data.to_data_list()]
    return [torch.cat([torch.atleast_1d(part) for part in parts]) for parts in zip(*results, strict=True)]


def create_signature(analysis, schema):
    """Returns the signature of the colours that `analysis` certifies for graphs with `schema`."""
    reads = tuple(feature for feature in schema.features if feature.attribute in analysis.reads)
    return ModelSignature(analysis.rounds, analysis.direction, reads, schema.node_types, schema.edge_types)


def keys_determine_outputs(analysis, data, outputs):
    """Whether rows with equal keys under `analysis` have equal `outputs`."""
    graph_batch = to_graph_batch(data)
    signature = create_signature(analysis, graph_batch.schema)
    nodes = compute_final_colours(graph_batch, signature)
    graph_keys = compute_graph_keys(graph_batch, signature, nodes)
    if analysis.scope == "graph":
        nodes = combine_keys(nodes, graph_keys[graph_batch.batch])
    for output, values in zip(analysis.outputs, outputs, strict=True):
        keys = graph_keys if output.level == "graph" else nodes[graph_batch.get_node_range(output.store)]
        inverse, first = deduplicate_keys(np.ascontiguousarray(keys))
        values = values.reshape(len(keys), *output.shape).double()
        if not torch.allclose(values, values[first[inverse]], rtol=1e-8, atol=1e-8, equal_nan=True):
            return False
    return True


def assert_certificate_holds(analysis, model, data):
    with torch.no_grad():
        outputs = tree_leaves(model(data.clone())) if analysis.separable else run_per_graph(model, data)
    assert keys_determine_outputs(analysis, data, outputs), f"too shallow: {analysis}"
