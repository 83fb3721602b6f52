"""Describes what each node's rows are a function of, without computing them.

A node's rows are a function of a few key expressions: input rows, rows gathered through an index, and
multisets of those. Key expressions depend on the graph and not on the arithmetic, so a layer's operations
share one set of them. The function itself is identified by the node's signature. Equal signatures and equal
keys imply equal rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gmv_graphdb.compiler.digests import digest_bytes
from gmv_graphdb.compiler.ir import Node, OpKind, sort_topologically


@dataclass(eq=False)
class IndexMap:
    """The index operand of gathers and scatters, as an index into the rows of `domain`."""

    name: bytes
    index: Node
    domain: Node
    allows_negative: bool


@dataclass(eq=False)
class KeyExpr:
    name: bytes
    depth: int


# The key of a row combines these, in order. Earlier layers come first, so a layer extends the one before.
type KeyExprs = tuple[KeyExpr, ...]


@dataclass(eq=False)
class ValueKey(KeyExpr):
    """The hash of each row of `node`."""

    node: Node


@dataclass(eq=False)
class GatherKey(KeyExpr):
    index_map: IndexMap
    source: KeyExprs


@dataclass(eq=False)
class ConcatKey(KeyExpr):
    parts: tuple[tuple[KeyExprs, Node], ...]


@dataclass(eq=False)
class MultisetKey(KeyExpr):
    """The multiset of the edges into each target. An edge has its sender's key and its own `edge_keys`."""

    index_map: IndexMap
    sender: GatherKey | None
    edge_keys: KeyExprs


class Signature(NamedTuple):
    """A digest of a function, and the operands whose values are also part of it but differ between calls."""

    static_digest: bytes
    dynamic_operands: tuple[Node, ...]


class KeyAnalysis:
    """The key expressions and signatures of a program's nodes. It grows as `analyze` is called.

    Args:
        digest_constant: Returns a digest of the value of a constant node.
    """

    def __init__(self, digest_constant: Callable[[Node], bytes]) -> None:
        self.key_exprs: dict[Node, KeyExprs] = {}
        self.index_maps: dict[Node, IndexMap] = {}  # of each gather and scatter
        self.multisets: dict[Node, MultisetKey] = {}  # of each scatter
        self._digest_constant = digest_constant
        self._signatures: dict[Node, Signature] = {}
        self._dynamic_names: dict[Node, bytes] = {}
        self._distinct_index_maps: dict[tuple[Node, int], IndexMap] = {}
        self._distinct_exprs: dict[tuple[object, ...], KeyExpr] = {}

    def analyze(self, target: Node) -> list[Node]:
        """Analyses `target` and all that it reads by rows. Returns the nodes that are new."""
        order = sort_topologically([target], lambda node: () if node in self.key_exprs else node.row_operands)
        new_nodes = [node for node in order if node not in self.key_exprs]
        for node in new_nodes:
            self.key_exprs[node], parts = self._describe_node(node)
            dynamic_operands: dict[Node, None] = {}
            for operand in node.row_operands:
                parts.append(self._signatures[operand].static_digest)
                dynamic_operands |= dict.fromkeys(self._signatures[operand].dynamic_operands)
            for operand, is_by_rows in zip(node.operands, node.rowwise_flags, strict=False):
                if is_by_rows:
                    continue
                if operand.kind is OpKind.CONSTANT:
                    parts.append(self._digest_constant(operand))
                else:
                    parts.append(self._dynamic_names.setdefault(operand, b"%16d" % len(self._dynamic_names)))
                    dynamic_operands[operand] = None
            self._signatures[node] = Signature(
                digest_bytes(node.label.encode(), *parts), tuple(dynamic_operands)
            )
        return new_nodes

    def get_signature(self, node: Node) -> Signature:
        """Returns the signature of the function from a row's key to its value in `node`."""
        static_digest, dynamic_operands = self._signatures[node]
        return Signature(digest_bytes(static_digest, _digest_names(self.key_exprs[node])), dynamic_operands)

    def _describe_node(self, node: Node) -> tuple[KeyExprs, list[bytes]]:
        """Returns the key expressions of `node`, and the names that relate its rows to them."""
        key_exprs = self.key_exprs
        if node.kind is OpKind.MAP:
            return _unite(*[key_exprs[operand] for operand in node.row_operands]), []
        if node.kind is OpKind.GATHER:
            index_map = self._add_index_map(node, node.operands[0], allows_negative=node.arguments)
            source = key_exprs[node.operands[0]]
            return (self._create_gather_key(index_map, source),) if source else (), [index_map.name]
        if node.kind is OpKind.SCATTER:
            index_map = self._add_index_map(node, node, allows_negative=False)
            return _unite(key_exprs[node.operands[0]], self._describe_messages(node)), [index_map.name]
        if node.kind is OpKind.CONCAT:
            parts = tuple((key_exprs[part], part) for part in node.operands)
            identity = ("concat", *((exprs, part.row_count) for exprs, part in parts))
            inner = sum((exprs for exprs, _ in parts), ())
            concat = self._intern(ConcatKey(*self._name_expr(b"concat", inner), parts), identity)
            return (concat,), [concat.name]
        value = self._intern(ValueKey(*self._name_expr(b"value", ()), node), ("value", node))
        return (value,), [value.name, f"{node.dtype}{node.axis}{node.row_shape}".encode()]

    def _add_index_map(self, node: Node, domain: Node, allows_negative: bool) -> IndexMap:
        index = node.operands[1]
        name = digest_bytes(b"index %d" % len(self._distinct_index_maps))
        index_map = self._distinct_index_maps.setdefault(
            (index, domain.row_count), IndexMap(name, index, domain, True)
        )
        index_map.allows_negative &= allows_negative
        self.index_maps[node] = index_map
        return index_map

    def _name_expr(self, label: bytes, inner: KeyExprs) -> tuple[bytes, int]:
        # The count tells apart expressions that are built alike, such as two inputs.
        name = digest_bytes(b"%d" % len(self._distinct_exprs), label, _digest_names(inner))
        return name, 1 + max((expr.depth for expr in inner), default=0)

    def _intern[Expr: KeyExpr](self, expr: Expr, identity: tuple[object, ...]) -> Expr:
        return self._distinct_exprs.setdefault(identity, expr)  # type: ignore[return-value]

    def _create_gather_key(self, index_map: IndexMap, source: KeyExprs) -> GatherKey:
        expr = GatherKey(*self._name_expr(index_map.name, source), index_map, source)
        return self._intern(expr, ("gather", index_map, source))

    def _describe_messages(self, scatter: Node) -> KeyExprs:
        """Returns the key expressions of what each target of `scatter` receives."""
        index_map, messages = self.index_maps[scatter], self.key_exprs[scatter.operands[2]]
        gathered: dict[IndexMap, KeyExprs] = {}
        for expr in messages:
            if isinstance(expr, GatherKey):
                gathered[expr.index_map] = _unite(gathered.get(expr.index_map, ()), expr.source)
        # What the messages read of their own target is the same on all its edges, so it is hashed once.
        target_keys = gathered.pop(index_map, ())
        gather_keys = [self._create_gather_key(*item) for item in gathered.items()]
        sender = gather_keys[0] if gather_keys else None
        edge_keys = tuple(expr for expr in messages if not isinstance(expr, GatherKey))
        edge_keys = _unite(edge_keys, *((other,) for other in gather_keys[1:]))
        name, depth = self._name_expr(index_map.name, ((sender,) if sender else ()) + edge_keys)
        multiset = MultisetKey(name, depth, index_map, sender, edge_keys)
        self.multisets[scatter] = self._intern(multiset, ("multiset", index_map, sender, edge_keys))
        return _unite(target_keys, (self.multisets[scatter],))


def _unite(*groups: KeyExprs) -> KeyExprs:
    if len(groups) == 1 or (len(groups) == 2 and groups[0] == groups[1]):
        return groups[0]
    if len(groups) == 2 and not (groups[0] and groups[1]):
        return groups[0] or groups[1]
    exprs = {expr for group in groups for expr in group}
    return tuple(sorted(exprs, key=lambda expr: (expr.depth, expr.name)))


def _digest_names(exprs: KeyExprs) -> bytes:
    return digest_bytes(*(expr.name for expr in exprs))
