"""Finds the last operations of a message that the summing kernel can do itself."""

from collections.abc import Callable
from typing import NamedTuple

from gmv_graphdb.compiler.ir import Node, OpKind
from gmv_graphdb.ops.backend import MessageForm


class FusedMessage(NamedTuple):
    form: MessageForm
    left: Node
    right: Node


def fuse_message(message: Node, is_boundary: Callable[[Node], bool]) -> FusedMessage:
    """Returns `message` in one of the forms that kernels sum, without looking past a boundary node."""

    def is_fusible(node: Node) -> bool:
        return node.kind is OpKind.MAP and node.is_nonuniform and not is_boundary(node)

    has_relu = is_fusible(message) and message.op == "relu"
    binary = message.operands[0] if has_relu else message
    is_binary = is_fusible(binary) and binary.op in ("add", "mul") and binary.rowwise_flags == (True, True)
    if is_binary and not binary.arguments.kwargs:
        left, right = sorted(binary.operands, key=lambda operand: -operand.width)
        if left.row_shape == binary.row_shape and left.dtype == right.dtype == binary.dtype:
            if binary.op == "add" and right.row_shape == binary.row_shape:
                return FusedMessage(MessageForm.ADD_RELU if has_relu else MessageForm.ADD, left, right)
            if binary.op == "mul" and not has_relu and _scales_blocks(right, binary):
                return FusedMessage(MessageForm.SCALE, left, right)
    return FusedMessage(MessageForm.LEFT, message, message)


def _scales_blocks(scale: Node, product: Node) -> bool:
    """Whether `scale` is broadcast only along the last dimensions of `product`, as attention heads are."""
    rank = max((dim + 1 for dim, size in enumerate(scale.row_shape) if size != 1), default=0)
    return len(scale.shape) == len(product.shape) and scale.row_shape[:rank] == product.row_shape[:rank]
