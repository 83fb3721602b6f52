"""Differences between the supported versions of Python and torch, and between file systems."""

import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from gmv_graphdb.utils.pyg_compat import patch_inspector

BUILD_LAYERS = """
from torch_geometric.nn import GCNConv, Sequential
Sequential("x: Tensor, edge_index: Tensor -> Tensor", [(GCNConv(2, 2), "x, edge_index -> x")])
"""
KERNEL_MODULE = """
from gmv_graphdb.utils.jit import kernel

@kernel
def increment(value):
    return value + 1
"""


@pytest.fixture
def run_python(pytestconfig, tmp_path):
    def run(code, **variables):
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)} | variables
        result = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


def test_importing_the_package_imports_neither_torch_nor_pyg(run_python):
    assert (
        run_python("import sys, gmv_graphdb; print({'torch', 'torch_geometric'} & {*sys.modules})") == "set()"
    )


@pytest.mark.skipif(sys.version_info < (3, 15), reason="PyG fails only on Python 3.15 and later")
@pytest.mark.parametrize("imports", ["gmv_graphdb, torch_geometric", "torch_geometric, gmv_graphdb"])
def test_layers_can_be_built_after_either_import_order(run_python, imports):
    assert run_python(f"import {imports}\n{BUILD_LAYERS}\nprint('built')") == "built"


@pytest.mark.skipif(sys.version_info < (3, 13), reason="typing._eval_type has no type_params")
def test_a_failing_eval_type_is_patched_for_modules_that_imported_it_by_name():
    inspector = ModuleType("inspector")
    exec(
        "import typing\ndef eval_type(value, _globals):\n    raise TypeError('type_params')", vars(inspector)
    )
    eval_type = inspector.eval_type
    patch_inspector(inspector)
    assert eval_type("list[Row]", {"Row": bytes}) == list[bytes]


def test_a_working_eval_type_is_not_patched():
    inspector = ModuleType("inspector")
    inspector.eval_type = lambda value, _globals: "original"
    patch_inspector(inspector)
    assert inspector.eval_type("int", {}) == "original"


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["LeakyReLU", "ELU", "CELU", "SELU", "Hardsigmoid", "Hardtanh"])
def test_activations_without_a_pointwise_tag_in_torch_2_8_are_certified(db, index_name, name, inplace):
    model = GraphSAGE(2, 4, 2, act=getattr(torch.nn, name)(inplace=inplace)).eval()
    data = Data(x=torch.eye(2)[[0, 1, 0]], edge_index=torch.tensor([[0, 1, 2], [1, 2, 0]]))
    index = db.index(index_name, model)
    torch.testing.assert_close(index.predict(data).output, model(data.x, data.edge_index).detach())
    assert index.model_id is not None


def test_a_kernel_runs_where_no_cache_directory_can_be_created(run_python, tmp_path):
    (tmp_path / "example.py").write_text(KERNEL_MODULE)
    # A file in place of each directory stops root too, unlike permission bits.
    blocker = tmp_path / "__pycache__"
    blocker.touch()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocker))
    assert run_python("from example import increment; print(increment(1))", **variables) == "2"


def test_a_kernel_is_cached_and_runs_when_its_cache_files_are_unusable(run_python, tmp_path):
    (tmp_path / "example.py").write_text(KERNEL_MODULE)
    code = "from example import increment; print(increment(1), len(increment.stats.cache_hits))"
    cache = tmp_path / "cache"
    assert run_python(code, NUMBA_CACHE_DIR=str(cache)) == "2 0"
    assert run_python(code, NUMBA_CACHE_DIR=str(cache)) == "2 1"
    (index_file,) = cache.rglob("*.nbi")
    index_file.unlink()
    index_file.mkdir()
    assert run_python(code, NUMBA_CACHE_DIR=str(cache)) == "2 0"
