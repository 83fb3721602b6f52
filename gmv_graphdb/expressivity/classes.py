"""Weisfeiler-Leman equivalence classes of nodes and of graphs."""

from dataclasses import replace
from itertools import count

import numpy as np

from gmv_graphdb.data.batch import GraphBatch
from gmv_graphdb.data.refinement import (
    compute_edge_labels,
    compute_graph_keys,
    compute_initial_colours,
    refine_colours,
)
from gmv_graphdb.data.signature import ModelSignature
from gmv_graphdb.ops.hashing import IndexArray, Keys, combine_keys, deduplicate_keys, hash_rows

READOUTS = ("sum", "mean", "max")


def compute_node_classes(graph_batch: GraphBatch, signature: ModelSignature) -> tuple[IndexArray, bool]:
    """Return the node partition of `graph_batch` after `signature.rounds`, and whether it is stable."""
    keys = compute_initial_colours(graph_batch, signature)
    labels = compute_edge_labels(graph_batch, signature)
    classes, first_indices = deduplicate_keys(keys)
    for _ in range(signature.rounds):
        previous_count = len(first_indices)
        keys = refine_colours(keys, graph_batch.source, graph_batch.target, *labels, signature.direction)
        classes, first_indices = deduplicate_keys(keys)
        if len(first_indices) == previous_count:
            return classes, True
    return classes, False


def compute_graph_classes(
    graph_batch: GraphBatch, signature: ModelSignature, readout: str
) -> tuple[IndexArray, bool]:
    """Return each graph's class under `readout`, as its first member, and whether the partition is stable."""
    result = np.arange(graph_batch.graph_count)
    graphs = np.arange(graph_batch.graph_count)
    keys = compute_initial_colours(graph_batch, signature)
    labels = compute_edge_labels(graph_batch, signature)
    previous_count = -1
    for depth in count():
        classes, first_indices = deduplicate_keys(_pool_colours(graph_batch, signature, keys, readout))
        result[graphs] = graphs[first_indices][classes]
        # A singleton class is final, and most classes are singletons after a few rounds.
        ambiguous = np.flatnonzero(np.bincount(classes)[classes] > 1)
        if len(ambiguous) == 0:
            return result, True
        if len(ambiguous) <= len(graphs) // 2:
            graph_batch, nodes = graph_batch.select_graphs(ambiguous)
            graphs = graphs[ambiguous]
            keys = keys[nodes]
            labels = compute_edge_labels(graph_batch, signature)
            previous_count = -1
        colour_count = len(deduplicate_keys(keys)[1])
        if colour_count == previous_count or depth == signature.rounds:
            break
        keys = refine_colours(keys, graph_batch.source, graph_batch.target, *labels, signature.direction)
        previous_count = colour_count
    return result, colour_count == previous_count


def group_by_class(classes: IndexArray) -> list[list[int]]:
    """Return the indices of each of `classes` that has several members, ordered by first member."""
    members = np.flatnonzero(np.bincount(classes)[classes] > 1)
    members = members[classes[members].argsort(kind="stable")]
    ptr = np.flatnonzero(np.diff(classes[members], prepend=-1)).tolist()
    indices = members.tolist()
    return sorted(indices[start:stop] for start, stop in zip(ptr, [*ptr[1:], None], strict=False))


def _pool_colours(graph_batch: GraphBatch, signature: ModelSignature, keys: Keys, readout: str) -> Keys:
    """Hash each graph's `keys` as a multiset (sum), a distribution (mean) or a set (max), by `readout`."""
    if readout == "sum":
        return compute_graph_keys(graph_batch, signature, keys)
    pairs, first_indices = deduplicate_keys(combine_keys(keys, hash_rows(graph_batch.batch)))
    keys, batch = keys[first_indices], graph_batch.batch[first_indices]
    if readout == "mean":
        counts = np.bincount(pairs)
        divisors = np.zeros(graph_batch.graph_count, np.int64)
        np.gcd.at(divisors, batch, counts)
        keys = combine_keys(keys, hash_rows(counts // divisors[batch]))
    return compute_graph_keys(replace(graph_batch, batch=batch), signature, keys)
