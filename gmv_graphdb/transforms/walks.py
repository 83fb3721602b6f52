"""Exact counts of closed walks, the diagonals of the powers of the adjacency matrix."""

import numpy as np

from gmv_graphdb.errors import InvalidInput
from gmv_graphdb.ops.hashing import (
    IndexArray,
    combine_keys,
    deduplicate_keys,
    hash_multiset,
    hash_rows,
    kernel,
)
from gmv_graphdb.transforms.columns import AppendColumns, GraphArrays, build_adjacency_lists, validate_count

# Counts saturate here, so that a sum of two still fits in 64 bits.
_MAX_COUNT = 2**62
_HUB_DEGREE_THRESHOLD = 64


class ClosedWalks(AppendColumns):
    """Append to `x` the number of walks of 1, 2, ... `length` edges from each node back to itself.

    Walks follow the edge direction, and parallel edges count separately. In a triangle, ``ClosedWalks(3)``
    gives each node the columns ``0, 2, 2``.
    """

    def __init__(self, length: int) -> None:
        self.length = validate_count(length, "`length`")

    def compute_columns(self, arrays: GraphArrays) -> IndexArray:
        counts, overflow_length = count_walks(
            arrays.edge_index, len(arrays.x), self.length, arrays.max_exact_integer
        )
        if overflow_length:
            dtype_hint = ", or make `x` float64" if arrays.x.dtype == np.float32 else ""
            raise InvalidInput(
                f"The counts of closed walks of length {overflow_length} overflow: {arrays.x.dtype} is exact "
                f"only up to {arrays.max_exact_integer:,}. Use a length below {overflow_length}{dtype_hint}."
            )
        return counts

    def __repr__(self) -> str:
        return f"ClosedWalks({self.length})"


def count_walks(
    edge_index: IndexArray, node_count: int, length: int, max_count: int = _MAX_COUNT
) -> tuple[IndexArray, int]:
    """Count each node's closed walks of up to `length` edges in `edge_index`.

    Returns the counts and 0, or incomplete counts and the shortest length at which one exceeds `max_count`.
    """
    if edge_index.shape[1] < 1000 or np.bincount(edge_index.ravel()).max() < _HUB_DEGREE_THRESHOLD:
        return _count_walks_from(edge_index, node_count, np.arange(node_count), length, max_count)
    # Walks through a hub are expensive. Nodes with equal neighbour multisets have equal counts.
    node_keys = hash_rows(np.arange(node_count))
    inverse, first_indices = deduplicate_keys(
        combine_keys(
            hash_multiset(edge_index[0], node_count, node_keys, edge_index[1]),
            hash_multiset(edge_index[1], node_count, node_keys, edge_index[0]),
        )
    )
    counts, overflow_length = _count_walks_from(edge_index, node_count, first_indices, length, max_count)
    return counts[inverse], overflow_length


@kernel
def _count_walks_from(
    edge_index: IndexArray, node_count: int, origins: IndexArray, length: int, max_count: int
) -> tuple[IndexArray, int]:
    """Like `count_walks`, for the nodes `origins`, by alternating a forward and a backward frontier."""
    out_ptr, successors = build_adjacency_lists(edge_index[0], edge_index[1], node_count)
    in_ptr, predecessors = build_adjacency_lists(edge_index[1], edge_index[0], node_count)
    counts = np.zeros((len(origins), length), np.int64)
    # Rows 0 to 2 rotate between the forward, backward and next frontiers.
    walks = np.zeros((3, node_count), np.int64)
    frontiers = np.empty((3, node_count + 1), np.int64)
    overflow_length = 0
    for row in range(len(origins)):
        active, opposite, following = 0, 1, 2
        walks[0, origins[row]] = walks[1, origins[row]] = 1
        frontiers[0, 0] = frontiers[1, 0] = origins[row]
        active_size = opposite_size = 1
        for step in range(overflow_length - 1 if overflow_length else length):
            ptr, neighbours = (in_ptr, predecessors) if step % 2 else (out_ptr, successors)
            size = 0
            for index in range(active_size):
                node = np.uint64(frontiers[active, index])
                walk_count, walks[active, node] = walks[active, node], 0
                for edge in range(ptr[node], ptr[node + np.uint64(1)]):
                    neighbour = np.uint64(neighbours[np.uint64(edge)])
                    previous_count = walks[following, neighbour]
                    frontiers[following, np.uint64(size)] = neighbour
                    size += previous_count == 0
                    walks[following, neighbour] = min(previous_count, _MAX_COUNT - walk_count) + walk_count
            closed_count, estimate = 0, 0.0
            for index in range(opposite_size):
                node = np.uint64(frontiers[opposite, index])
                closed_count += walks[opposite, node] * walks[following, node]
                estimate += float(walks[opposite, node]) * walks[following, node]
            counts[row, step] = _MAX_COUNT if estimate > 1.5 * _MAX_COUNT else min(closed_count, _MAX_COUNT)
            active, opposite, following = opposite, following, active
            active_size, opposite_size = opposite_size, size
            if counts[row, step] > max_count:
                overflow_length = step + 1
            if overflow_length == step + 1 or size == 0:
                break
        for index in range(active_size):
            walks[active, frontiers[active, index]] = 0
        for index in range(opposite_size):
            walks[opposite, frontiers[opposite, index]] = 0
    return counts, overflow_length
