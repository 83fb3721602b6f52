"""The layer matrix and the random programs on the torch backend, and on CUDA where there is a device."""

import pytest
import torch
from torch_geometric import nn as gnn

import gmv_graphdb as gmv
from scripts.layers.catalogue import CASES
from scripts.layers.checks import assert_close
from scripts.layers.graphs import WIDTH, create_batch
from scripts.layers.matrix import CaseModel
from tests.sharing.test_gradients import Net, compare_steps
from tests.sharing.test_random_programs import check_sharing

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
pytestmark = pytest.mark.usefixtures("no_grad")


def make_sage(hidden=32):
    torch.manual_seed(0)
    return gnn.GraphSAGE(WIDTH, hidden, 3).cuda().eval()


def make_arguments(seed):
    data = create_batch(seed, torch.float32).cuda()
    return data.x, data.edge_index


def check_layer(case, device):
    model = CaseModel(case).to(device)
    shared = gmv.share(model, 1 << 24, always=True)
    for seed in (0, 1, 0):
        data = create_batch(seed, hetero=case.hetero).to(device)
        assert_close(shared(data), model(data))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_layer_on_the_torch_backend(case, float64_default, monkeypatch):
    monkeypatch.setenv("GMV_BACKEND", "torch")
    check_layer(case, "cpu")


def test_random_programs_on_the_torch_backend(monkeypatch):
    monkeypatch.setenv("GMV_BACKEND", "torch")
    for seed in range(150):
        check_sharing(seed)


@needs_cuda
def test_every_layer_on_cuda(float64_default, subtests):
    for case in CASES:
        with subtests.test(case.name):
            try:
                CaseModel(case).cuda()(create_batch(hetero=case.hetero).cuda())
            except RuntimeError:
                pytest.skip("the eager model makes tensors on the CPU")
            check_layer(case, "cuda")


@needs_cuda
@pytest.mark.parametrize("is_training", [False, True])
def test_gradients_on_cuda(is_training):
    with torch.enable_grad():
        assert compare_steps(Net().cuda().train(is_training), device="cuda").shared_calls == 2


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_on_cuda(dtype):
    model = make_sage()
    shared = gmv.share(model, always=True)
    for seed, is_enabled in enumerate((True, True, True, False, True)):
        with torch.autocast("cuda", dtype, is_enabled):
            arguments, tolerance = make_arguments(seed % 2), 0.03 if is_enabled else 1e-5
            torch.testing.assert_close(shared(*arguments), model(*arguments), atol=tolerance, rtol=tolerance)
    assert shared.report().shared_calls == 5


@needs_cuda
def test_rows_computed_with_tf32_are_not_served_without_it_on_cuda():
    model, arguments = make_sage(512), make_arguments(0)
    shared = gmv.share(model, always=True)
    torch.set_float32_matmul_precision("high")
    try:
        rounded = shared(*arguments)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not torch.allclose(rounded, model(*arguments), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(shared(*arguments), model(*arguments), atol=1e-6, rtol=1e-5)


@needs_cuda
def test_calls_on_alternating_cuda_streams():
    model, calls = make_sage(), [make_arguments(seed % 2) for seed in range(8)]
    shared, streams, results = gmv.share(model, always=True), [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for index, arguments in enumerate(calls):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(10_000_000)
            results.append(shared(*arguments))
    torch.cuda.synchronize()
    assert_close(results, [model(*arguments) for arguments in calls])


@needs_cuda
def test_a_changed_weight_is_noticed_on_cuda():
    model, arguments = make_sage(), make_arguments(0)
    shared = gmv.share(model, always=True)
    for _ in range(4):
        shared(*arguments)
    model.convs[1].lin_l.weight.data[3, 3] += 1
    torch.testing.assert_close(shared(*arguments), model(*arguments))
    assert shared.report().replayed_calls == 2


@needs_cuda
def test_a_full_cuda_device_shrinks_the_memo():
    model, edge_index = make_sage(256), torch.randint(20_000, (2, 20_000), device="cuda")
    shared = gmv.share(model, 1 << 40, always=True)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (600 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(30):
            x = torch.randn(20_000, WIDTH, device="cuda")
            result = shared(x, edge_index).cpu()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(result, model(x, edge_index).cpu())
    assert shared.report().shared_calls >= 25


@needs_cuda
def test_inputs_that_the_model_moves_to_cuda():
    model, data = make_sage(), create_batch(0, torch.float32)

    def move_and_run(data):
        return model(data.x.cuda(), data.edge_index.cuda()).cpu()

    shared = gmv.share(move_and_run, modules=[model], always=True)
    assert_close(shared(data), move_and_run(data))
    assert shared.report().saved > 0.3
