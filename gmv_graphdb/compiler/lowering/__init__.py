"""Lowering rules: how each ATen operation treats the rows of its operands.

A rule returns the nodes that represent a call, or None, in which case the operation runs on whole tensors.
Shared execution, certificates and error bounds all read these nodes.
"""

from gmv_graphdb.compiler.lowering import creation, indexing, products, rowwise
from gmv_graphdb.compiler.lowering.registry import find_rule, get_dimensions

__all__ = ["creation", "find_rule", "get_dimensions", "indexing", "products", "rowwise"]
