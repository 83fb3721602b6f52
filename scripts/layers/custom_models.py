"""Models with custom layers, custom scatters and the idioms of older PyG code."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, scatter, softmax
from torch_geometric.utils.num_nodes import maybe_num_nodes

from scripts.layers.graphs import EDGE_WIDTH, WIDTH


def create_mlp(inputs=WIDTH, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs))


class OgbGin(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.mlp, self.bonds, self.eps = create_mlp(), nn.Embedding(3, WIDTH), nn.Parameter(torch.ones(1))

    def forward(self, x, data):
        bonds = self.bonds(data.edge_type)
        return self.mlp((1 + self.eps) * x + self.propagate(data.edge_index, x=x, bonds=bonds))

    def message(self, x_j, bonds):
        return F.relu(x_j + bonds)


class OgbGcn(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.linear, self.root = nn.Linear(WIDTH, WIDTH), nn.Embedding(1, WIDTH)
        self.bonds = nn.Embedding(3, WIDTH)

    def forward(self, x, data):
        x, (row, col) = self.linear(x), data.edge_index
        degrees = degree(row, x.size(0), dtype=x.dtype) + 1
        scale = degrees.pow(-0.5)
        scale[scale == float("inf")] = 0
        bonds, norm = self.bonds(data.edge_type), scale[row] * scale[col]
        received = self.propagate(data.edge_index, x=x, bonds=bonds, norm=norm)
        return received + F.relu(x + self.root.weight) * 1.0 / degrees.view(-1, 1)

    def message(self, x_j, bonds, norm):
        return norm.view(-1, 1) * F.relu(x_j + bonds)


class JoinedLoops(gnn.MessagePassing):
    """Self-loops get a bond type of their own, joined on by `cat`."""

    def __init__(self):
        super().__init__(aggr="add")
        self.mlp, self.kinds, self.directions = create_mlp(), nn.Embedding(5, WIDTH), nn.Embedding(3, WIDTH)

    def forward(self, x, data):
        edge_index, _ = add_self_loops(data.edge_index, num_nodes=x.size(0))
        bonds = torch.stack([data.edge_type, data.edge_type % 2], dim=1)
        loops = torch.zeros(x.size(0), 2)
        loops[:, 0] = 4
        bonds = torch.cat((bonds, loops.to(bonds.device).to(bonds.dtype)), dim=0)
        return self.propagate(edge_index, x=x, bonds=self.kinds(bonds[:, 0]) + self.directions(bonds[:, 1]))

    def message(self, x_j, bonds):
        return x_j + bonds

    def update(self, received):
        return self.mlp(received)


class OldAttention(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="add", node_dim=0)
        self.weight, self.attention = (
            nn.Parameter(torch.randn(WIDTH, 12)),
            nn.Parameter(torch.randn(1, 2, 12)),
        )

    def forward(self, x, data):
        edge_index, _ = add_self_loops(remove_self_loops(data.edge_index)[0], num_nodes=x.size(0))
        return self.propagate(edge_index, x=torch.mm(x, self.weight).view(-1, 2, 6)).mean(dim=1)

    def message(self, edge_index_i, x_i, x_j):
        score = F.leaky_relu((torch.cat([x_i, x_j], dim=-1) * self.attention).sum(dim=-1), 0.2)
        return x_j * softmax(score, edge_index_i).view(-1, 2, 1)


class Equivariant(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr="mean")
        self.edge, self.node = create_mlp(2 * WIDTH + 1 + EDGE_WIDTH), create_mlp(2 * WIDTH)

    def forward(self, x, data):
        received = self.propagate(data.edge_index, x=x, pos=data.pos, edge_attr=data.edge_attr)
        return self.node(torch.cat([x, received[:, 3:]], 1)), data.pos + received[:, :3]

    def message(self, x_i, x_j, pos_i, pos_j, edge_attr):
        offset = pos_i - pos_j
        message = self.edge(torch.cat([x_i, x_j, offset.norm(dim=-1, keepdim=True), edge_attr], -1))
        return torch.cat([offset * message[:, :1], message], -1)


class VirtualNode(nn.Module):
    """`start` makes the virtual nodes' first states from an embedding and the number of graphs."""

    def __init__(self, start):
        super().__init__()
        self.start, self.embedding, self.update = start, nn.Embedding(1, WIDTH), create_mlp()
        self.layers = nn.ModuleList([OgbGin(), OgbGin()])

    def forward(self, x, data):
        virtual, states = self.start(self.embedding, data.batch[-1].item() + 1), [x]
        for layer in self.layers:
            states[-1] = states[-1] + virtual[data.batch]
            states.append(F.dropout(layer(states[-1], data).relu(), 0.5, self.training) + states[-1])
            virtual = virtual + self.update(gnn.global_add_pool(states[-2], data.batch) + virtual)
        return gnn.global_mean_pool(sum(states), data.batch)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(gnn.SAGEConv(WIDTH, WIDTH) for _ in range(2))
        self.after = nn.Sequential(nn.LayerNorm(WIDTH), nn.ReLU(inplace=True), nn.Dropout(inplace=True))

    def forward(self, x, data):
        for layer in self.layers:
            h = self.after(layer(x, data.edge_index))
            h += x
            x = h
        return x


class AttentionOverHops(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.attention = gnn.SimpleConv(), nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)

    def forward(self, x, data):
        hops = self.encoder(torch.stack([x, self.layer(x, data.edge_index)], 1))
        return self.attention(hops, hops, hops)[0].mean(1)


class DirectedBonds(nn.Module):
    """A D-MPNN: each edge has a state, and receives the states into its source except its own reverse."""

    def __init__(self, is_undirected=False, depth=3):
        super().__init__()
        self.is_undirected, self.depth = is_undirected, depth
        self.input, self.update = nn.Linear(WIDTH + EDGE_WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def sum_incoming(self, states, x, data):
        index = data.edge_index[1].unsqueeze(1).repeat(1, states.shape[1])
        totals = torch.zeros(len(x), states.shape[1], dtype=states.dtype)
        return totals.scatter_reduce_(0, index, states, reduce="sum", include_self=False)

    def forward(self, x, data):
        initial = self.input(torch.cat([x[data.edge_index[0]], data.edge_attr], dim=1))
        states = initial.tanh()
        for _ in range(1, self.depth):
            if self.is_undirected:
                states = (states + states[data.rev_edge_index]) / 2
            messages = self.sum_incoming(states, x, data)[data.edge_index[0]] - states[data.rev_edge_index]
            states = (initial + self.update(messages)).tanh()
        return self.sum_incoming(states, x, data)


def infer_node_count(linear, x, data):
    edge_index, _ = add_self_loops(data.edge_index, num_nodes=x.size(0))
    row, col = edge_index
    degrees = degree(col, maybe_num_nodes(edge_index), dtype=x.dtype)
    return scatter(linear(x)[row] / degrees[row, None], col, dim_size=x.size(0))


def check_input(linear, x, data):
    if (data.z > 118).any():
        raise ValueError(f"z must be at most 118, but holds {data.z.max()}")
    return scatter(linear(x)[data.edge_index[0]], data.edge_index[1], dim_size=x.size(0))


def average_by_index_add(linear, x, data):
    row, col = data.edge_index
    total = torch.zeros_like(x).index_add_(0, col, linear(x)[row])
    return total / torch.bincount(col, minlength=len(x)).clamp(min=1).unsqueeze(1)


def sum_by_scatter_add(linear, x, data):
    row, col = data.edge_index
    messages = linear(x.gather(0, row.unsqueeze(-1).expand(-1, x.size(1))))
    size = list(messages.size())
    size[0] = x.size(0)
    return torch.zeros(size, dtype=x.dtype).scatter_add_(0, col.view(-1, 1).repeat(1, size[1]), messages)


def sum_by_index_put(linear, x, data):
    total = x.new_zeros(x.shape)
    total.index_put_((data.edge_index[1],), linear(x)[data.edge_index[0]], accumulate=True)
    return total


def normalize_by_degree(linear, x, data):
    edge_index, _ = add_self_loops(remove_self_loops(data.edge_index)[0], num_nodes=x.size(0))
    (row, col), weight = edge_index, torch.ones((edge_index.size(1),), dtype=x.dtype)
    scale = scatter(weight, row, dim_size=x.size(0)).pow(-0.5)
    scale[torch.isinf(scale)] = 0
    return scatter((scale[row] * weight * scale[col]).unsqueeze_(1) * linear(x)[row], col, dim_size=len(x))


def multiply_sparse_matrix(linear, x, data):
    matrix = torch.sparse_coo_tensor(
        data.edge_index.flip(0), data.edge_weight, (len(x), len(x)), check_invariants=False
    )
    return torch.sparse.mm(matrix, linear(x))


def multiply_dense_matrix(linear, x, data):
    matrix = x.new_zeros(len(x), len(x))
    matrix[data.edge_index[1], data.edge_index[0]] = 1
    return matrix @ linear(x)


def gather_both_endpoints(linear, x, data):
    ends = x[data.edge_index]
    return scatter(linear(ends[0] - ends[1]), data.edge_index[1], dim_size=len(x), reduce="max")


def loop_over_relations(linear, x, data):
    result = torch.zeros_like(x)
    for relation in range(3):
        row, col = data.edge_index[:, data.edge_type == relation]
        result.index_add_(0, col, linear(x)[row], alpha=relation + 1)
    return result


def write_hops(linear, x, data):
    hops = x.new_empty(3, *x.shape)
    for hop in range(3):
        hops[hop] = x
        x = linear(scatter(x[data.edge_index[0]], data.edge_index[1], dim_size=len(x)))
    return hops.permute(1, 0, 2).reshape(len(x), -1)


def flatten_heads(linear, x, data):
    heads = torch.stack([x, scatter(x[data.edge_index[0]], data.edge_index[1], dim_size=len(x))], 1)
    return linear(heads.view(-1, WIDTH)).relu().view(len(x), -1)


def select_by_edge_type(linear, x, data):
    row, col = data.edge_index
    choices = torch.stack([x, linear(x), -x], 1)[row]
    return scatter(choices[torch.arange(len(row)), data.edge_type], col, dim_size=len(x))


def pool_edges(linear, x, data):
    row, col = data.edge_index
    return scatter(linear(x[row] * x[col]), data.batch[row], dim_size=data.num_graphs)


def pool_by_bincount(linear, x, data):
    return gnn.global_add_pool(linear(x), data.batch) / torch.bincount(data.batch).unsqueeze(1)


def reverse_edges(linear, x, data):
    row, col = data.edge_index[[1, 0]]
    return scatter(linear(x)[row], col, dim_size=x.size(0))
