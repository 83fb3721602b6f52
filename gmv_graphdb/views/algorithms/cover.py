"""Set cover over views: which views to keep for the answers that they cover."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gmv_graphdb.data.batch import build_ptr
from gmv_graphdb.ops.hashing import IndexArray


class Cover(NamedTuple):
    """A CSR matrix of views by answers: view ``v`` covers ``answers[ptr[v]:ptr[v + 1]]``."""

    ptr: IndexArray
    answers: IndexArray

    @classmethod
    def from_pairs(cls, views: IndexArray, answers: IndexArray, view_count: int) -> "Cover":
        """Build from the pairs ``(views[i], answers[i])``, which may repeat, over `view_count` views."""
        width = int(answers.max(initial=0)) + 1
        views, answers = np.divmod(np.unique(views * width + answers), width)
        return cls(build_ptr(np.bincount(views, minlength=view_count)), answers)

    def get_answers(self, view: int) -> IndexArray:
        return self.answers[self.ptr[view] : self.ptr[view + 1]]


def select_greedy_cover(cover: Cover, weights: IndexArray, limit: int) -> IndexArray:
    """Select up to `limit` views of `cover`, each with the largest sum of `weights` of uncovered answers.

    Ties go to the lower index. A gain can only decrease, so it is recomputed only at the top of the heap.
    """
    weights = weights.copy()
    gains = np.diff(build_ptr(weights[cover.answers])[cover.ptr])
    heap = list(zip((-gains).tolist(), range(len(gains)), strict=True))
    heapq.heapify(heap)
    selected: list[int] = []
    while heap and len(selected) < limit:
        view = heapq.heappop(heap)[1]
        entry = (-int(weights[cover.get_answers(view)].sum()), view)
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            selected.append(view)
            weights[cover.get_answers(view)] = 0
    return np.array(selected, np.int64)


def remove_dominated_views(cover: Cover, is_stored: NDArray[np.bool_], candidates: IndexArray) -> IndexArray:
    """Return a minimal subset of `candidates` that covers all their answers outside the mask `is_stored`.

    Views with the fewest answers are removed first, and among equals the higher index.
    """
    sizes = np.diff(cover.ptr)
    is_kept = np.zeros(len(sizes), np.bool_)
    is_kept[candidates] = True
    reference_counts = is_stored + np.bincount(
        cover.answers[np.repeat(is_kept, sizes)], minlength=len(is_stored)
    )
    has_unique_answer = np.diff(build_ptr(reference_counts[cover.answers] == 1)[cover.ptr]) > 0
    removable = np.flatnonzero(is_kept & ~has_unique_answer)[::-1]
    for view in removable[sizes[removable].argsort(kind="stable")].tolist():
        answers = cover.get_answers(view)
        if reference_counts[answers].min(initial=2) > 1:
            reference_counts[answers] -= 1
            is_kept[view] = False
    return np.flatnonzero(is_kept)
