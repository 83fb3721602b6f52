"""Keys of a graph's exact input, under which the outputs of a model without a certificate are stored.

Unlike colours, they depend on the order of the nodes and edges, and on every attribute that the model gets.
The keys are stored, so what enters them must never change.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gmv_graphdb.compiler.digests import digest_array
from gmv_graphdb.data.batch import Attribute, GraphBatch, GraphSchema
from gmv_graphdb.data.signature import OutputGroup
from gmv_graphdb.ops.hashing import IndexArray, Keys, combine_keys, hash_multiset, hash_rows, hash_to_key

_MAX_DEPTH = 8  # of nested containers


def compute_input_keys(
    graphs: GraphBatch, schema: GraphSchema, get_metadata: Callable[[int], Mapping[Attribute, object]]
) -> tuple[Keys, NDArray[np.bool_]]:
    """Return a key for each of `graphs`, and whether it has one: not all Python objects can be hashed.

    Args:
        schema: The attributes that the model gets.
        get_metadata: Returns the attributes of one graph that are not features.
    """
    features, adjacency = list(map(tuple, schema.features)), tuple(schema.adjacency or ())
    description = schema.node_types, schema.edge_types, features, schema.others, adjacency
    keys = combine_keys(hash_to_key(repr(description)), hash_rows(graphs.sizes))
    node_offsets = np.arange(graphs.num_nodes) - graphs.node_ptr[graphs.node_type, graphs.batch]
    edge_graphs = graphs.batch[graphs.target]
    edge_offsets = np.arange(graphs.num_edges) - graphs.edge_ptr[graphs.edge_type, edge_graphs]

    def add_rows(graph_indices: IndexArray, offsets: IndexArray, rows: NDArray[np.generic]) -> Keys:
        row_keys = combine_keys(hash_rows(offsets), hash_rows(rows))
        sums = hash_multiset(graph_indices, graphs.graph_count, row_keys, np.arange(len(offsets)))
        return combine_keys(keys, sums)

    edges = np.stack([graphs.edge_type, node_offsets[graphs.source], node_offsets[graphs.target]], axis=1)
    keys = add_rows(edge_graphs, edge_offsets, edges)
    for feature in schema.features:
        values = graphs.values[feature.attribute]
        if feature.level == "graph":
            keys = combine_keys(keys, hash_rows(values))
        elif feature.level == "node":
            span = graphs.get_node_range(feature.store)
            keys = add_rows(graphs.batch[span], node_offsets[span], values)
        else:
            span = graphs.get_edge_range(feature.store)
            keys = add_rows(edge_graphs[span], edge_offsets[span], values)
    has_key = np.ones(graphs.graph_count, np.bool_)
    if schema.others:
        metadata_keys = np.zeros_like(keys)
        for index in range(graphs.graph_count):
            metadata = get_metadata(index)
            try:
                metadata_keys[index] = hash_to_key(_describe_value([metadata.get(a) for a in schema.others]))
            except TypeError:
                has_key[index] = False
        keys = combine_keys(keys, metadata_keys)
    return keys, has_key


def compute_row_keys(graphs: GraphBatch, graph_keys: Keys, group: OutputGroup, indices: IndexArray) -> Keys:
    """Return the keys of the graphs or nodes `indices` in the output `group`."""
    if group[0] == "graph":
        return graph_keys[indices]
    graph_indices, type_index = graphs.batch[indices], graphs.schema.node_types.index(group[1])
    offsets = indices - graphs.node_ptr[type_index, graph_indices]
    return combine_keys(graph_keys[graph_indices], combine_keys(hash_to_key(repr(group)), hash_rows(offsets)))


def _describe_value(value: object, depth: int = 0) -> str:
    """Return a text that identifies `value`. Raises TypeError if its type is not supported."""
    if value is None or type(value) in (str, bytes, bool, int, float) or isinstance(value, np.number):
        return f"{type(value).__name__} {value!r}"
    if type(value) is Tensor and value.layout == torch.strided:
        return f"Tensor {digest_array(value)}"
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return f"ndarray {digest_array(value)}"
    if depth < _MAX_DEPTH:
        if type(value) is Tensor:
            entries = value.to_sparse_coo()
            parts = [str(value.layout), list(value.shape), entries._indices(), entries._values()]
            return f"sparse {_describe_value(parts, depth + 1)}"
        if isinstance(value, list | tuple) and type(value) in (list, tuple):
            items = ", ".join(_describe_value(item, depth + 1) for item in value)
            return f"{type(value).__name__}[{items}]"
        if type(value) is dict:
            return f"dict {_describe_value(list(value.items()), depth + 1)}"
    raise TypeError(type(value).__name__)
