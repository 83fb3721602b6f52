"""Every backend gives the eager model's results. Without a GPU, Triton's kernels run in its interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import nn as gnn

import gmv_graphdb as gmv
from gmv_graphdb.ops.backend import IndexedRows, MessageForm, MessageKeys
from gmv_graphdb.ops.backends import get_backend
from scripts.layers.checks import assert_close
from scripts.layers.graphs import WIDTH, create_batch

IS_INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
TARGETS = [("triton", "cpu")] if IS_INTERPRETED else [("numba", "cpu"), ("torch", "cpu")]
TARGETS += [("torch", "cuda"), ("triton", "cuda")] * torch.cuda.is_available()

edge_lists = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 1)), min_size=1, max_size=300
)


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def device(request):
    name, device_type = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GMV_BACKEND", name)
        yield torch.empty(0, device=device_type).device


def convert_indices(backend, values, device):
    return backend.convert_indices(torch.tensor(values, device=device))[0]


def assert_partition(classes, values):
    inverse, first_indices = classes.inverse.tolist(), classes.first_indices.tolist()
    assert [values[first_indices[index]] for index in inverse] == values
    assert len(first_indices) == len(set(values))


@settings(max_examples=10)
@given(edge_lists)
def test_keys_are_equal_exactly_for_equal_multisets(device, edges):
    backend = get_backend(device)
    senders, targets, labels = (
        convert_indices(backend, column, device) for column in zip(*edges, strict=True)
    )
    node_keys = backend.hash_rows(torch.arange(10, device=device) % 2)
    messages = MessageKeys(node_keys, senders, backend.hash_rows(backend.to_tensor(labels)))
    keys = backend.hash_multiset(backend.build_csr(targets, 10), messages, node_keys)
    expected = [(n % 2, *sorted((s % 2, label) for s, t, label in edges if t == n)) for n in range(10)]
    assert_partition(backend.deduplicate_keys(keys), expected)
    assert_partition(backend.deduplicate_pairs(senders, targets), [edge[:2] for edge in edges])


@settings(max_examples=10)
@given(edge_lists, st.sampled_from(MessageForm), st.booleans())
def test_sums_of_selected_and_merged_edges_equal_torchs(device, edges, form, merges):
    backend = get_backend(device)
    senders, targets, labels = (
        convert_indices(backend, column, device) for column in zip(*edges, strict=True)
    )
    torch.manual_seed(0)
    left = torch.randn(10, 6, dtype=torch.float64).to(device)
    right = torch.randn(2, 2 if form is MessageForm.SCALE else 6, dtype=torch.float64).to(device)
    csr = backend.select_edges(backend.build_csr(targets, 10), convert_indices(backend, [7, 0, 3], device))
    if not len(csr.edges):
        return
    if merges:
        label_keys = backend.hash_rows(backend.to_tensor(labels))
        csr = backend.merge_edges(csr, MessageKeys(backend.hash_rows(left), senders, label_keys))
    operands = IndexedRows(left, senders[csr.edges]), IndexedRows(right, labels[csr.edges])
    a, b = left[senders], right[labels].repeat_interleave(6 // right.shape[1], dim=1)
    messages = [a, a + b, (a + b).relu(), a * b][form]
    expected = torch.zeros_like(left).index_add(0, backend.to_tensor(targets), messages)[[7, 0, 3]]
    torch.testing.assert_close(backend.reduce_messages("sum", csr, form, *operands), expected)


def test_multisets_of_rows_that_exchange_columns_have_different_keys(device):
    backend = get_backend(device)
    rows = torch.tensor([[1, 1, 3, 3], [2, 2, 4, 4], [1, 1, 4, 4], [2, 2, 3, 3]], device=device)
    csr = backend.build_csr(convert_indices(backend, [0, 0, 1, 1], device), 2)
    keys = backend.hash_multiset(csr, MessageKeys(backend.hash_rows(rows), None, None), None)
    assert_partition(backend.deduplicate_keys(keys), [0, 1])


def test_a_checksum_changes_with_any_element_and_with_a_swap(device):
    tensors = [torch.arange(40_000.0, device=device), torch.ones(3, dtype=torch.bool, device=device)]
    compute_checksum = get_backend(device).create_checksum(tensors)
    initial = compute_checksum()
    for tensor, indices in (tensors[0], [39_999, 0]), (tensors[0], [5, 7]), (tensors[1], [2, 2]):
        original = tensor.clone()
        tensor[indices] = original[indices[::-1]] if tensor.is_floating_point() else False
        assert compute_checksum() != initial
        tensor.copy_(original)
        assert compute_checksum() == initial


@pytest.mark.parametrize("kind", [gnn.GCN, gnn.GAT, gnn.GraphSAGE])
@pytest.mark.parametrize("memory", [30_000, 1 << 22])
def test_a_model_equals_the_eager_one_with_a_cold_a_warm_and_a_full_cache(device, kind, memory):
    torch.manual_seed(0)
    model = kind(WIDTH, 16, 2).double().eval().to(device)
    shared = gmv.share(model, memory, always=True)
    with torch.no_grad():
        for seed in (0, 1, 0):
            data = create_batch(seed).to(device)
            assert_close(shared(data.x, data.edge_index), model(data.x, data.edge_index))
    assert shared.report().shared_calls == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_shared_to_the_end(device, dtype):
    torch.manual_seed(0)
    model, data = gnn.GraphSAGE(WIDTH, 16, 2).to(device, dtype).eval(), create_batch().to(device)
    shared, arguments = gmv.share(model, always=True), (data.x.to(dtype), data.edge_index)
    with torch.no_grad():
        torch.testing.assert_close(shared(*arguments), model(*arguments), atol=0.03, rtol=0.03)
    assert (shared.report().shared_calls, shared.report().stops) == (1, ())


@pytest.mark.skipif(IS_INTERPRETED or not find_spec("triton"), reason="needs Triton")
def test_the_triton_kernels_pass_these_tests_in_the_interpreter():
    """Triton reads TRITON_INTERPRET when it is imported, so this needs a new process."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(IS_INTERPRETED or not find_spec("triton"), reason="needs Triton")
def test_the_triton_kernels_compile_for_a_gpu(monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from gmv_graphdb.ops import triton_backend

    compiled = set()

    def compile_kernel(kernel, *arguments, block_size=256):
        values = dict(zip(kernel.arg_names, (*arguments, block_size), strict=True))
        constants = {name: value for name, value in values.items() if name.isupper() or value is None}
        types = {
            name: "constexpr" if name in constants else mangle_type(value) for name, value in values.items()
        }
        triton.compile(triton.compiler.ASTSource(kernel, types, constants), GPUTarget("cuda", 90, 32))
        compiled.add(kernel)

    monkeypatch.setattr(triton_backend, "_launch", compile_kernel)
    backend = triton_backend.TritonBackend(torch.device("cpu"))
    monkeypatch.setattr(backend, "allocate_rows", lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    indices, rows = torch.arange(4), IndexedRows(torch.ones(4, 3), torch.arange(4))
    keys, csr, cache = (
        backend.hash_rows(rows.table),
        backend.build_csr(indices, 4),
        backend.create_row_cache(9999),
    )
    backend.deduplicate_keys(backend.hash_multiset(csr, MessageKeys(keys, indices, keys), None))
    backend.reduce_messages("sum", backend.select_edges(csr, indices), MessageForm.ADD_RELU, rows, rows)
    backend.create_checksum([rows.table])()
    cache.look_up_rows(bytes(16), keys, indices, torch.float32, 3)
    cache.insert_rows(bytes(16), keys, indices, cache.reserve_rows(4, torch.float32, 3), torch.float32, 3)
    assert len(compiled) == 10
