"""The values and row counts of one call."""

from torch import Tensor

from gmv_graphdb.compiler.ir import Node


class Bindings:
    """What differs between the calls of one program.

    Attributes:
        values: The values of the inputs and of the nodes materialised so far. They must not be written.
        row_counts: This call's row count for each traced one. A count that is absent is the traced count.
    """

    __slots__ = ("row_counts", "values")

    def __init__(self, values: dict[Node, Tensor], row_counts: dict[int, int]) -> None:
        self.values = values
        self.row_counts = row_counts

    def get_value(self, node: Node) -> Tensor | None:
        return self.values.get(node, node.value)

    def is_materialized(self, node: Node) -> bool:
        return node.value is not None or node in self.values

    def get_row_count(self, node: Node) -> int:
        return 1 if node.axis is None else self.row_counts.get(node.row_count, node.row_count)
