"""Computes the keys that key expressions describe, for one call."""

from collections.abc import Callable

from torch import Tensor

from gmv_graphdb.compiler.bindings import Bindings
from gmv_graphdb.compiler.ir import Node
from gmv_graphdb.compiler.passes.key_analysis import (
    ConcatKey,
    GatherKey,
    IndexMap,
    KeyExpr,
    KeyExprs,
    MultisetKey,
    ValueKey,
)
from gmv_graphdb.compiler.tracing.proxy_tensor import UnsupportedOperation
from gmv_graphdb.ops.backend import Array, Backend, Csr, MessageKeys, RowClasses


class KeyEvaluator:
    """Each result is computed on first use.

    Args:
        evaluate: Returns the whole value of a node.
        is_differentiable: Whether gradients will flow through the rows that the keys identify.
    """

    def __init__(
        self,
        backend: Backend,
        bindings: Bindings,
        evaluate: Callable[[Node], Tensor],
        is_differentiable: bool,
    ) -> None:
        self.hashed_row_count = 0
        self._backend = backend
        self._bindings = bindings
        self._evaluate = evaluate
        self._is_differentiable = is_differentiable
        self._indices: dict[IndexMap, Array] = {}
        self._csrs: dict[IndexMap, Csr] = {}
        self._keys: dict[KeyExprs, Array] = {}
        self._classes: dict[KeyExprs, RowClasses] = {}

    def get_indices(self, index_map: IndexMap) -> Array:
        """Returns the indices of `index_map`, checked against its domain and not negative."""
        if index_map not in self._indices:
            indices, minimum, maximum = self._backend.convert_indices(self._evaluate(index_map.index))
            size = self._bindings.get_row_count(index_map.domain)
            lowest = -size if index_map.allows_negative else 0
            if minimum < lowest or maximum >= size:
                raise UnsupportedOperation(
                    f"an index ranges from {minimum} to {maximum}, outside {lowest} to {size - 1}"
                )
            self._indices[index_map] = indices % size if minimum < 0 else indices
        return self._indices[index_map]

    def get_csr(self, index_map: IndexMap) -> Csr:
        if index_map not in self._csrs:
            size = self._bindings.get_row_count(index_map.domain)
            self._csrs[index_map] = self._backend.build_csr(self.get_indices(index_map), size)
        return self._csrs[index_map]

    def get_keys(self, exprs: KeyExprs) -> Array:
        """Returns the combined key of `exprs` for each row."""
        known_count = len(exprs)
        while known_count and exprs[:known_count] not in self._keys:
            known_count -= 1
        keys = self._keys.get(exprs[:known_count])
        for count in range(known_count + 1, len(exprs) + 1):
            keys = self._keys[exprs[:count]] = self._extend_keys(keys, exprs[count - 1])
            self.hashed_row_count += len(keys)
        return keys

    def get_classes(self, exprs: KeyExprs) -> RowClasses:
        if exprs not in self._classes:
            self._classes[exprs] = self._backend.deduplicate_keys(self.get_keys(exprs))
        return self._classes[exprs]

    def count_classes(self, exprs: KeyExprs) -> int:
        return len(self.get_classes(exprs).first_indices)

    def get_message_keys(self, multiset: MultisetKey) -> MessageKeys:
        edge_keys = self.get_keys(multiset.edge_keys) if multiset.edge_keys else None
        if multiset.sender is not None:
            senders = self.get_indices(multiset.sender.index_map)
            return MessageKeys(self.get_keys(multiset.sender.source), senders, edge_keys)
        if edge_keys is not None:
            return MessageKeys(edge_keys, None, None)
        edge_count = len(self.get_indices(multiset.index_map))
        return MessageKeys(self._backend.concatenate_keys([1]), self._backend.create_zeros(edge_count), None)

    def _extend_keys(self, prefix: Array | None, expr: KeyExpr) -> Array:
        backend = self._backend
        if isinstance(expr, MultisetKey):
            return backend.hash_multiset(self.get_csr(expr.index_map), self.get_message_keys(expr), prefix)
        if prefix is not None:
            return backend.combine_keys(prefix, self.get_keys((expr,)))
        if isinstance(expr, GatherKey):
            keys, indices = self.get_keys(expr.source), self.get_indices(expr.index_map)
            selects_all = expr.index_map.index.op == "mask" and len(indices) == len(keys)
            return keys if selects_all else backend.take_keys(keys, indices)
        if isinstance(expr, ConcatKey):
            count_rows = self._bindings.get_row_count
            parts = [self.get_keys(exprs) if exprs else count_rows(node) for exprs, node in expr.parts]
            return backend.concatenate_keys(parts)
        assert isinstance(expr, ValueKey)
        rows = self._evaluate(expr.node)
        rows = rows.movedim(expr.node.axis, 0) if expr.node.axis else rows
        if self._is_differentiable and rows.requires_grad:
            # Equal values need not have equal derivatives.
            rows = backend.to_tensor(backend.create_range(0, len(rows)))
        return backend.hash_rows(rows)
