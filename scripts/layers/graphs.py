"""Small graphs with nodes whose colours match up to each depth, and differ in each way that a colour can."""

from functools import cache

import numpy as np
import torch
from torch_geometric.data import Batch, Data, HeteroData

WIDTH, EDGE_WIDTH = 8, 4
METADATA = (["a", "b"], [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a")])

_TABLE = torch.randn(3, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def create_graph(node_types, edges, dtype=torch.float64):
    """Returns a graph whose features follow from `node_types` and from `edges`, as (source, target, type)."""
    z, edges = torch.as_tensor(node_types), torch.as_tensor(np.array(edges, np.int64)).view(-1, 3)
    edges = edges[edges[:, 1].argsort(stable=True)]  # some aggregations require this order
    table, edge_type = _TABLE.to(dtype), edges[:, 2].contiguous()
    return Data(
        x=table[z, :WIDTH],
        pos=table[z, 8:11],
        z=z,
        edge_index=edges[:, :2].t().contiguous(),
        edge_attr=table[edge_type, 12:16],
        edge_weight=table[edge_type, 16].abs() + 0.5,
        edge_type=edge_type,
    )


def _create_paths(*lengths, is_undirected=False):
    ends = set(np.cumsum(lengths))
    edges = [(node - 1, node, 0) for node in range(1, sum(lengths)) if node not in ends]
    return [0] * sum(lengths), edges + [(b, a, 0) for a, b, _ in edges if is_undirected]


def _generate_topologies(seed):
    generator = np.random.default_rng(seed)
    # Paths differ only far from their ends, and each pair has the same colours for some rounds.
    yield from (
        _create_paths(7, 9),
        _create_paths(8, 8),
        _create_paths(1, 3),
        _create_paths(2, 2),
        _create_paths(4, 9, is_undirected=True),
    )
    yield _create_paths(5, 8, is_undirected=True)
    # Self-loops against edges to a node of equal colour, and parallel edges against single ones.
    yield [0, 0, 1], [(0, 0, 1), (1, 1, 1), (1, 2, 0)]
    yield [0, 0, 1], [(0, 1, 1), (1, 0, 1), (1, 2, 0)]
    yield [0, 0, 1], [(0, 1, 1), (1, 0, 1), (1, 2, 0), (1, 2, 0)]
    for size in (9, 14):
        node_types = generator.choice(3, size + 1, p=[0.6, 0.2, 0.2])  # the last node stays isolated
        edges = np.c_[generator.integers(size, size=(2 * size, 2)), generator.integers(3, size=2 * size)]
        edges = np.r_[edges[edges[:, 0] != edges[:, 1]], [(2, 2, 1), (0, 1, 2), (0, 1, 2)]]
        order = generator.permutation(size + 1)
        yield node_types, edges[1:]
        yield node_types[order.argsort()], generator.permutation(np.c_[order[edges[:, :2]], edges[:, 2]])
        yield node_types, edges


@cache
def create_graphs(seed, dtype=torch.float64):
    """Directed graphs with self-loops, parallel edges, isolated nodes, and shuffled copies."""
    return tuple(create_graph(node_types, edges, dtype) for node_types, edges in _generate_topologies(seed))


def create_hetero_graph(data):
    """The graph as `HeteroData`, with two copies of its nodes."""
    result = HeteroData()
    result["a"].x, result["b"].x = data.x, torch.cat([data.x, data.x[:1]]).flip(1)
    for skipped, store in enumerate(METADATA[1], 1):
        result[store].edge_index = data.edge_index[:, data.edge_type != skipped]
    return result


class BondData(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.num_edges if key == "rev_edge_index" else super().__inc__(key, value, *args, **kwargs)


def create_bond_graph(data):
    """Returns `data` with the reverse of each edge, and with chemprop's `rev_edge_index`."""
    edges = torch.cat([data.edge_index.t(), data.edge_type[:, None]], 1).tolist()
    edges = sorted({(min(a, b), max(a, b), kind) for a, b, kind in edges})
    edges = [(*ends, kind) for a, b, kind in edges for ends in dict.fromkeys([(a, b), (b, a)])]
    graph = create_graph(data.z, edges, data.x.dtype)
    rows = list(zip(*graph.edge_index.tolist(), graph.edge_type.tolist(), strict=True))
    reverse = [rows.index((target, source, kind)) for source, target, kind in rows]
    return BondData(**graph.to_dict(), rev_edge_index=torch.tensor(reverse, dtype=torch.int64))


def create_sparse_graph(data, layout=torch.sparse_csr):
    """Returns `data` with `adj_t` in place of its edges."""
    shape = data.num_nodes, data.num_nodes
    matrix = torch.sparse_coo_tensor(data.edge_index.flip(0), data.edge_weight, shape, check_invariants=True)
    return Data(x=data.x, adj_t=matrix.coalesce().to_sparse(layout=layout))


@cache
def _create_cached_batch(seed, dtype, hetero, transform):
    if transform:
        return Batch.from_data_list(list(map(transform, create_graphs(seed, dtype))))
    return Batch.from_data_list(
        [create_hetero_graph(data) if hetero else data for data in create_graphs(seed, dtype)]
    )


def create_batch(seed=0, dtype=torch.float64, hetero=False, transform=None):
    return _create_cached_batch(seed, dtype, hetero, transform).clone()
