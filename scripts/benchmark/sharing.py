"""`gmv.share` on the CPU, for inference and for training."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SAGEConv, to_hetero
from torch_geometric.utils import to_torch_csr_tensor

import gmv_graphdb as gmv
from scripts.benchmark import datasets, models
from scripts.benchmark.comparison import (
    Baselines,
    Calls,
    compare_with_baselines,
    count_nodes,
    load_molecule_calls,
    share_with_loaded_kernels,
    time_baselines_per_node,
    time_calls,
    time_graph_baselines,
)
from scripts.benchmark.harness import record_speedup, record_value, run_suite, scale_count

CONVS = ("sage", "gcn", "gat")
BASELINE_MOLECULE_COUNT = 2048
MAX_BATCH_NODES = 200_000


@functools.cache
def prepare_molecule_model(kind: type) -> tuple[torch.nn.Module, Baselines]:
    model, count = models.make_eval_model(kind), scale_count(BASELINE_MOLECULE_COUNT, 512)
    samples = {size: load_molecule_calls("moses_50k", size, count) for size in (32, 128, 512)}
    return model, time_baselines_per_node(model, samples)


def compare_molecules(label: str, kind: type, shared, calls: Calls, readme_label: str | None = None) -> None:
    baselines = prepare_molecule_model(kind)[1].scale(count_nodes(calls))
    compare_with_baselines(label, baselines, shared, calls, readme_label)


def benchmark_batch_sizes() -> None:
    model, _ = prepare_molecule_model(models.GINE)
    for size in (32, 128, 512):
        calls = load_molecule_calls("moses_50k", size, scale_count(50_000, 512))
        shared = share_with_loaded_kernels(model, calls[:5])
        readme_labels = (
            ("50,000 new molecules, 32 a call", "The same molecules again") if size == 32 else (None, None)
        )
        compare_molecules(f"MOSES 50k, {size} a call", models.GINE, shared, calls, readme_labels[0])
        compare_molecules(f"MOSES 50k again, {size} a call", models.GINE, shared, calls, readme_labels[1])


def benchmark_molecules() -> None:
    model, _ = prepare_molecule_model(models.GINE)
    calls = load_molecule_calls("moses_200k", 512, scale_count(200_000, 512))
    shared = share_with_loaded_kernels(model, calls[:5])
    compare_molecules("MOSES 200k, 512 a call", models.GINE, shared, calls, "200,000 new molecules (MOSES)")
    calls = load_molecule_calls("moses_50k", 512, scale_count(50_000, 512))
    compare_molecules("MOSES 50k after the 200k", models.GINE, shared, calls)
    calls = load_molecule_calls("quinazolines", 512, scale_count(100_000, 512))
    shared = gmv.share(model)
    compare_molecules("Quinazolines, 512 a call", models.GINE, shared, calls)


def benchmark_virtual_node() -> None:
    model, _ = prepare_molecule_model(models.VirtualNodeGIN)
    calls = load_molecule_calls("moses_50k", 512, scale_count(50_000, 512))
    shared = share_with_loaded_kernels(model, calls[:5])
    compare_molecules("MOSES 50k, virtual node", models.VirtualNodeGIN, shared, calls)


@functools.cache
def create_node_model(conv: str, feature_count: int, hidden: int) -> torch.nn.Module:
    return models.make_eval_model(models.NodeModel, conv, feature_count, hidden=hidden)


def compare_node_model(
    label: str, graphs: list[Data], conv: str, hidden: int = 256, readme_label: str | None = None
) -> None:
    """A baseline takes `graphs` one by one or as one batch, whichever is faster."""
    model = create_node_model(conv, graphs[0].num_features, hidden)
    calls = [(graph.x, graph.edge_index) for graph in graphs]
    baselines = time_graph_baselines(model, graphs, MAX_BATCH_NODES)
    label = f"{label}, {conv.upper()} 3x{hidden}"
    if len(graphs) > 1 and count_nodes(calls) <= MAX_BATCH_NODES:
        batch = Batch.from_data_list(graphs)
        batched = [(batch.x, batch.edge_index)]
        shared = share_with_loaded_kernels(model, batched)
        compare_with_baselines(f"{label}, one batch", baselines, shared, batched, readme_label)
        readme_label = None
    shared = share_with_loaded_kernels(model, calls)
    compare_with_baselines(f"{label}, a call a graph", baselines, shared, calls, readme_label)


def benchmark_circuits() -> None:
    circuits = datasets.load_circuits()
    for conv in CONVS:
        readme_label = "Circuits (EPFL), a call each" if conv == "sage" else None
        compare_node_model("Circuits", list(circuits.values()), conv, readme_label=readme_label)
    compare_node_model("Circuits", list(circuits.values()), "sage", 32)
    compare_node_model("One multiplier", [circuits["multiplier"]], "sage", 32)


def benchmark_provenance() -> None:
    for conv in CONVS:
        readme_label = "Security logs (Sysmon provenance)" if conv == "sage" else None
        compare_node_model("Provenance", datasets.load_provenance(), conv, readme_label=readme_label)
        compare_node_model("Provenance both ways", datasets.load_provenance(both_ways=True), conv)


class LazySage(torch.nn.Module):
    """Its input sizes are lazy, as `to_hetero` needs."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList(SAGEConv((-1, -1), 256) for _ in range(3))
        self.head = torch.nn.Linear(256, 8)

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(x)


def benchmark_pole() -> None:
    graph = datasets.load_pole()
    model = to_hetero(LazySage(), graph.metadata()).eval()
    calls = [(graph.x_dict, graph.edge_index_dict)]
    matrices = {
        kind: to_torch_csr_tensor(edges.flip(0), size=(graph[kind[2]].num_nodes, graph[kind[0]].num_nodes))
        for kind, edges in graph.edge_index_dict.items()
    }
    seconds = {
        "eager": time_calls(model, calls, 3),
        "sparse": time_calls(model, [(graph.x_dict, matrices)], 3),
    }
    seconds["compiled"] = time_calls(torch.compile(model), calls, 3)
    shared = share_with_loaded_kernels(model, calls)
    compare_with_baselines("POLE, SAGE through to_hetero", Baselines(seconds), shared, calls)


def compare_alternating(label: str, model: torch.nn.Module, calls: Calls, repeat: int) -> None:
    """Compares a new wrapper with the eager calls that it falls back to, by medians of alternating runs."""
    times = [(time_calls(model, calls), time_calls(gmv.share(model), calls)) for _ in range(repeat)]
    record_speedup(label, *map(statistics.median, zip(*times, strict=True)), baseline="eager")


def benchmark_nothing_to_share() -> None:
    cora, circuit = datasets.load_cora(), datasets.load_circuit("arbiter")
    noise = [(torch.randn(circuit.num_nodes, 32), circuit.edge_index) for _ in range(3)]
    for conv in CONVS:
        model = create_node_model(conv, cora.num_features, 256)
        compare_alternating(f"Cora, {conv.upper()}", model, [(cora.x, cora.edge_index)], 9)
        compare_alternating(f"Random features, {conv.upper()}", create_node_model(conv, 32, 256), noise, 5)
    singles = load_molecule_calls("moses_50k", 1, 200)
    compare_alternating("One molecule a call, GINE 5x300", models.make_eval_model(models.GINE), singles, 5)
    model = models.make_eval_model(models.NodeModel, "gcn", 9, hidden=16, layers=2)
    for size, count in (1, 200), (128, 2560):
        calls = [(call[0].float(), call[1]) for call in load_molecule_calls("moses_50k", size, count)]
        compare_alternating(f"Molecules, {size} a call, GCN 2x16", model, calls, 7)


def compare_training(label: str, create_model: Callable[[], torch.nn.Module], calls: Calls) -> None:
    """Times an optimiser step for each of `calls`, and checks that both ways end at the same loss."""

    def train(wrap: Callable) -> tuple[float, float]:
        model = wrap(create_model().train())
        optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3), []

        @torch.enable_grad()
        def run_step(*arguments) -> None:
            optimizer.zero_grad()
            loss = model(*arguments).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        run_step(*calls[0])
        return time_calls(run_step, calls[1:]), losses[-1]

    (eager_seconds, eager_loss), (seconds, loss) = train(lambda model: model), train(gmv.share)
    torch.testing.assert_close(loss, eager_loss, rtol=1e-2, atol=0)
    record_speedup(
        f"Training step, {label}",
        eager_seconds / (len(calls) - 1),
        seconds / (len(calls) - 1),
        baseline="eager",
    )


def benchmark_training() -> None:
    graph_sets = {
        "all circuits": datasets.load_circuits().values(),
        "provenance both ways": datasets.load_provenance(True),
    }
    for name, graphs in graph_sets.items():
        batch = Batch.from_data_list(list(graphs))
        create_model = functools.partial(models.make_eval_model, models.NodeModel, "sage", batch.num_features)
        compare_training(f"SAGE 3x256, {name}", create_model, [(batch.x, batch.edge_index)] * 3)

    def create_gine(dropout: float) -> torch.nn.Module:
        model = models.make_eval_model(models.GINE)
        model.dropout.p = dropout
        return model

    calls = load_molecule_calls("moses_50k", 256, 256 * 11)
    for dropout in (0.0, 0.5):
        label = f"GINE 5x300, 256 molecules, dropout {dropout:g}"
        compare_training(label, functools.partial(create_gine, dropout), calls)


def print_peak_memory(conv: str, variant: str) -> None:
    """Prints by how many bytes one pass over the largest circuit raises this process's peak. Linux only."""
    graph = datasets.load_circuit("hyp")
    model, edges = create_node_model(conv, graph.num_features, 256), graph.edge_index
    if variant == "sparse":
        edges = to_torch_csr_tensor(edges.flip(0), size=graph.num_nodes)
    before = psutil.Process().memory_info().rss
    with torch.no_grad():
        (gmv.share(model) if variant == "shared" else model)(graph.x, edges)
    # `getrusage` would report the parent's peak, if that was higher.
    kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(int(kibibytes) * 1024 - before)


def benchmark_memory() -> None:
    def measure_peak(conv: str, variant: str) -> int:
        program = f"from scripts.benchmark.sharing import *; print_peak_memory({conv!r}, {variant!r})"
        return int(subprocess.check_output([sys.executable, "-W", "ignore", "-c", program])) >> 20

    for conv in CONVS:
        baseline = min(measure_peak(conv, "eager"), measure_peak(conv, "sparse"))
        label = f"Peak memory on the circuit hyp, {conv.upper()}"
        record_value(label, measure_peak(conv, "shared"), "MiB", note=f"plain PyG takes {baseline:,} MiB")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    run_suite(
        headline=[benchmark_batch_sizes, benchmark_molecules, benchmark_circuits, benchmark_provenance],
        extended=[
            benchmark_nothing_to_share,
            benchmark_training,
            benchmark_virtual_node,
            benchmark_pole,
            benchmark_memory,
        ],
    )
