"""The row cache of the CPU backend."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmv_graphdb.ops.backend import RowCache
from gmv_graphdb.ops.hashing import IndexArray, Keys, absorb
from gmv_graphdb.ops.parallel import Team, get_team, parallelize
from gmv_graphdb.ops.prefetch import prefetch
from gmv_graphdb.utils.jit import kernel

type _Words = NDArray[np.uint64]

# The columns of an entry. A row's table index is its offset in the arena divided by its size.
_KEY_A, _KEY_B, _TABLE_INDEX, _SIZE, _USE_COUNT = range(5)
# An entry and its share of the slots, when both arrays have just grown.
_ENTRY_BYTES = 2 * 5 * 8 + 4 * 8
_MAX_USE_COUNT = 255
_PREFAULT_BYTES = 32 << 20
_LOW_HALF = np.uint64(0xFFFFFFFF)


class NumbaRowCache(RowCache):
    """All rows are in one arena, which the system backs with memory only as it fills."""

    _entries: _Words
    _slots: _Words
    _entry_count: int
    _end: int  # the offset in the arena after the last row

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._arena = np.empty(budget, np.uint8)
        self._tables: dict[tuple[torch.dtype, int], Tensor] = {}
        self._requested_bytes = self._prefaulted_end = 0
        self._clear()

    @property
    def bytes_used(self) -> int:
        return self._end + self._entry_count * _ENTRY_BYTES

    def get_table(self, dtype: torch.dtype, width: int) -> Tensor:
        if (dtype, width) not in self._tables:
            size = width * dtype.itemsize
            with torch.inference_mode(False):
                usable = self._arena[: self.budget // size * size]
                rows = torch.from_numpy(usable).view(dtype) if len(usable) else torch.empty(0, dtype=dtype)
                self._tables[dtype, width] = rows.view(-1, width)
        return self._tables[dtype, width]

    def look_up_rows(
        self, signature: bytes, keys: Keys, rows: IndexArray, dtype: torch.dtype, width: int
    ) -> tuple[IndexArray, IndexArray]:
        seed = np.frombuffer(signature, np.uint64)
        return _look_up_rows(get_team(), self._slots, self._entries, seed, keys, rows)

    def reserve_rows(self, row_count: int, dtype: torch.dtype, width: int) -> int | None:
        size = width * dtype.itemsize
        start = -(-self._end // size)
        self._requested_bytes += row_count * (size + _ENTRY_BYTES)
        if (start + row_count) * size + (self._entry_count + row_count) * _ENTRY_BYTES > self.budget:
            return None
        self._end = (start + row_count) * size
        if self._end > max(self._prefaulted_end, _PREFAULT_BYTES):
            # The first write to a page is slow, above all in a virtual machine. Torch's threads share it.
            first = max(self._prefaulted_end, start * size)
            self._prefaulted_end = self._end + _PREFAULT_BYTES
            torch.from_numpy(self._arena[first : self._prefaulted_end : 256]).zero_()
        return start

    def insert_rows(
        self, signature: bytes, keys: Keys, rows: IndexArray, start: int, dtype: torch.dtype, width: int
    ) -> None:
        self._is_consistent = False
        indexed_count, entry_count = self._entry_count, self._entry_count + len(rows)
        if entry_count > len(self._entries):
            entries = np.empty((2 * entry_count, 5), np.uint64)
            entries[:indexed_count] = self._entries[:indexed_count]
            self._entries = entries
        seed = np.frombuffer(signature, np.uint64)
        _write_entries(self._entries[indexed_count:], seed, keys, rows, start, width * dtype.itemsize)
        if 2 * entry_count > len(self._slots):
            self._slots = np.zeros(1 << (2 * entry_count).bit_length(), np.uint64)
            indexed_count = 0
        _index_entries(self._slots, self._entries, indexed_count, entry_count)
        self._entry_count = entry_count
        self._is_consistent = True

    def evict_rows(self) -> None:
        if not self._is_consistent:  # an interrupt ended an update
            self._clear()
        requested_bytes = min(self._requested_bytes, self.budget // 2)
        self._requested_bytes = 0
        if self.bytes_used + requested_bytes <= self.budget:
            return
        entries = self._entries[: self._entry_count]
        # Among rows used equally often, the newest stay.
        ranking = np.argsort(entries[:, _USE_COUNT].astype(np.uint8), kind="stable")[::-1]
        cumulative_bytes = np.cumsum(entries[ranking, _SIZE] + np.uint64(_ENTRY_BYTES))
        retained_bytes = self.budget - max(requested_bytes, self.budget // 4)
        retained = entries[
            np.sort(ranking[: np.searchsorted(cumulative_bytes, retained_bytes, side="right")])
        ]
        # Use counts decay, so that rows that were once popular are evicted in time.
        retained[:, _USE_COUNT] -= retained[:, _USE_COUNT] // np.uint64(4)
        self._is_consistent = False
        self._slots = np.zeros(len(self._slots), np.uint64)
        self._end = _compact_rows(self._arena, retained)
        self._entries[: len(retained)] = retained
        self._entry_count = len(retained)
        _index_entries(self._slots, self._entries, 0, len(retained))
        self._is_consistent = True

    def _clear(self) -> None:
        self._entries = np.empty((0, 5), np.uint64)
        self._slots = np.zeros(2, np.uint64)
        self._entry_count = self._end = 0
        self._is_consistent = True


@kernel
def _look_up_block(
    start: int,
    stop: int,
    slots: _Words,
    entries: _Words,
    seed: _Words,
    keys: Keys,
    rows: IndexArray,
    table_indices: IndexArray,
) -> None:
    # A slot holds half of a key's word above its entry's number, so a miss rarely reads an entry.
    # Each pass prefetches what the next one reads, so that the block's cache misses overlap.
    mask = np.uint64(len(slots) - 1)
    queries = np.empty((stop - start, 2), np.uint64)
    for query, row in enumerate(rows[start:stop]):
        queries[query, 0], queries[query, 1] = absorb(seed[0], seed[1], keys[row, 0], keys[row, 1])
        prefetch(slots, np.int64(queries[query, 0] & mask))
    for query in range(len(queries)):
        prefetch(entries, 5 * (np.int64(slots[queries[query, 0] & mask] & _LOW_HALF) - 1))
    for query in range(len(queries)):
        a, b = queries[query, 0], queries[query, 1]
        slot = a & mask
        table_indices[start + query] = -1
        while slots[slot]:
            entry = (slots[slot] & _LOW_HALF) - np.uint64(1)
            is_candidate = slots[slot] | _LOW_HALF == b | _LOW_HALF
            if is_candidate and entries[entry, _KEY_A] == a and entries[entry, _KEY_B] == b:
                table_indices[start + query] = entries[entry, _TABLE_INDEX]
                entries[entry, _USE_COUNT] += np.uint64(entries[entry, _USE_COUNT] < _MAX_USE_COUNT)
                break
            slot = (slot + np.uint64(1)) & mask


_launch_look_up = parallelize(_look_up_block)


@kernel
def _look_up_rows(
    team: Team, slots: _Words, entries: _Words, seed: _Words, keys: Keys, rows: IndexArray
) -> tuple[IndexArray, IndexArray]:
    table_indices = np.empty(len(rows), np.int64)
    _launch_look_up(team, len(rows), 512, (slots, entries, seed, keys, rows, table_indices))
    missing, miss_count = np.empty(len(rows), np.int64), 0
    for query in range(len(rows)):
        missing[miss_count] = query
        miss_count += table_indices[query] < 0
    return table_indices, missing[:miss_count]


@kernel
def _write_entries(
    entries: _Words, seed: _Words, keys: Keys, rows: IndexArray, start: int, size: int
) -> None:
    for offset, row in enumerate(rows):
        entry = entries[offset]
        entry[_KEY_A], entry[_KEY_B] = absorb(seed[0], seed[1], keys[row, 0], keys[row, 1])
        entry[_TABLE_INDEX], entry[_SIZE], entry[_USE_COUNT] = start + offset, size, 0


@kernel
def _index_entries(slots: _Words, entries: _Words, start: int, stop: int) -> None:
    mask = np.uint64(len(slots) - 1)
    for entry in range(start, stop):
        prefetch(slots, np.int64(entries[min(entry + 8, stop - 1), _KEY_A] & mask))
        slot = entries[entry, _KEY_A] & mask
        while slots[slot]:
            slot = (slot + np.uint64(1)) & mask
        slots[slot] = (entries[entry, _KEY_B] & ~_LOW_HALF) | np.uint64(entry + 1)


@kernel
def _compact_rows(arena: NDArray[np.uint8], entries: _Words) -> int:
    """Moves the rows of `entries` to the front of `arena`, in order. Returns the offset of their end."""
    end = np.int64(0)
    for entry in entries:
        size = np.int64(entry[_SIZE])
        new, old = -(-end // size), np.int64(entry[_TABLE_INDEX])
        source, target = arena[old * size : (old + 1) * size], arena[new * size : (new + 1) * size]
        for byte in range(size):
            target[byte] = source[byte]
        entry[_TABLE_INDEX], end = new, (new + 1) * size
    return int(end)
