"""Moves a model's linear head in front of its pooling.

A linear head commutes with a sum or a mean, and merges with the linear layers and batch norms just before it.
The last layer then computes and caches a few elements for each node, and not its whole hidden state.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from gmv_graphdb.compiler.calls import Call
from gmv_graphdb.compiler.ir import Node, OpKind, evaluate_eagerly, sort_topologically
from gmv_graphdb.compiler.lowering.builder import Builder
from gmv_graphdb.compiler.operators import aten
from gmv_graphdb.compiler.passes.linear_fusion import compute_batch_norm_terms, is_rowwise_with_constants

_WIDTH_RATIO_THRESHOLD = 4


def hoist_linear_heads(outputs: Sequence[Node], is_fixed: Callable[[Node], bool]) -> tuple[list[Node], int]:
    """Returns new `outputs` and the work that was removed. Nodes for which `is_fixed` holds are kept."""

    def get_operands(node: Node) -> tuple[Node, ...]:
        return () if is_fixed(node) else node.operands

    order = sort_topologically(outputs, get_operands)
    reader_counts = Counter([*outputs, *(operand for node in order for operand in get_operands(node))])

    def is_exclusive(node: Node) -> bool:
        return reader_counts[node] <= 1 and bool(get_operands(node))

    replacements: dict[Node, Node] = {}
    removed_work = 0
    for node in filter(get_operands, order):
        new_node = node
        if replacements and not replacements.keys().isdisjoint(node.operands):
            new_node = node.with_operands(tuple(replacements.get(o, o) for o in node.operands))
        elif _is_linear(node) and _WIDTH_RATIO_THRESHOLD * node.width <= node.operands[0].width:
            new_node, work = _hoist_head(node, is_exclusive)
            removed_work += work
        if new_node is not node:
            replacements[node] = new_node
    return [replacements.get(node, node) for node in outputs], removed_work


def _hoist_head(head: Node, is_exclusive: Callable[[Node], bool]) -> tuple[Node, int]:
    pooled, divisor = head.operands[0], None
    is_division = pooled.op == "div" and pooled.rowwise_flags == (True, True) and not pooled.arguments.kwargs
    if is_division and is_exclusive(pooled):
        pooled, divisor = pooled.operands
        divisor = divisor.operands[0] if divisor.op == "expand" else divisor
        if divisor.shape != (head.row_count, 1) or (divisor.axis, divisor.dtype) != (0, head.dtype):
            return head, 0
    if (
        pooled.kind is not OpKind.SCATTER
        or pooled.shape != head.operands[0].shape
        or not is_exclusive(pooled)
    ):
        return head, 0
    base, index, states = pooled.operands
    is_sum = pooled.arguments[0] == "sum" and base.op == "full" and base.arguments == 0
    if not is_sum or pooled.dtype != head.dtype or not is_exclusive(states) or not _follows_scatter(states):
        return head, 0

    weight = evaluate_eagerly(head.operands[1]).clone()
    bias = weight.new_zeros(head.width)
    removed_work = head.work + pooled.work
    while is_exclusive(states) and (merged := _merge_affine(states, weight)) is not None:
        weight, bias = merged[0], bias + merged[1]
        removed_work += states.work
        states = states.operands[0]

    builder = Builder(evaluate_eagerly)
    added: list[Node] = []

    def add_map(func: OpOverload, operands: list[Node], *constants: Tensor, depth: int = 0) -> Node:
        call = Call.create(
            func, *operands, *(builder.create_leaf(OpKind.CONSTANT, tensor) for tensor in constants)
        )
        node = builder.map_call(call, [0] * len(operands) + [None] * len(constants), depth)
        assert isinstance(node, Node)
        added.append(node)
        return node

    scores = add_map(aten.linear.default, [states], weight, bias, depth=states.width)
    scores.module = head.module
    zeros = builder.create_full(head.shape, 0, head.dtype, head.device)
    result = builder.create_scatter(zeros, 0, index, scores, "sum", True)
    assert result is not None
    result.module = pooled.module
    added.append(result)
    if divisor is not None:
        result = add_map(aten.div.Tensor, [result, divisor])
    if len(head.operands) > 2:
        result = add_map(aten.add.Tensor, [result], evaluate_eagerly(head.operands[2]).clone())
    return result, removed_work - sum(node.work for node in added)


def _is_linear(node: Node) -> bool:
    if node.op != "linear" or len(node.shape) != 2 or node.dtype not in (torch.float32, torch.float64):
        return False
    weight, *bias = node.operands[1:]
    has_vector_bias = all(part.shape == node.row_shape for part in bias)
    return is_rowwise_with_constants(node) and len(weight.shape) == 2 and has_vector_bias


def _follows_scatter(states: Node) -> bool:
    """Whether `states` has a row for each node, and not for each edge, of which there are more."""
    sources = sort_topologically([states], lambda node: node.row_operands if node.kind is OpKind.MAP else ())
    return any(source.kind is OpKind.SCATTER for source in sources)


def _merge_affine(node: Node, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """If `node` is affine, returns the weight and bias that give ``node @ weight.T`` from its input."""
    if _is_linear(node):
        inner_weight, *bias = map(evaluate_eagerly, node.operands[1:])
        return weight @ inner_weight, weight @ bias[0] if bias else weight.new_zeros(len(weight))
    if is_rowwise_with_constants(node) and (terms := compute_batch_norm_terms(node, evaluate_eagerly)):
        scale, shift = terms
        return weight * scale, weight @ shift
    return None
