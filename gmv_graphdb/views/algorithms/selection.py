"""GVSel: rank the views that match a node by coverage and by exponential decay since their last use."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gmv_graphdb.ops.hashing import IndexArray, Keys, deduplicate_keys

_MAX_SKETCH_COLOURS = 2_048
_SECONDS_PER_DAY = 86_400.0


def compute_sketch(colours: Keys, hops: IndexArray | None = None) -> bytes:
    """Return the first 64 bits of each distinct ``colours[round, node]``, earliest rounds first.

    With `hops`, a node's last ``hops[node]`` rounds are omitted: they cannot affect the seed.
    """
    if hops is not None:
        colours = colours[np.arange(len(colours))[:, None] + hops < len(colours)]
    colours = np.ascontiguousarray(colours).reshape(-1, 2)
    return colours[deduplicate_keys(colours)[1][:_MAX_SKETCH_COLOURS], 0].astype("<u8").tobytes()


def compute_coverage(query: bytes, views: Sequence[bytes]) -> NDArray[np.float64]:
    """Return the fraction of the sketch `query` that each sketch of `views` contains."""
    query_hashes = np.sort(np.frombuffer(query, "<u8"))
    view_hashes = np.frombuffer(b"".join(views), "<u8")
    is_shared = query_hashes[query_hashes.searchsorted(view_hashes) % len(query_hashes)] == view_hashes
    view_indices = np.repeat(np.arange(len(views)), [len(view) // 8 for view in views])
    return np.bincount(view_indices[is_shared], minlength=len(views)) / len(query_hashes)


def compute_decay(idle_seconds: ArrayLike, uses: ArrayLike) -> NDArray[np.float64]:
    """Return each view's decay after `idle_seconds`. Its retention is ``exp(-decay)``.

    The time constant is one day, plus one day for each of its `uses`.
    """
    return np.maximum(idle_seconds, 0) / (_SECONDS_PER_DAY * (1 + np.asarray(uses)))


def select_top_views(coverage: NDArray[np.float64], decay: NDArray[np.float64] | float, k: int) -> IndexArray:
    """Return the `k` views with the highest ``coverage * exp(-decay)``, in descending order."""
    # As logarithms, because the retention of an old view underflows.
    return np.argsort(decay - np.log(coverage + 1e-9), kind="stable")[:k]


def blend_outputs(
    outputs: NDArray[np.float64], weights: IndexArray, is_integer: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the mean of `outputs` under `weights`, or the weighted mode in the columns `is_integer`."""
    blended = weights @ outputs / weights.sum()
    if is_integer.any():
        values, inverse = np.unique(outputs[:, is_integer], axis=0, return_inverse=True)
        blended[is_integer] = values[np.bincount(inverse.ravel(), weights).argmax()]
    return blended
