"""Every calling convention gives the eager model's result, without other side effects."""

import copy
import pickle
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch_geometric
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.utils import segment, to_torch_coo_tensor, to_torch_csc_tensor, to_torch_csr_tensor

import gmv_graphdb as gmv
from scripts.layers.checks import assert_close
from scripts.layers.graphs import METADATA, WIDTH, create_batch, create_graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
Pair = namedtuple("Pair", "states pooled")


class Net(nn.Module):
    """Two layers. `between` sees the first one's states, and `finish` the second's."""

    def __init__(self, between=torch.relu, finish=lambda h: h, layer=gnn.SAGEConv, **options):
        super().__init__()
        torch.manual_seed(0)
        self.between, self.finish = between, finish
        self.first, self.second = layer(WIDTH, WIDTH, **options), layer(WIDTH, WIDTH, **options)
        self.double().eval()

    def forward(self, x, edge_index, *edge_data):
        return self.finish(self.second(self.embed(x, edge_index, *edge_data), edge_index, *edge_data))

    def embed(self, x, edge_index, *edge_data):
        return self.between(self.first(x, edge_index, *edge_data))


@pytest.fixture(autouse=True, params=["no_grad", "grad"])
def grad_mode(request):
    with torch.set_grad_enabled(request.param == "grad"):
        yield


@pytest.fixture
def data():
    return create_batch()


@pytest.fixture
def args(data):
    return data.x, data.edge_index


def compare_with_eager(model, *args, **kwargs):
    """Compare two shared calls, the second with a warm memo, with the eager `model`. Return the report."""
    shared = gmv.share(model, 1 << 22, always=True)
    results = [shared(*copy.deepcopy(args), **kwargs) for _ in range(2)]
    assert_close(results, [model(*copy.deepcopy(args), **kwargs)] * 2)
    return shared.report()


def assert_shared(model, *args, **kwargs):
    report = compare_with_eager(model, *args, **kwargs)
    assert (report.shared_calls, report.stops, report.plain_reason) == (2, (), "")
    assert report.saved > 0.5


def test_tensors_may_be_positional_or_keyword_arguments(data):
    assert_shared(Net(), data.x, data.edge_index)
    assert_shared(Net(), edge_index=data.edge_index, x=data.x)


def test_a_bound_method_is_shared(args):
    assert_shared(Net().embed, *args)


@pytest.mark.parametrize("graph", [lambda: create_graphs(0)[0], create_batch], ids=["Data", "Batch"])
def test_a_graph_is_an_argument_and_may_be_changed_and_returned(graph):
    net, graph_input = Net(), graph().clone()

    def model(data):
        data.x = net(data.x, data.edge_index)
        return data

    shared, expected = gmv.share(model, always=True), net(graph_input.x, graph_input.edge_index)
    assert shared(graph_input) is graph_input
    assert_close(graph_input.x, expected)
    assert shared.report().saved > 0.3


def test_heterogeneous_graphs_are_passed_as_objects_or_dictionaries():
    data, model = (
        create_batch(hetero=True),
        gnn.to_hetero(gnn.GraphSAGE(WIDTH, WIDTH, 2), METADATA).double().eval(),
    )
    assert_shared(model, data.x_dict, data.edge_index_dict)
    assert_shared(model, OrderedDict(data.x_dict), data.edge_index_dict)
    assert_shared(lambda graph: model(graph.x_dict, graph.edge_index_dict), data)


def test_an_absent_edge_type_differs_from_an_empty_one():
    data, last = create_batch(hetero=True), METADATA[1][2]
    model = gnn.HeteroConv({store: gnn.SAGEConv(WIDTH, WIDTH) for store in METADATA[1]}).double().eval()
    absent = {store: edges for store, edges in data.edge_index_dict.items() if store != last}
    shared = gmv.share(model, always=True)
    for edges in (absent, {**absent, last: torch.empty(2, 0, dtype=torch.long)}, data.edge_index_dict):
        with torch.no_grad():
            assert_close(shared(data.x_dict, edges), model(data.x_dict, edges))
    assert shared.report().shared_calls == 3


def test_edge_types_and_weights_are_shared(data, args):
    assert_shared(Net(layer=gnn.RGCNConv, num_relations=3), *args, data.edge_type)
    assert_shared(Net(layer=gnn.GCNConv), *args, data.edge_weight)


def test_the_last_of_two_weighted_self_loops_wins_as_in_the_eager_model():
    edge_index = torch.tensor([[0, 0, 1, 1, 0, 1], [0, 0, 1, 1, 2, 3]])
    weights = torch.tensor([1.0, 5, 5, 1, 1, 1]).double()
    assert (
        compare_with_eager(
            Net(layer=gnn.GCNConv), torch.ones(4, WIDTH).double(), edge_index, weights
        ).shared_calls
        == 2
    )


def test_a_bipartite_pair_of_features_is_shared(data):
    edge_index = data.edge_index[:, data.edge_index[1] < 40]
    assert_shared(Net().first, (data.x, data.x[:40]), edge_index)


@pytest.mark.parametrize("layer", [gnn.SAGEConv, gnn.GCNConv, gnn.GraphConv, gnn.GATConv])
@pytest.mark.parametrize("sparse", [to_torch_csr_tensor, to_torch_coo_tensor])
def test_a_sparse_adjacency_is_shared(data, layer, sparse):
    matrix = sparse(data.edge_index.flip(0), data.edge_weight, size=data.num_nodes)
    model = Net(layer=layer)
    shared = gmv.share(model, always=True)
    with torch.no_grad():
        assert_close(shared(data.x, matrix), model(data.x, matrix))
    assert (shared.report().shared_calls, shared.report().stops) == (1, ())
    assert shared.report().saved > 0.3


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_sparse_layouts_and_reductions_give_the_eager_result(data, aggr):
    sparse = to_torch_csc_tensor if aggr == "sum" else to_torch_csr_tensor
    matrix, model = sparse(data.edge_index, data.edge_weight, size=data.num_nodes), Net(aggr=aggr)
    with torch.no_grad():
        assert_close(gmv.share(model, always=True)(data.x, matrix), model(data.x, matrix))


@pytest.mark.parametrize("layer", [gnn.SAGEConv, gnn.GCNConv, gnn.GATConv])
@pytest.mark.parametrize("order", [None, "col"])
def test_an_edge_index_object_is_shared(data, layer, order):
    edge_index = EdgeIndex(data.edge_index, sparse_size=(data.num_nodes,) * 2, sort_order=order)
    model = Net(layer=layer)
    shared = gmv.share(model, always=True)
    with torch.no_grad():
        assert_close(shared(data.x, edge_index), model(data.x, edge_index))
    assert (shared.report().shared_calls, shared.report().stops) == (1, ())
    assert shared.report().saved > 0.3


@pytest.mark.parametrize(
    "finish",
    [
        lambda h: (h, h.sum(1), None, 3),
        lambda h: {"states": h, "more": [h.argmax(1), {"deep": h > 0}]},
        lambda h: Pair(h, h.t()),
        lambda h: OrderedDict(states=h),
    ],
)
def test_results_keep_their_structure(args, finish):
    assert_shared(Net(finish=finish), *args)


def test_a_result_inside_any_other_object_is_not_a_proxy(args):
    @dataclass
    class Result:
        states: torch.Tensor

    model = Net(finish=Result)
    assert_close(gmv.share(model, always=True)(*args).states, model(*args).states.detach())


def test_attention_weights_come_with_their_edges(args):
    assert_shared(Net(layer=gnn.GATConv).first, *args, return_attention_weights=True)


def test_the_caller_owns_the_result(args):
    model = Net(finish=lambda h: (h, h + 0, h.clone()))
    shared = gmv.share(model, always=True)
    first = shared(*args)
    assert all(result.requires_grad == torch.is_grad_enabled() for result in first)
    assert not any(result.is_inference() for result in first)
    expected = first[0].clone()
    first[0].zero_()
    first[1].detach().numpy()[:] = 7
    assert_close(pickle.loads(pickle.dumps(first[2].detach())), expected)
    assert_close(shared(*args), (expected,) * 3)


def test_the_model_its_inputs_and_global_state_are_unchanged(data, args):
    def capture_state():
        modules = [
            dict(vars(module), _forward_hooks=len(module._forward_hooks)) for module in model.modules()
        ]
        flags = torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack(), torch.get_num_threads()
        return modules, flags, torch_geometric.backend.use_segment_matmul, torch.get_rng_state().tolist()

    model = Net(layer=gnn.GCNConv)
    before, tensors = capture_state(), copy.deepcopy((model.state_dict(), args))
    assert_shared(model, x=data.x, edge_index=data.edge_index)
    assert capture_state() == before
    assert_close((model.state_dict(), args), tensors)


def test_several_threads_share_one_model():
    model, inputs = Net(layer=gnn.GATConv), [create_batch(seed % 2) for seed in range(12)]
    shared = gmv.share(model, always=True)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: shared(data.x, data.edge_index), inputs))
    assert_close(results, [model(data.x, data.edge_index).detach() for data in inputs])
    assert shared.report().shared_calls == 12


def test_a_write_from_another_thread_falls_back_to_the_eager_model(args):
    with ThreadPoolExecutor(1) as pool:
        report = compare_with_eager(Net(between=lambda h: pool.submit(torch.relu_, h).result() + h), *args)
    # The tracer does not see the other thread's write, so the call must run eagerly.
    assert report.shared_calls == 0
    assert ("in-place operation" if torch.is_grad_enabled() else "memory directly") in report.plain_reason


def test_hooks_can_change_states_and_keep_them(args):
    model, captured = Net(), []
    model.first.register_forward_hook(lambda module, inputs, output: output * 2)
    model.first.register_message_forward_hook(lambda module, inputs, output: output + 1)
    assert_shared(model, *args)
    model.second.register_forward_pre_hook(lambda module, inputs: captured.append(inputs[0][:, :3].detach()))
    assert compare_with_eager(model, *args).shared_calls == 2
    assert_close(captured[:2], [captured[2]] * 2)


def test_a_cached_layer_keeps_what_it_would_keep_in_the_eager_model():
    first, second = create_batch(0), create_batch(1)
    model, eager = (Net(layer=gnn.GCNConv, cached=True) for _ in range(2))
    shared = gmv.share(model, always=True)
    for data in (first, second):
        assert_close(shared(data.x, data.edge_index), eager(data.x, data.edge_index).detach())
    assert_close(model.first._cached_edge_index, eager.first._cached_edge_index)
    assert shared.report().shared_calls == 2


def test_lazy_weights_are_initialised_by_the_first_call(args):
    model = gnn.GraphSAGE(-1, WIDTH, 2).eval()
    shared, args = gmv.share(model, always=True), (args[0].float(), args[1])
    assert_close([shared(*args), shared(*args)], [model(*args).detach()] * 2)
    assert shared.report().shared_calls == 1


def test_inference_mode_is_shared_and_leaves_a_usable_memo(args):
    model = Net(between=torch.relu_)
    shared, other = gmv.share(model, always=True), create_batch(1)
    with torch.inference_mode():
        assert_close(shared(args[0].clone(), args[1]), model(*args))
    assert_close(shared(other.x, other.edge_index), model(other.x, other.edge_index).detach())
    assert (shared.report().shared_calls, shared.report().stops) == (2, ())


def test_a_model_may_enter_inference_mode_itself(args):
    assert_shared(torch.inference_mode()(Net(between=torch.relu_).forward), *args)


def test_gradients_computed_inside_the_model_equal_the_eager_ones(args):
    net = Net(between=torch.tanh)

    @torch.enable_grad()
    def compute_forces(x, edge_index):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(net(x, edge_index).square().sum(), x)[0]

    assert compare_with_eager(compute_forces, *args).shared_calls == 0


def test_an_input_that_requires_a_gradient_gets_the_eager_model(args):
    shared = gmv.share(Net(), always=True)
    with torch.enable_grad():
        assert shared(args[0].clone().requires_grad_(), args[1]).grad_fn is not None
    assert shared.report().plain_reason == "an input requires a gradient"


def assign_data(h):
    h.data = h.data * 2
    return h


def edit_with_numpy(h):
    h.detach().numpy()[:, 0] = 1
    return h


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (assign_data, "assigned to .data"),
        (edit_with_numpy, "memory directly"),
        (lambda h: copy.deepcopy(h.detach()), "memory directly"),
        (lambda h: pickle.loads(pickle.dumps(h.detach())), "memory directly"),
        (lambda h: torch.tensor(h.tolist(), dtype=h.dtype), "reads hidden states"),
        (lambda h: h * len(f"{h} {h.sum():.2f}"), "reads hidden states"),
        (lambda h: h.detach().clone().resize_(len(h), WIDTH), "can't reshape a proxy"),
    ],
)
def test_direct_access_to_hidden_states_falls_back_with_its_reason(args, between, reason):
    report = compare_with_eager(Net(between=between), *args)
    assert report.shared_calls == 0
    assert reason in report.plain_reason


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h * h.mean().item(),
        lambda h: torch.stack([row * 2 for row in h]),
        lambda h: h.bfloat16().double(),
        torch.vmap(torch.sin),
        lambda h: h * torch.equal(h, h.abs()) + h,
    ],
)
def test_scalar_reads_iteration_casts_and_vmap_are_shared(args, between):
    report = compare_with_eager(Net(between=between), *args)
    assert (report.shared_calls, report.plain_reason) == (2, "")
    assert report.saved > 0.5


@pytest.mark.parametrize(
    "between", [lambda h: h.to_sparse().to_dense(), lambda h: torch.fft.irfft(torch.fft.rfft(h).conj())]
)
def test_sparse_and_conjugate_states_are_shared_only_without_gradients(args, between):
    assert compare_with_eager(Net(between=between), *args).shared_calls == (
        0 if torch.is_grad_enabled() else 2
    )


def test_a_write_into_an_input_happens_once_even_if_the_model_is_rerun(args):
    def model(x, edge_index):
        other = x * 3
        x.add_(1)
        assign_data(other)  # unsupported on a proxy tensor
        return net(x, edge_index)

    net, x, expected = Net(), args[0].clone(), args[0] + 1
    shared = gmv.share(model, always=True)
    assert_close((shared(x, args[1]), x), (net(expected, args[1]).detach(), expected))
    assert shared.report().shared_calls == 0


def test_two_arguments_may_share_their_memory(args):
    net, x = Net(), args[0].clone()
    shared = gmv.share(lambda a, b: net(a.mul_(2) + b, args[1]), always=True)
    assert_close(shared(x, x[:]), net(4 * args[0], args[1]).detach())


@pytest.mark.parametrize(
    "between",
    [
        lambda h: nn.functional.dropout(h, 0.5, inplace=True),
        lambda h: nn.functional.rrelu(h, training=True),
        lambda h: nn.functional.gumbel_softmax(h),
        lambda h: h + torch.rand_like(h),
    ],
)
def test_random_numbers_equal_those_of_the_eager_model(args, between):
    model = Net(between=between)
    shared, results = gmv.share(model, always=True), []
    for function in (shared, model):
        torch.manual_seed(1)
        results.append([function(*args).detach() for _ in range(2)])
    assert_close(*results)
    assert "random" in shared.report().stops[0].reason


def test_the_models_own_error_is_raised(args):
    with pytest.raises(IndexError):
        gmv.share(Net(), always=True)(args[0], args[1] + 1000)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_pooling_by_pointers_is_shared(data, args, reduce):
    ptr = torch.cat([data.ptr[:3], data.ptr[2:]])  # with an empty graph
    assert_shared(Net(finish=lambda h: segment(h, ptr, reduce)), *args)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", "mul", "softmax"])
def test_infinite_and_missing_values_propagate_as_in_the_eager_model(data, aggr):
    data.x[3, 0], data.x[20, 1], data.x[40, 2] = torch.nan, torch.inf, -torch.inf
    assert compare_with_eager(gnn.SimpleConv(aggr).eval(), data.x, data.edge_index).shared_calls == 2


def test_empty_graphs_keep_their_rows(data, args):
    assert_shared(Net(finish=lambda h: gnn.global_max_pool(h, data.batch, data.num_graphs + 2)), *args)
    for nodes in (0, 1, 5):
        assert (
            compare_with_eager(Net(layer=gnn.GCNConv), data.x[:nodes], data.edge_index[:, :0]).shared_calls
            == 2
        )


def step_optimiser(model):
    model.first.lin_l.weight.grad = torch.ones(WIDTH, WIDTH).double()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.first.lin_l.weight.data.mul_(2),
        lambda model: model.first.lin_l.weight.data[3, 3].add_(1e-4),
        lambda model: model.first.lin_l.weight.detach().numpy().fill(0.5),
        lambda model: setattr(model.first.lin_l.weight, "data", torch.eye(WIDTH).double()),
        lambda model: setattr(model.first.lin_l, "bias", nn.Parameter(torch.ones(WIDTH).double())),
        lambda model: setattr(model.first.lin_l, "bias", None),
        lambda model: model.load_state_dict({key: value * 2 for key, value in model.state_dict().items()}),
        lambda model: model.between[0].running_mean.data.add_(1),
        lambda model: setattr(model.between[0], "eps", 0.5),
        lambda model: setattr(model.between[1], "negative_slope", 0.5),
        lambda model: setattr(model.first, "aggr_module", gnn.MaxAggregation()),
        lambda model: setattr(model.first, "flow", "target_to_source"),
        lambda model: model.between.append(nn.Tanh()),
        lambda model: model.between[0].train(),
        step_optimiser,
    ],
)
def test_any_edit_between_two_calls_gives_the_new_outputs(args, edit):
    model = Net(between=nn.Sequential(nn.BatchNorm1d(WIDTH), nn.LeakyReLU()))
    shared = gmv.share(model, always=True)
    before = [shared(*args) for _ in range(3)][-1]
    assert shared.report().replayed_calls == 1
    edit(model)
    after = shared(*args)
    assert not torch.equal(before, after)
    assert_close(after, model(*args).detach())
    assert shared.report().shared_calls >= 3 + (not model.between[0].training)


@pytest.mark.parametrize(
    "edit", [lambda weight: weight.data.mul_(2), lambda weight: setattr(weight, "data", weight.data * 2)]
)
def test_a_weight_edited_during_a_call_keeps_its_earlier_uses(args, edit):
    def run_twice(wrap):
        model = Net(between=lambda h: (edit(model.first.lin_l.weight), h)[1])
        return [wrap(model)(*args).detach() for _ in range(2)]

    assert_close(run_twice(lambda model: gmv.share(model, always=True)), run_twice(lambda model: model))


def test_an_input_edited_between_two_calls_gives_the_new_outputs(data, args):
    model = Net()
    shared = gmv.share(model, always=True)
    shared(*args)
    data.x.numpy()[3] += 1
    data.edge_index.numpy()[0, 0] = 9
    assert_close(shared(*args), model(*args).detach())


def test_side_effects_before_a_ranking_happen_once(args):
    model, outputs = Net(finish=lambda h: h[h[:, 0].argsort(stable=True)]), []
    model.first.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    assert torch.equal(gmv.share(model, always=True)(*args), model(*args))
    assert len(outputs) == 2


def test_a_modules_list_is_restored_before_the_model_runs_again(args):
    def append_and_assign(h):
        model.states.append(h)
        return assign_data(h + 1)

    model = Net(between=append_and_assign)
    model.states = []
    gmv.share(model, always=True)(*args)
    assert len(model.states) == 1


@pytest.mark.parametrize("make_scale", [lambda: torch.ones(WIDTH), lambda: torch.from_numpy(np.ones(WIDTH))])
def test_a_tensor_that_numpy_changes_has_its_new_values_at_its_next_use(args, make_scale):
    def scale_twice(h):
        scale = make_scale()
        h = h * scale
        scale.numpy()[:] = 3
        return h * scale.double()

    compare_with_eager(Net(between=scale_twice), *args)


def test_tensors_in_a_dataclass_are_inputs_and_assignments_to_it_are_kept(args):
    @dataclass(slots=True)
    class Inputs:
        x: torch.Tensor
        edge_index: torch.Tensor
        states: torch.Tensor | None = None

    def model(inputs, log):
        inputs.states = net(inputs.x, inputs.edge_index)
        log.append(inputs.states.sum(1))

    net, inputs, log = Net(), Inputs(*args), []
    shared = gmv.share(model, always=True)
    shared(inputs, log)
    assert_close([inputs.states, log], [net(*args), [net(*args).sum(1)]])
    assert inputs.x is args[0]
    assert shared.report().saved > 0.5


def test_autocast_gives_the_eager_dtype_and_values(data):
    model, args = Net().float(), (data.x.float(), data.edge_index)
    shared = gmv.share(model, always=True)
    for is_enabled in (True, True, True, False, True):
        with torch.autocast("cpu", torch.bfloat16, is_enabled):
            torch.testing.assert_close(
                shared(*args), model(*args), atol=0.03 if is_enabled else 1e-5, rtol=0.02
            )
    assert shared.report().shared_calls == 5
