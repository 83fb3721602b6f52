"""The CUDA backend: Triton kernels in place of the torch operations that need many launches."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from gmv_graphdb.ops import triton_kernels as kernels
from gmv_graphdb.ops.backend import Csr, IndexedRows, MessageForm, MessageKeys, RowCache, RowClasses
from gmv_graphdb.ops.torch_backend import TorchBackend
from gmv_graphdb.ops.torch_hashing import view_as_words
from gmv_graphdb.ops.torch_row_cache import RowTable, TorchRowCache, split_signature

_BLOCK_SIZE = 256
_TILE_SIZE = 2048
_CHECKSUM_WORD_COUNT = 4096
# One thread hashes a row, so wider rows are left to torch.
_MAX_HASHED_WIDTH = 256


def _launch(kernel: Any, count: int, *arguments: object, block_size: int = _BLOCK_SIZE) -> None:
    if count:
        kernel[(-(-count // block_size),)](count, *arguments, block_size)


class TritonRowCache(TorchRowCache):
    def look_up_rows(
        self, signature: bytes, keys: Tensor, rows: Tensor, dtype: torch.dtype, width: int
    ) -> tuple[Tensor, Tensor]:
        table = self._get_row_table(dtype, width)
        entries, missing = torch.empty_like(rows), torch.empty_like(rows)
        counter = torch.zeros(1, dtype=torch.int32, device=rows.device)
        index = table.slots, table.bucket_count, table.keys, table.use_counts
        query = keys, rows, *split_signature(signature)
        _launch(kernels.look_up_rows, rows.shape[0], *query, *index, entries, missing, counter)
        return entries, missing[: int(counter)]

    def insert_rows(
        self, signature: bytes, keys: Tensor, rows: Tensor, start: int, dtype: torch.dtype, width: int
    ) -> None:
        table = self._get_row_table(dtype, width)
        index = table.keys, table.slots, table.bucket_count
        _launch(kernels.index_entries, rows.shape[0], keys, rows, *split_signature(signature), start, *index)

    def _index_entries(self, table: RowTable, start: int, stop: int) -> None:
        index = table.keys, table.slots, table.bucket_count
        _launch(kernels.index_entries, stop - start, None, None, 0, 0, start, *index)


class TritonBackend(TorchBackend):
    def create_row_cache(self, budget: int) -> RowCache:
        return TritonRowCache(budget, self.device)

    def create_checksum(self, tensors: Sequence[Tensor]) -> Callable[[], object]:
        def is_aligned(tensor: Tensor) -> bool:
            return tensor.nbytes % 4 == 0 and tensor.data_ptr() % 4 == 0

        size = 4 * _CHECKSUM_WORD_COUNT
        span_list = [
            (tensor.data_ptr() + offset, min(size, tensor.nbytes - offset) // 4)
            for tensor in filter(is_aligned, tensors)
            for offset in range(0, tensor.nbytes, size)
        ]
        spans = torch.tensor(span_list, dtype=torch.int64, device=self.device)
        unaligned = [tensor for tensor in tensors if not is_aligned(tensor)]
        check_unaligned = super().create_checksum(unaligned) if unaligned else tuple

        def compute_checksum() -> object:
            total = self.create_zeros(1)
            with torch.cuda.device_of(total):
                _launch(
                    kernels.sum_checksums, len(span_list), spans, total, _CHECKSUM_WORD_COUNT, block_size=1
                )
            return int(total), check_unaligned()

        return compute_checksum

    def hash_rows(self, rows: Tensor) -> Tensor:
        words = view_as_words(rows)
        row_count, width = words.shape
        if not 0 < width <= _MAX_HASHED_WIDTH:
            return super().hash_rows(rows)
        keys = self.allocate_rows((row_count, 2), torch.int64)
        _launch(kernels.hash_words, row_count, words, keys, width)
        return keys

    def combine_keys(self, first: Tensor, second: Tensor) -> Tensor:
        keys = self.allocate_rows(second.shape, torch.int64)
        _launch(kernels.combine_keys, keys.shape[0], first.contiguous(), second.contiguous(), keys)
        return keys

    def hash_multiset(self, csr: Csr, messages: MessageKeys, prefix: Tensor | None) -> Tensor:
        keys = torch.zeros((csr.ptr.shape[0] - 1, 2), dtype=torch.int64, device=self.device)
        _launch(
            kernels.sum_message_keys, csr.edges.shape[0], csr.edges, self.expand_ptr(csr), *messages, keys
        )
        _launch(kernels.combine_keys, keys.shape[0], prefix, keys, keys)
        return keys

    def deduplicate_keys(self, keys: Tensor) -> RowClasses:
        row_count = keys.shape[0]
        slot_count = 2 << row_count.bit_length()
        slots = torch.full((slot_count + 1,), -1, dtype=torch.int32, device=self.device)
        representatives, classes, first_indices = (
            self.allocate_rows((row_count,), torch.int64) for _ in range(3)
        )
        outputs = representatives, classes, first_indices
        _launch(kernels.deduplicate_keys, row_count, keys, slots, slot_count, *outputs)
        return RowClasses(classes.index_select(0, representatives), first_indices[: int(slots[-1]) + 1])

    def deduplicate_pairs(self, left: Tensor, right: Tensor) -> RowClasses:
        return self.deduplicate_keys(self.hash_rows(torch.stack([left, right], dim=1)))

    def select_edges(self, csr: Csr, targets: Tensor) -> Csr:
        target_count = targets.shape[0]
        degrees = self.allocate_rows((target_count + 1,), torch.int64)
        _launch(kernels.count_edges, target_count + 1, csr.ptr, targets, degrees)
        ptr = degrees.cumsum(0)
        edge_count = int(ptr[-1])
        edges, offsets = (self.allocate_rows((edge_count,), torch.int64) for _ in range(2))
        _launch(
            kernels.select_edges, edge_count, csr.ptr, csr.edges, targets, target_count, ptr, edges, offsets
        )
        return Csr(ptr, edges, targets=offsets)

    def reduce_messages(
        self, reduction: str, csr: Csr, form: MessageForm, left: IndexedRows, right: IndexedRows
    ) -> Tensor:
        width, dtype = prod(left.table.shape[1:]), left.table.dtype
        sum_dtype = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        sums = torch.zeros((csr.ptr.shape[0] - 1, width), dtype=sum_dtype, device=self.device)
        column_count = min(1 << (width - 1).bit_length(), 64)
        operands = left.table.contiguous(), left.indices, right.table.contiguous(), right.indices
        constants = int(form), width, prod(right.table.shape[1:]), column_count
        arguments = self.expand_ptr(csr), csr.counts, *operands, sums, *constants
        _launch(kernels.sum_messages, csr.edges.shape[0], *arguments, block_size=_TILE_SIZE // column_count)
        return sums.to(dtype)
