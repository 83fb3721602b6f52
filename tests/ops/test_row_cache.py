import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.nn import GraphSAGE

import gmv_graphdb as gmv
from gmv_graphdb.ops.numba_backend import NumbaBackend
from gmv_graphdb.ops.torch_backend import TorchBackend

each_backend = pytest.mark.parametrize(
    "backend", [NumbaBackend(), TorchBackend(torch.device("cpu"))], ids=["numba", "torch"]
)


def look_up_and_insert(backend, cache, numbers, width):
    """Inserts the missing rows, each filled with its number. Returns the numbers that were found."""
    numbers, signature, kind = torch.tensor(numbers), b"%16d" % width, (torch.float32, width)
    keys = backend.hash_rows(numbers)
    cache.evict_rows()
    indices, missing = cache.look_up_rows(signature, keys, backend.create_range(0, len(numbers)), *kind)
    indices = backend.to_tensor(indices)
    found = numbers[indices >= 0]
    assert (cache.get_table(*kind)[indices[indices >= 0]] == found[:, None]).all()
    start = cache.reserve_rows(len(missing), *kind)
    if start is not None:
        cache.get_table(*kind)[start : start + len(missing)] = numbers[missing][:, None]
        cache.insert_rows(signature, keys, missing, start, *kind)
    return found.tolist()


@each_backend
@given(st.lists(st.tuples(st.sets(st.integers(0, 60), min_size=1), st.sampled_from([1, 3, 50])), max_size=30))
def test_rows_are_returned_as_inserted_and_stay_within_the_budget(backend, calls):
    cache = backend.create_row_cache(12_000)
    for numbers, width in calls:
        look_up_and_insert(backend, cache, sorted(numbers), width)
        assert cache.bytes_used <= 12_000


@each_backend
def test_frequently_used_rows_outlive_new_ones(backend):
    cache, frequent = backend.create_row_cache(40_000), list(range(10))
    for _ in range(20):
        look_up_and_insert(backend, cache, frequent, 50)
    for start in range(100, 400, 20):
        look_up_and_insert(backend, cache, range(start, start + 20), 50)
    assert look_up_and_insert(backend, cache, frequent, 50) == frequent
    assert look_up_and_insert(backend, cache, range(100, 120), 50) == []


@pytest.mark.parametrize("backend_name", ["numba", "torch"])
@pytest.mark.parametrize("memory", [0, 5_000, 60_000])
def test_a_shared_model_is_correct_within_any_budget(memory, backend_name, monkeypatch):
    monkeypatch.setenv("GMV_BACKEND", backend_name)
    torch.manual_seed(0)
    model = GraphSAGE(3, 16, 3, 4).double().eval()
    shared = gmv.share(model, memory=memory, always=True)
    for _ in range(8):
        x, edges = torch.eye(3).double()[torch.randint(0, 3, (200,))], torch.randint(0, 200, (2, 260))
        torch.testing.assert_close(shared(x, edges), model(x, edges))
        assert shared.report().memo_bytes <= memory
    assert shared.report().shared_calls == 8


@pytest.mark.parametrize("memory", [-1, "1GB", float("nan")])
def test_a_budget_that_is_not_a_number_of_bytes_is_refused(memory):
    with pytest.raises(gmv.Error, match="number of bytes"):
        gmv.share(torch.nn.Identity(), memory=memory)
