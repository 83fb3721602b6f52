"""Seeded programs that compose operations at random, at sizes that often coincide."""

import random
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.utils import add_self_loops, degree, remove_self_loops, scatter, softmax

import gmv_graphdb as gmv
from gmv_graphdb.data.conversion import to_graph_batch
from scripts.layers.checks import analyze_batch, assert_certificate_holds, assert_close, certify_model
from scripts.layers.graphs import WIDTH, create_batch, create_graph

W = torch.randn(WIDTH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) / 3


def assign_at(tensor, index, value):
    tensor[index] = value
    return tensor


def write_to_view(tensor, view):
    view.mul_(2).add_(1)
    return tensor


def aggregate_messages(messages, index, target, reduce="sum"):
    return scatter(messages, index, 0, target.size(0), reduce)


def aggregate_with_loops(a, b, d):
    row, col = add_self_loops(remove_self_loops(d.edge_index)[0], num_nodes=a.size(0))[0]
    messages = a[row]
    messages[row == col] += b
    return aggregate_messages(messages, col, a)


def read_view_after_write(a, b, d):
    view = a[:, 2:6]
    a.add_(b)
    return torch.cat([view, view], 1)


# Each step makes a [nodes, WIDTH] tensor from two earlier ones, which it may overwrite, and the graph.
LOCAL = [
    lambda a, b, d: (a @ W).tanh(),
    lambda a, b, d: a * b.sigmoid() + W[0],
    lambda a, b, d: a.add_(b),
    lambda a, b, d: a.relu_(),
    lambda a, b, d: a.detach(),
    lambda a, b, d: a.data.mul_(0.5),
    lambda a, b, d: a.clone().copy_(b),
    lambda a, b, d: a.contiguous().mul_(-1),
    lambda a, b, d: a.t().contiguous().t(),
    lambda a, b, d: (a.t() * 2).t(),
    lambda a, b, d: (W @ a.t()).t(),
    lambda a, b, d: a.reshape(-1, 2, 4).transpose(1, 2).reshape(-1, WIDTH),
    lambda a, b, d: a.reshape(-1, 4).softmax(1).view(-1, WIDTH),
    lambda a, b, d: (a.reshape(-1, 2) * b.reshape(-1, 2).flip(1)).reshape(-1, WIDTH),
    lambda a, b, d: a.reshape(-1, 2, 2).transpose(0, 2).sin().transpose(0, 2).reshape(-1, WIDTH),
    lambda a, b, d: write_to_view(a, a[:, 1::3]),
    lambda a, b, d: write_to_view(a, a.t()[2]),
    lambda a, b, d: write_to_view(a, a.unsqueeze(1).unflatten(2, (2, 4))[:, 0, 1]),
    lambda a, b, d: write_to_view(a, a.reshape(-1)),
    lambda a, b, d: write_to_view(a, a.chunk(2, 1)[1]),
    lambda a, b, d: write_to_view(a, a.unflatten(1, (2, 4)).diagonal(0, 1, 2)),
    lambda a, b, d: assign_at(a, (slice(None), 0), b[:, 3].clone()),
    lambda a, b, d: assign_at(a, (slice(None), [1, 5]), b[:, :2].clone()),
    lambda a, b, d: assign_at(torch.zeros_like(a), (slice(None), [6, 0]), b[:, :2]),
    lambda a, b, d: a.index_add(1, torch.tensor([3, 3, 0]), b[:, :3]),
    lambda a, b, d: assign_at(a, b > 0.3, 0.5),
    lambda a, b, d: assign_at(a, d.z == 1, W[:1]),
    lambda a, b, d: assign_at(a, d.z == 0, b[d.z == 0]),
    lambda a, b, d: assign_at(a, d.z != 2, b[d.z != 2].cos()),
    lambda a, b, d: a.index_fill(0, (d.z == 1).nonzero().view(-1), 2.0),
    lambda a, b, d: assign_at(a.new_zeros(2, a.size(0), WIDTH), 1, b).sum(0) + a,
    lambda a, b, d: torch.stack([a, b]).amax(0),
    lambda a, b, d: torch.cat([a, b], 1)[:, 3:11],
    lambda a, b, d: torch.add(a, b, out=torch.empty_like(a)),
    lambda a, b, d: a.sum(1).unsqueeze_(1) * b,
    lambda a, b, d: a[:, :1].expand(-1, WIDTH) + W[:1].expand(a.size(0), -1),
    lambda a, b, d: a.cumsum(1).roll(1, 1) - W[0].repeat(a.size(0), 1),
    lambda a, b, d: a.sort(1).values + b[torch.arange(a.size(0)), d.z].unsqueeze(1),
    lambda a, b, d: a.float().double().round(decimals=1) * 0 + b,
    lambda a, b, d: torch.einsum("ni,ij->nj", a, W),
    lambda a, b, d: torch.where(d.z.view(-1, 1) > 0, a, b),
    lambda a, b, d: aggregate_messages(a[d.edge_index[0]], d.edge_index[1], a),
    lambda a, b, d: aggregate_messages(
        a[d.edge_index[1]] * d.edge_weight[:, None], d.edge_index[0], a, "mean"
    ),
    lambda a, b, d: aggregate_messages(a[d.edge_index[0]] - b[d.edge_index[1]], d.edge_index[1], a, "max"),
    lambda a, b, d: aggregate_messages(a[d.edge_index].prod(0), d.edge_index[0], a, "min"),
    lambda a, b, d: aggregate_messages(a[d.edge_index.flip(0).reshape(-1)], d.edge_index.reshape(-1), a),
    lambda a, b, d: aggregate_messages(softmax(a[d.edge_index[0]], d.edge_index[1]), d.edge_index[0], a),
    lambda a, b, d: aggregate_messages(
        a[d.edge_index[0][d.edge_type > 0]], d.edge_index[1][d.edge_type > 0], a
    ),
    lambda a, b, d: a.index_add_(0, d.edge_index[1], b[d.edge_index[0]], alpha=0.5),
    lambda a, b, d: a.index_reduce(0, d.edge_index[1], b[d.edge_index[0]], "mean"),
    lambda a, b, d: a * degree(d.edge_index[0], a.size(0), a.dtype).add(1).rsqrt().view(-1, 1),
    aggregate_with_loops,
    read_view_after_write,
]
NON_LOCAL = [
    lambda a, b, d: a - b.mean(0),
    lambda a, b, d: a / (1 + b.abs().max()),
    lambda a, b, d: a.softmax(0),
    lambda a, b, d: a + scatter(b, d.batch, 0, reduce="mean")[d.batch],
    lambda a, b, d: a + scatter(b[d.edge_index[0]], d.batch[d.edge_index[1]], 0, d.num_graphs)[d.batch],
    lambda a, b, d: a + b[d.z == 0].sum(0),
    lambda a, b, d: a + b[d.edge_index[1]].sum(0, keepdim=True).expand_as(a),
    lambda a, b, d: a / a.size(0),
    lambda a, b, d: a / torch.ones_like(a).sum(0),
    lambda a, b, d: a + torch.ones_like(b[d.z == 2]).sum(),
    lambda a, b, d: a / degree(d.z.new_zeros(a.size(0)), 1, a.dtype),
    lambda a, b, d: a * (1 + b[d.z == 2].size(0)),
    lambda a, b, d: a * (1 + len(d.z.unique())),
    lambda a, b, d: a * (1 + torch.where(d.z == 2)[0].numel()),
    lambda a, b, d: a if a.size(0) > 12 else b + 1,
    lambda a, b, d: a if d.num_edges % 2 else b + 1,
    lambda a, b, d: a if (d.z == 2).any() else b + 1,
    lambda a, b, d: a + max(d.z.tolist()),
    lambda a, b, d: a + b[0],
    lambda a, b, d: a + b[-1:],
    lambda a, b, d: a.flip(0) + b.roll(1, 0),
    lambda a, b, d: a.cumsum(0),
    lambda a, b, d: a.reshape(WIDTH, -1).t(),
    lambda a, b, d: a.t().reshape(-1, WIDTH),
    lambda a, b, d: torch.cat([a[2:], b[:2]]),
    lambda a, b, d: torch.cat([a, b]).reshape(-1, 2, WIDTH).sum(1),
    lambda a, b, d: torch.cat([a, b]).reshape(2, -1, WIDTH).sum(0),
    lambda a, b, d: torch.cat([a, b])[a.size(0) :],
    lambda a, b, d: write_to_view(a, a[1:3]),
    lambda a, b, d: write_to_view(a, a[0]),
    lambda a, b, d: write_to_view(a, a[::2, 1]),
    lambda a, b, d: assign_at(a, d.edge_index[1], b[d.edge_index[0]]),
    lambda a, b, d: assign_at(a, [0, -1], 3.0),
    lambda a, b, d: a + torch.arange(a.size(0)).view(-1, 1),
    lambda a, b, d: a + b[d.z.clamp(max=0)],
    lambda a, b, d: aggregate_messages(a[d.edge_index[0]], d.edge_index[1].flip(0), a),
    lambda a, b, d: aggregate_messages(
        a[d.edge_index[0]] * (d.edge_index[0] < d.edge_index[1])[:, None], d.edge_index[1], a
    ),
    lambda a, b, d: (a @ b.t()).tanh() @ a,
    lambda a, b, d: torch.from_numpy(a.numpy()).add_(1),
    lambda a, b, d: a.as_strided(a.shape, a.stride()).mul_(2),
]


class Program:
    def __init__(self, seed):
        generator = random.Random(seed)
        self.pools = generator.random() < 0.2
        self.steps = [
            (
                generator.choice(NON_LOCAL if generator.random() < 0.15 else LOCAL),
                generator.randrange(1, 3),
                generator.randrange(9),
            )
            for _ in range(generator.randint(2, 7))
        ]

    def __repr__(self):
        return f"Program of the steps on lines {[step.__code__.co_firstlineno for step, *_ in self.steps]}"

    def __call__(self, data):
        states = [data.x.sin(), data.x @ W]
        for step, first, second in self.steps:
            states.append(step(states[-first], states[second % len(states)], data))
        result = sum(states)  # exposes a write that did not reach a view
        return scatter(result, data.batch, 0, data.num_graphs) if self.pools else result


def make_small_graph(seed):
    """Return a graph whose node and edge counts are often 0, 1, equal, or equal to a width."""
    generator = random.Random(seed)
    nodes = generator.choice([1, 2, 4, WIDTH])
    edges = [
        [generator.randrange(limit) for limit in (nodes, nodes, 3)]
        for _ in range(generator.choice([0, 1, 2, nodes, WIDTH]))
    ]
    return Batch.from_data_list([create_graph([generator.randrange(3) for _ in range(nodes)], edges)])


def check_sharing(seed):
    program = Program(seed)
    shared = gmv.share(program, 1 << 22, always=True)
    for data in (create_batch(0), make_small_graph(seed), create_batch(1), make_small_graph(-seed)):
        assert_close(shared(data), program(data))
    report = shared.report()
    is_deliberate = any(cause in report.plain_reason for cause in ("ranks rows", "memory directly"))
    assert report.shared_calls == report.calls or is_deliberate, (program, report)


def check_certificate(seed):
    """Check the certificate of the program of `seed`. Return whether it has one."""
    program, data = Program(seed), create_batch()
    analysis = certify_model(program, data)
    if analysis.scope is None:
        return False
    if analysis.reads_sizes:  # it then holds only at sizes that are traced, whatever the features
        zeroed_graphs = data.clone().apply(torch.zeros_like, "z", "edge_type").to_data_list()
        has_same_program = [
            analyze_batch(program, to_graph_batch(graph)).program == analysis.program
            for graph in zeroed_graphs
        ]
        data, analysis = data.index_select(torch.tensor(has_same_program)), replace(analysis, separable=False)
        if not data:
            return False
        data = Batch.from_data_list(data)
    assert_certificate_holds(analysis, program, data)
    return True


@pytest.mark.parametrize("start", range(0, 150, 50))
@pytest.mark.usefixtures("no_grad")
def test_shared_execution_equals_the_eager_program(start):
    for seed in range(start, start + 50):
        check_sharing(seed)


@pytest.mark.parametrize("start", range(0, 150, 50))
def test_a_certificate_is_never_too_shallow(start):
    assert sum(map(check_certificate, range(start, start + 50))) >= 20
