"""Moment-GNN: cycle counting by message passing on random features."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from gmv_graphdb.errors import InvalidInput

# Random columns pass through the graph this many at a time, so that memory does not grow with the dimension.
_BLOCK_WIDTH = 256


class MomentGNN(MessagePassing):
    """Estimate each node's number of closed walks of 1, 2, ... `length` edges.

    Each node samples `dimension` random signs, which are summed over neighbours `length` times. The moment
    layer averages the product of a node's own signs and the aggregated values. Signs of different nodes are
    independent, so only closed walks remain in expectation, and the error is proportional to ``dimension **
    -0.5``.

    Every call samples again, in eval mode too, so an index never stores its outputs. `ClosedWalks` gives the
    exact counts.
    """

    def __init__(self, length: int, dimension: int = 1024) -> None:
        super().__init__(aggr="sum")
        for name, value in (("length", length), ("dimension", dimension)):
            if not isinstance(value, int) or value < 1:
                raise InvalidInput(f"MomentGNN's {name} must be a positive integer, not {value!r}.")
        self.length, self.dimension = length, dimension

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Return `x` with `length` columns of estimates for the graph `edge_index` appended."""
        x = x.unsqueeze(1) if x.dim() == 1 else x
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        moments = x.new_zeros(len(x), self.length)
        for start in range(0, self.dimension, _BLOCK_WIDTH):
            width = min(_BLOCK_WIDTH, self.dimension - start)
            signs = hidden = torch.randint(2, (len(x), width), dtype=x.dtype, device=x.device) * 2 - 1
            products = []
            for _ in range(self.length):
                hidden = self.propagate(edge_index, x=hidden)
                products.append((signs * hidden).sum(dim=1))
            moments = moments + torch.stack(products, dim=1)
        return torch.cat([x, moments / self.dimension], dim=1)

    def __repr__(self) -> str:
        return f"MomentGNN({self.length}, dimension={self.dimension})"
