"""Graph isomorphism classes, by colour refinement, closed walks and then a bounded search."""

import sys
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import networkx as nx
import numpy as np

from gmv_graphdb.data.batch import GraphBatch
from gmv_graphdb.data.refinement import compute_edge_labels
from gmv_graphdb.data.signature import ModelSignature
from gmv_graphdb.expressivity.classes import compute_graph_classes, compute_node_classes, group_by_class
from gmv_graphdb.ops.hashing import IndexArray, deduplicate_keys
from gmv_graphdb.transforms.walks import count_walks

# The search for an isomorphism can take exponential time, so it stops at these limits.
MAX_NODES = 1000
MAX_STEPS = 200_000
_REFINEMENT_ROUNDS = 64
_WALK_LENGTH = 8


def compute_isomorphism_classes(
    graph_batch: GraphBatch, signature: ModelSignature
) -> tuple[IndexArray, list[list[int]]]:
    """Return the first graph of `graph_batch` isomorphic to each graph, and the undecided pairs.

    Features are compared as `signature` reads them. An undecided pair counts as non-isomorphic.
    """
    signature = replace(signature, rounds=_REFINEMENT_ROUNDS, direction="both")
    result = np.arange(graph_batch.graph_count)
    undecided = []
    groups = group_by_class(compute_graph_classes(graph_batch, signature, "sum")[0])
    if not groups:
        return result, []
    members = np.sort(np.concatenate(groups))
    graph_batch = graph_batch.select_graphs(members)[0]
    colours = compute_node_classes(graph_batch, signature)[0]
    labels, label_rows = compute_edge_labels(graph_batch, signature)
    edges = np.stack([graph_batch.source, graph_batch.target, deduplicate_keys(labels)[0][label_rows]])
    for group in groups:
        by_adjacency: dict[bytes, int] = {}
        by_walks: dict[bytes, list[tuple[int, _Candidate]]] = defaultdict(list)
        for index, graph in zip(group, members.searchsorted(group).tolist(), strict=True):
            candidate = _Candidate(graph_batch, graph, colours, edges)
            result[index] = by_adjacency.setdefault(candidate.adjacency_key, index)
            if result[index] != index:
                continue
            representatives = by_walks[candidate.invariant_key]
            for other, representative in representatives:
                is_isomorphic = _check_isomorphism(representative, candidate)
                if is_isomorphic:
                    result[index] = by_adjacency[candidate.adjacency_key] = other
                    break
                if is_isomorphic is None:
                    undecided.append([other, index])
            else:
                representatives.append((index, candidate))
    return result, undecided


class _Candidate:
    """A graph with nodes sorted by colour. Within a class, equal `adjacency_key` implies isomorphism."""

    def __init__(self, graph_batch: GraphBatch, graph: int, colours: IndexArray, edges: IndexArray) -> None:
        nodes = np.concatenate([np.arange(*span) for span in graph_batch.node_ptr[:, graph : graph + 2]])
        graph_edges = np.hstack(
            [edges[:, :0], *(edges[:, a:b] for a, b in graph_batch.edge_ptr[:, graph : graph + 2])]
        )
        order = colours[nodes].argsort(kind="stable")
        graph_edges[:2] = order.argsort()[nodes.searchsorted(graph_edges[:2])]
        self.colours = colours[nodes[order]]
        self.edges = graph_edges[:, np.lexsort(graph_edges)]
        self.adjacency_key = self.edges.tobytes()

    @cached_property
    def node_invariants(self) -> IndexArray:
        """Each node's colour and closed walk counts, which separate most of what colours alone do not."""
        if len(self.colours) > MAX_NODES:
            return self.colours[:, None]
        walks = count_walks(np.ascontiguousarray(self.edges[:2]), len(self.colours), _WALK_LENGTH)[0]
        return np.column_stack([self.colours, walks])

    @property
    def invariant_key(self) -> bytes:
        return self.node_invariants[np.lexsort(self.node_invariants.T)].tobytes()

    @cached_property
    def graph(self) -> "nx.DiGraph[int]":
        labels = defaultdict(list)
        for source, target, label in self.edges.T.tolist():
            labels[source, target].append(label)
        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(
            (node, {"invariant": invariant}) for node, invariant in enumerate(self.node_invariants.tolist())
        )
        graph.add_edges_from((*endpoints, {"labels": labels[endpoints]}) for endpoints in labels)
        return graph


class _StepLimitExceeded(Exception):
    pass


def _check_isomorphism(first: _Candidate, second: _Candidate) -> bool | None:
    """Return whether `first` and `second` are isomorphic, or None if a limit is exceeded."""
    if len(first.colours) > MAX_NODES:
        return None
    step_count = 0

    def match_nodes(one: object, other: object) -> bool:
        nonlocal step_count
        step_count += 1
        if step_count > MAX_STEPS:
            raise _StepLimitExceeded
        return bool(one == other)

    # networkx raises the recursion limit for its search, and leaves it raised.
    limit = sys.getrecursionlimit()
    try:
        return bool(nx.is_isomorphic(first.graph, second.graph, match_nodes, dict.__eq__))
    except (_StepLimitExceeded, RecursionError):
        return None
    finally:
        sys.setrecursionlimit(limit)
