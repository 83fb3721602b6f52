"""GVMin within a view: merge nodes of equal colour while preserving every colour.

After Bollen et al., "Learning graph neural networks using exact compression", 2023.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmv_graphdb.data.batch import GraphBatch
from gmv_graphdb.data.refinement import compute_final_colours
from gmv_graphdb.data.signature import ModelSignature
from gmv_graphdb.ops.hashing import IndexArray, Keys, combine_keys, deduplicate_keys, hash_rows

# For each row of `GraphBatch.sizes`, whether the model runs its certified program on a graph of that size.
type SizeCheck = Callable[[IndexArray], NDArray[np.bool_]]


class Minimised(NamedTuple):
    graphs: GraphBatch
    nodes: IndexArray  # each node's original index, ascending
    counts: IndexArray  # the number of original nodes that each node represents


def skip_minimisation(graphs: GraphBatch) -> Minimised:
    """Return `graphs` as a result in which each node represents only itself."""
    return Minimised(graphs, np.arange(graphs.num_nodes), np.ones(graphs.num_nodes, np.int64))


def minimise_graphs(
    graphs: GraphBatch,
    signature: ModelSignature,
    final_colours: Keys,
    seeds: IndexArray | None = None,
    check_sizes: SizeCheck | None = None,
) -> Minimised:
    """Merge the nodes of each graph of `graphs` that have equal `final_colours` under `signature`.

    `seeds`, at most one per graph, are kept. A path ``a - b - c`` with equal features becomes ``b -> a`` and,
    twice, ``a -> b``. A graph is left unchanged if merging would change a colour, or if `check_sizes` rejects
    its new size.
    """
    if signature.scope != "local":
        return skip_minimisation(graphs)
    inverse, first_indices = deduplicate_keys(combine_keys(final_colours, hash_rows(graphs.batch)))
    if seeds is not None:
        first_indices[inverse[seeds]] = seeds
    representatives = first_indices[inverse]
    result = _merge_nodes(graphs, representatives, signature.direction == "out")
    is_rejected = ~check_sizes(result.graphs.sizes) if check_sizes else np.zeros(graphs.graph_count, np.bool_)
    # Redirecting an edge changes its sender's neighbourhood, which matters in the direction "both".
    is_changed = (compute_final_colours(result.graphs, signature) != final_colours[result.nodes]).any(axis=1)
    is_rejected[result.graphs.batch[is_changed]] = True
    if is_rejected.any():
        restored = np.flatnonzero(is_rejected[graphs.batch])
        representatives[restored] = restored
        result = _merge_nodes(graphs, representatives, signature.direction == "out")
    return result


def _merge_nodes(graphs: GraphBatch, representatives: IndexArray, is_outward: bool) -> Minimised:
    """Keep only the `representatives`, and redirect their incoming (or, if `is_outward`, outgoing) edges."""
    sender, receiver = (graphs.target, graphs.source) if is_outward else (graphs.source, graphs.target)
    all_nodes = np.arange(graphs.num_nodes)
    is_kept = representatives == all_nodes
    is_self_loop = sender == receiver
    new_sender = np.where(is_self_loop, receiver, representatives[sender])
    # An edge within a class must not become a self-loop, so the class keeps a second node.
    is_within_class = (new_sender == receiver) & ~is_self_loop
    second_representatives = all_nodes.copy()
    second_representatives[receiver[is_within_class]] = sender[is_within_class]
    new_sender[is_within_class] = second_representatives[receiver[is_within_class]]
    is_kept[new_sender[is_within_class]] = True
    nodes = np.flatnonzero(is_kept)
    counts = np.bincount(np.where(is_kept, all_nodes, representatives), minlength=graphs.num_nodes)[nodes]
    rewired = replace(graphs, target=new_sender) if is_outward else replace(graphs, source=new_sender)
    return Minimised(rewired.take_rows(nodes, np.flatnonzero(is_kept[receiver])), nodes, counts)
