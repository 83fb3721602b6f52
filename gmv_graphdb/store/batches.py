"""A transaction is held in the server's heap, so each is bounded by rows and by bytes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 10_000
MAX_BYTES = 8 << 20


def split_range(count: int, size: int | None = None) -> Iterator[slice]:
    """Yield slices of `size` items, by default `MAX_ROWS`, that cover ``range(count)``."""
    size = size or MAX_ROWS
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def split_by_size(
    sizes: Sequence[int] | NDArray[np.int64], rows: Sequence[int] | None = None
) -> Iterator[slice]:
    """Yield slices whose `sizes` and `rows` sum to at most the limits. A larger item gets its own."""
    byte_ends = np.concatenate([[0], np.cumsum(sizes)])
    row_ends = np.arange(len(byte_ends)) if rows is None else np.concatenate([[0], np.cumsum(rows)])
    start = 0
    while start < len(sizes):
        by_bytes = np.searchsorted(byte_ends, byte_ends[start] + MAX_BYTES, "right")
        by_rows = np.searchsorted(row_ends, row_ends[start] + MAX_ROWS, "right")
        stop = max(int(min(by_bytes, by_rows)) - 1, start + 1)
        yield slice(start, stop)
        start = stop


def concatenate_by_id(rows: Iterable[Mapping[str, Any]], column: str) -> dict[str, list[Any]]:
    """For each `id`, the lists in `column` joined. A query splits a long list over rows to bound each."""
    lists: dict[str, list[Any]] = {}
    for row in rows:
        lists.setdefault(row["id"], []).extend(row[column])
    return lists
