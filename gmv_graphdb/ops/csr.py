"""Groups indices by value with a counting sort. It needs no torch, so `data` can import it."""

import numpy as np

from gmv_graphdb.ops.hashing import IndexArray
from gmv_graphdb.utils.jit import kernel


@kernel
def build_csr(targets: IndexArray, target_count: int) -> tuple[IndexArray, IndexArray]:
    """Returns CSR offsets for `target_count` values, and the indices of `targets` grouped by value."""
    ptr = np.zeros(target_count + 2, np.int64)
    for target in targets:
        ptr[np.uint64(target + 2)] += 1
    for target in range(2, target_count + 2):
        ptr[target] += ptr[target - 1]
    edges = np.empty(len(targets), np.int64)
    for edge in range(len(targets)):
        slot = np.uint64(targets[edge] + 1)
        edges[np.uint64(ptr[slot])] = edge
        ptr[slot] += 1
    return ptr[:-1], edges
