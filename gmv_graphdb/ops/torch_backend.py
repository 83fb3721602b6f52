"""A backend in portable torch operations, for any device."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from gmv_graphdb.ops.backend import (
    Backend,
    Csr,
    IndexedRows,
    MessageForm,
    MessageKeys,
    RowCache,
    RowClasses,
)
from gmv_graphdb.ops.torch_hashing import absorb, hash_words, view_as_words
from gmv_graphdb.ops.torch_row_cache import TorchRowCache


class TorchBackend(Backend):
    chunk_size = 1 << 27
    has_cheap_deduplication = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def create_row_cache(self, budget: int) -> RowCache:
        return TorchRowCache(budget, self.device)

    def create_checksum(self, tensors: Sequence[Tensor]) -> Callable[[], object]:
        views = [tensor.detach().view(-1).view(torch.uint8) for tensor in tensors]
        snapshot = torch.cat(views)
        return lambda: torch.equal(torch.cat(views), snapshot)

    def convert_indices(self, index: Tensor) -> tuple[Tensor, int, int]:
        indices = index.long().contiguous()
        minimum, maximum = torch.stack(indices.aminmax()).tolist() if len(indices) else (0, -1)
        return indices, minimum, maximum

    def to_tensor(self, indices: Tensor) -> Tensor:
        return indices

    def create_zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int64, device=self.device)

    def create_range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def find_nonzero(self, mask: Tensor) -> Tensor:
        return mask.nonzero().view(-1)

    def allocate_rows(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def take_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        return table.index_select(0, indices)

    def hash_rows(self, rows: Tensor) -> Tensor:
        return hash_words(view_as_words(rows))

    def take_keys(self, keys: Tensor, indices: Tensor) -> Tensor:
        return keys.index_select(0, indices)

    def combine_keys(self, first: Tensor, second: Tensor) -> Tensor:
        return absorb(first, second)

    def concatenate_keys(self, parts: Sequence[Tensor | int]) -> Tensor:
        tagged = []
        for index, part in enumerate(parts):
            row_count = part if isinstance(part, int) else len(part)
            tags = torch.full((row_count, 2), index + 1, device=self.device)
            tagged.append(self.combine_keys(tags, tags if isinstance(part, int) else part))
        return torch.cat(tagged)

    def hash_multiset(self, csr: Csr, messages: MessageKeys, prefix: Tensor | None) -> Tensor:
        # Sums wrap, so the difference of two running sums is exact.
        running_sums = self._hash_messages(csr.edges, messages).T.cumsum(1)
        sums = torch.nn.functional.pad(running_sums, (1, 0))[:, csr.ptr].diff(dim=1).T
        return absorb(torch.ones_like(sums) if prefix is None else prefix, sums)

    def deduplicate_keys(self, keys: Tensor) -> RowClasses:
        classes = self._deduplicate_values(keys[:, 0])
        if torch.equal(keys[classes.first_indices, 1][classes.inverse], keys[:, 1]):
            return classes
        return self.deduplicate_pairs(classes.inverse, self._deduplicate_values(keys[:, 1]).inverse)

    def deduplicate_pairs(self, left: Tensor, right: Tensor) -> RowClasses:
        return self._deduplicate_values((left << 32) + right)

    def build_csr(self, targets: Tensor, target_count: int) -> Csr:
        sorted_targets, edges = targets.sort(stable=True)
        ptr = torch.searchsorted(sorted_targets, self.create_range(0, target_count + 1))
        return Csr(ptr, edges, targets=sorted_targets)

    def select_edges(self, csr: Csr, targets: Tensor) -> Csr:
        starts = csr.ptr[targets]
        degrees = csr.ptr[targets + 1] - starts
        ptr = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
        offsets = (starts - ptr[:-1]).repeat_interleave(degrees)
        return Csr(ptr, csr.edges[offsets + self.create_range(0, len(offsets))])

    def merge_edges(self, csr: Csr, messages: MessageKeys) -> Csr:
        targets = self.expand_ptr(csr)
        keys = self.combine_keys(targets[:, None].expand(-1, 2), self._hash_messages(csr.edges, messages))
        inverse, first_indices = self.deduplicate_keys(keys)
        counts = torch.zeros_like(first_indices).index_add_(0, inverse, torch.ones_like(inverse))
        offsets, order = first_indices.sort()
        return Csr(torch.searchsorted(offsets, csr.ptr), csr.edges[offsets], counts[order])

    def expand_ptr(self, csr: Csr) -> Tensor:
        if csr.targets is not None:
            return csr.targets
        return torch.repeat_interleave(csr.ptr.diff(), output_size=len(csr.edges))

    def can_reduce(self, reduction: str, dtype: torch.dtype) -> bool:
        return reduction == "sum"

    def reduce_messages(
        self, reduction: str, csr: Csr, form: MessageForm, left: IndexedRows, right: IndexedRows
    ) -> Tensor:
        return sum_messages(self, csr, form, left, right)

    def _hash_messages(self, edges: Tensor, messages: MessageKeys) -> Tensor:
        sender_keys, senders, edge_keys = messages
        keys = self.take_keys(sender_keys, edges if senders is None else senders[edges])
        return keys if edge_keys is None else self.combine_keys(self.take_keys(edge_keys, edges), keys)

    def _deduplicate_values(self, values: Tensor) -> RowClasses:
        distinct, inverse = values.unique(return_inverse=True)
        rows = self.create_range(0, len(values))
        first_indices = torch.empty_like(distinct).scatter_reduce_(
            0, inverse, rows, "amin", include_self=False
        )
        return RowClasses(inverse, first_indices)


def sum_messages(
    backend: Backend, csr: Csr, form: MessageForm, left: IndexedRows, right: IndexedRows
) -> Tensor:
    """`Backend.reduce_messages` for sums, in torch operations that autograd can differentiate."""

    def flatten_rows(rows: IndexedRows) -> Tensor:
        return backend.materialize_rows(rows).reshape(len(csr.edges), prod(rows.table.shape[1:]))

    messages = flatten_rows(left)
    if form is MessageForm.SCALE:
        scales = flatten_rows(right)
        messages = (messages.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)
    elif form is not MessageForm.LEFT:
        messages = messages + flatten_rows(right)
        messages = messages.relu() if form is MessageForm.ADD_RELU else messages
    dtype = messages.dtype
    if dtype in (torch.float16, torch.bfloat16):
        messages = messages.float()
    if csr.counts is not None:
        messages = messages * backend.to_tensor(csr.counts)[:, None].to(messages.dtype)
    targets = backend.to_tensor(backend.expand_ptr(csr))
    sums = messages.new_zeros(len(csr.ptr) - 1, messages.shape[1])
    return sums.scatter_add_(0, targets[:, None].expand_as(messages), messages).to(dtype)
