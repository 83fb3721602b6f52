"""The row cache of the torch backend."""

import struct
from contextlib import suppress

import torch
from torch import Tensor

from gmv_graphdb.ops.backend import RowCache

# A key can be in any slot of its bucket, so a look-up needs no loop. A full bucket drops the key.
BUCKET_SIZE = 8
_SLOTS_PER_ROW = 4
_MIN_CAPACITY = 16
# The key, the use count and the slots, of which there are up to twice as many as needed.
_ENTRY_BYTES = 16 + 4 + 2 * 4 * _SLOTS_PER_ROW


def split_signature(signature: bytes) -> tuple[int, int]:
    """Returns `signature` as two integers that need 64 bits, so that kernels always get the same type."""
    first, second = struct.unpack("qq", signature)
    return first & (1 << 62) - 1 | 1 << 62, second & (1 << 62) - 1 | 1 << 62


class RowTable:
    """Rows of one dtype and width. Entry ``i`` has ``keys[i]`` and ``rows[i]``. An empty slot holds -1."""

    def __init__(self, capacity: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        bucket_count = 1 << (max(capacity * _SLOTS_PER_ROW // BUCKET_SIZE, 1) - 1).bit_length()
        with torch.inference_mode(False):
            self.rows = torch.empty((capacity, width), dtype=dtype, device=device)
            # Slots of -1 read the spare last key.
            self.keys = torch.zeros((capacity + 1, 2), dtype=torch.int64, device=device)
            self.use_counts = torch.zeros(capacity + 1, dtype=torch.int32, device=device)
            self.slots = torch.full((bucket_count, BUCKET_SIZE), -1, dtype=torch.int32, device=device)
        self.bucket_count = bucket_count
        self.row_count = 0
        self.row_bytes = width * dtype.itemsize + _ENTRY_BYTES

    @property
    def capacity(self) -> int:
        return len(self.rows)


class TorchRowCache(RowCache):
    """One table for each dtype and width, which grows by doubling while the device has memory."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget = budget
        self._device = device
        self._tables: dict[tuple[torch.dtype, int], RowTable] = {}
        self._is_full = False
        self._stream: torch.cuda.Stream | None = None

    @property
    def bytes_used(self) -> int:
        return sum(table.capacity * table.row_bytes for table in self._tables.values())

    def get_table(self, dtype: torch.dtype, width: int) -> Tensor:
        return self._get_row_table(dtype, width).rows

    def look_up_rows(
        self, signature: bytes, keys: Tensor, rows: Tensor, dtype: torch.dtype, width: int
    ) -> tuple[Tensor, Tensor]:
        table = self._get_row_table(dtype, width)
        queries = self._sign_keys(signature, keys, rows)
        candidates = table.slots[queries[:, 0] & table.bucket_count - 1].long()
        is_match = (table.keys[candidates] == queries[:, None]).all(2)
        entries = torch.where(is_match, candidates, -1).amax(1)
        table.use_counts[entries] += 1
        return entries, (entries < 0).nonzero().view(-1)

    def reserve_rows(self, row_count: int, dtype: torch.dtype, width: int) -> int | None:
        table = self._get_row_table(dtype, width)
        required = table.row_count + row_count
        if required > table.capacity:
            affordable = table.capacity + (self.budget - self.bytes_used) // table.row_bytes
            if affordable >= required:
                with suppress(torch.OutOfMemoryError):
                    capacity = min(max(2 * required, _MIN_CAPACITY), affordable)
                    table = self._tables[dtype, width] = self._copy_table(table, capacity, None)
            if required > table.capacity:
                self._is_full = True
                return None
        table.row_count = required
        return required - row_count

    def insert_rows(
        self, signature: bytes, keys: Tensor, rows: Tensor, start: int, dtype: torch.dtype, width: int
    ) -> None:
        table = self._tables[dtype, width]
        table.keys[start : start + len(rows)] = self._sign_keys(signature, keys, rows)
        self._index_entries(table, start, start + len(rows))

    def evict_rows(self) -> None:
        if self._device.type == "cuda":
            self._adopt_stream(torch.cuda.current_stream(self._device))
        if not self._is_full:
            return
        self._is_full = False
        for kind in list(self._tables):
            table = self._tables.pop(kind)
            # Among rows used equally often, the newest stay.
            ranking = table.use_counts[: table.row_count].argsort(stable=True)
            with suppress(torch.OutOfMemoryError):
                retained = ranking[(table.row_count + 1) // 2 :]
                self._tables[kind] = self._copy_table(table, len(retained), retained)

    def _adopt_stream(self, stream: torch.cuda.Stream) -> None:
        """Orders a call on `stream` after the last one, which may have used another."""
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for table in self._tables.values():
                for tensor in table.rows, table.keys, table.use_counts, table.slots:
                    tensor.record_stream(stream)
        self._stream = stream

    def _get_row_table(self, dtype: torch.dtype, width: int) -> RowTable:
        if (dtype, width) not in self._tables:
            self._tables[dtype, width] = RowTable(0, width, dtype, self._device)
        return self._tables[dtype, width]

    def _copy_table(self, old: RowTable, capacity: int, entries: Tensor | None) -> RowTable:
        """Returns a new table with the `entries` of `old`, or all of them under the same indices."""
        new = RowTable(capacity, old.rows.shape[1], old.rows.dtype, self._device)
        selection = slice(old.row_count) if entries is None else entries
        count = new.row_count = old.row_count if entries is None else len(entries)
        new.rows[:count] = old.rows[selection]
        new.keys[:count] = old.keys[selection]
        new.use_counts[:count] = old.use_counts[selection] // (1 if entries is None else 2)
        self._index_entries(new, 0, count)
        return new

    def _sign_keys(self, signature: bytes, keys: Tensor, rows: Tensor) -> Tensor:
        # Keys and signatures are independent and uniform, so their sum loses nothing.
        first, second = split_signature(signature)
        return torch.stack([keys[rows, 0] + first, keys[rows, 1] + second], dim=1)

    def _index_entries(self, table: RowTable, start: int, stop: int) -> None:
        entries = torch.arange(start, stop, device=self._device)
        while len(entries):
            buckets = table.keys[entries, 0] & table.bucket_count - 1
            ways = (table.slots[buckets] >= 0).sum(1)
            has_slot = ways < BUCKET_SIZE
            entries, slots = entries[has_slot], (buckets * BUCKET_SIZE + ways)[has_slot]
            # Of the entries that chose the same slot one gets it, and the others try again.
            table.slots.view(-1)[slots] = entries.int()
            entries = entries[table.slots.view(-1)[slots] != entries]
