"""A set of rows that is computed together."""

from functools import cached_property
from typing import Self

from gmv_graphdb.compiler.ir import Node
from gmv_graphdb.compiler.passes.key_analysis import IndexMap, MultisetKey
from gmv_graphdb.ops.backend import Array, Backend, Csr, IndexedRows


class Chunk:
    """The `indices` of the rows being computed, and the nodes that have been computed at them."""

    def __init__(self, backend: Backend, indices: Array) -> None:
        self.backend = backend
        self.indices = indices
        self.computed: dict[Node, IndexedRows] = {}
        self.edge_chunks: dict[tuple[IndexMap, MultisetKey | None], EdgeChunk] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        # A chunk and its edge chunks refer to each other, and their rows should not wait for the collector.
        for edges in self.edge_chunks.values():
            edges.__exit__()
        self.edge_chunks.clear()

    @cached_property
    def zeros(self) -> Array:
        return self.backend.create_zeros(len(self.indices))


class EdgeChunk(Chunk):
    """The edges in `csr`, which `index_map` sends to the rows of the chunk `targets`."""

    def __init__(self, targets: Chunk, index_map: IndexMap, csr: Csr) -> None:
        super().__init__(targets.backend, csr.edges)
        self.targets = targets
        self.index_map = index_map
        self.csr = csr

    @cached_property
    def target_offsets(self) -> Array:
        """The offset in `targets` of each edge's target."""
        return self.backend.expand_ptr(self.csr)
