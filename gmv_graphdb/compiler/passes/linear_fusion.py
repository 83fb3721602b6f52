"""Fuses a matrix product with the batch norm and `relu` that follow it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gmv_graphdb.compiler.ir import Node, OpKind


class FusedLinear(NamedTuple):
    """``source @ weight.T + bias``, followed by `relu` if `has_relu`."""

    source: Node
    weight: Tensor
    bias: Tensor | None = None
    has_relu: bool = False


def fuse_linears(
    nodes: Sequence[Node], get_constant: Callable[[Node], Tensor], folds_batch_norms: bool
) -> dict[Node, FusedLinear]:
    """Returns those of `nodes`, given operands first, that one matrix product with constants computes."""
    reader_counts = Counter(operand for node in nodes for operand in node.row_operands)
    fused: dict[Node, FusedLinear] = {}
    for node in filter(is_rowwise_with_constants, nodes):
        source, *constants = node.operands
        previous = fused.get(source) if reader_counts[source] == 1 else None
        if node.op == "linear" and [len(constant.shape) for constant in constants] in ([2], [2, 1]):
            weight, *bias = map(get_constant, constants)
            fused[node] = FusedLinear(source, weight, bias[0] if bias else None)
        elif node.op in ("matmul", "mm") and len(constants[0].shape) == 2:
            fused[node] = FusedLinear(source, get_constant(constants[0]).T)
        elif previous is None or previous.has_relu:
            continue
        elif node.op == "relu":
            fused[node] = previous._replace(has_relu=True)
        elif folds_batch_norms and (terms := compute_batch_norm_terms(node, get_constant)):
            scale, shift = terms
            new_bias = shift if previous.bias is None else previous.bias * scale + shift
            fused[node] = previous._replace(weight=previous.weight * scale[:, None], bias=new_bias)
    return fused


def is_rowwise_with_constants(node: Node) -> bool:
    """Whether `node` maps the rows of its first operand, and all others are constants of the same dtype."""
    if (
        node.kind is not OpKind.MAP
        or node.axis != 0
        or len(node.shape) < 2
        or node.rowwise_flags[:1] != (True,)
    ):
        return False
    source, *others = node.operands
    are_constants = all(operand.kind is OpKind.CONSTANT for operand in others)
    return (
        source.axis == 0 and are_constants and all(operand.dtype == node.dtype for operand in node.operands)
    )


def compute_batch_norm_terms(
    node: Node, get_constant: Callable[[Node], Tensor]
) -> tuple[Tensor, Tensor] | None:
    """If `node` is a batch norm of columns, returns a scale and a shift that equal it up to rounding."""
    if node.op != "batch_norm" or len(node.shape) != 2 or node.dtype not in (torch.float32, torch.float64):
        return None
    operands = map(node.arguments.get_argument, ("running_mean", "running_var", "weight", "bias"))
    mean, variance, weight, bias = (operand and get_constant(operand) for operand in operands)
    scale = (variance + node.arguments.get_argument("eps")).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return (scale, shift) if shift.isfinite().all() else None
