"""Checks and times `gmv.share` on a CUDA device, in one run. The checks are the tests that need a GPU."""

import functools
import subprocess
import sys

import torch
from torch_geometric.data import Batch

from scripts.benchmark import datasets, models
from scripts.benchmark.comparison import (
    Baselines,
    compare_with_baselines,
    count_nodes,
    load_molecule_calls,
    share_with_loaded_kernels,
    time_baselines_per_node,
    time_calls,
    time_graph_baselines,
)
from scripts.benchmark.harness import run_suite, scale_count

BASELINE_MOLECULE_COUNT = 65_536


def benchmark_correctness() -> None:
    tests = ["tests/ops/test_backends.py", "tests/sharing/test_devices.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda", *tests], check=True)


def compare_molecules(precision: str, dtype: torch.dtype, tolerance: float) -> None:
    model = models.make_eval_model(models.GINE).to("cuda", dtype)
    load_calls = functools.partial(load_molecule_calls, "moses_200k", device="cuda")
    samples = {size: load_calls(size, BASELINE_MOLECULE_COUNT) for size in (4096, 16_384)}
    baselines = time_baselines_per_node(model, samples)
    for size in (4096, 16_384, 65_536):
        calls = load_calls(size, scale_count(200_000, 4096))
        shared = share_with_loaded_kernels(model, calls)
        label = f"MOSES 200k, {size:,} a call, {precision}"
        scaled = baselines.scale(count_nodes(calls))
        is_headline = (size, precision) == (16_384, "float32")
        readme_label = "200,000 new molecules on a GPU" if is_headline else None
        compare_with_baselines(label, scaled, shared, calls, readme_label, tolerance)
        if size == 4096:
            compare_with_baselines(f"{label}, again", scaled, shared, calls, tolerance=tolerance)


def benchmark_molecules() -> None:
    compare_molecules("float32", torch.float32, 1e-4)


def benchmark_tf32() -> None:
    torch.set_float32_matmul_precision("high")
    compare_molecules("TF32", torch.float32, 1e-2)
    torch.set_float32_matmul_precision("highest")


def benchmark_bfloat16() -> None:
    compare_molecules("bfloat16", torch.bfloat16, 0.1)


def benchmark_circuits() -> None:
    batch = Batch.from_data_list(list(datasets.load_circuits().values()) * 10).cuda()
    calls = [(batch.x, batch.edge_index)]
    for conv in ("sage", "gcn"):
        model = models.make_eval_model(models.NodeModel, conv, batch.num_features).cuda()
        baselines = time_graph_baselines(model, [batch], 0)
        shared = share_with_loaded_kernels(model, calls)
        compare_with_baselines(f"Ten copies of the circuits, {conv.upper()} 3x256", baselines, shared, calls)


def benchmark_little_to_share() -> None:
    """Compares with the eager calls that `share` falls back to."""
    gine, sage = (
        models.make_eval_model(models.GINE).cuda(),
        models.make_eval_model(models.NodeModel, "sage", 32).cuda(),
    )
    graph = datasets.load_circuit("hyp").cuda()
    noise = [(torch.randn(graph.num_nodes, 32, device="cuda"), graph.edge_index) for _ in range(20)]
    workloads = {"Random features, SAGE 3x256": (sage, noise)}
    for size, count in (32, 6400), (512, 50_000):
        calls = load_molecule_calls("moses_200k", size, count, "cuda")
        workloads[f"New molecules, {size} a call"] = gine, calls
    for label, (model, calls) in workloads.items():
        shared = share_with_loaded_kernels(model, calls[:5])
        compare_with_baselines(label, Baselines({"eager": time_calls(model, calls, 2)}), shared, calls)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This suite needs a CUDA device.")
    torch.set_grad_enabled(False)
    cases = [benchmark_correctness, benchmark_molecules, benchmark_circuits, benchmark_little_to_share]
    run_suite([*cases, benchmark_tf32, benchmark_bfloat16])
