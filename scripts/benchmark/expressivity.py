"""Blind spots and structural encodings, compared with networkx and PyG."""

from collections.abc import Callable, Sequence
from functools import partial

import networkx as nx
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import AddRandomWalkPE
from torch_geometric.utils import to_networkx

import gmv_graphdb as gmv
from gmv_graphdb.transforms import AnchorDistances, ClosedWalks
from scripts.benchmark import datasets
from scripts.benchmark.harness import (
    SCALE,
    measure_call,
    measure_fastest,
    measure_seconds,
    record_speedup,
    run_suite,
    scale_count,
)

WALK_LENGTH = 8
ANCHORS = [0, 1, 2, 3]
SAMPLE_SIZE = scale_count(1_000)


def apply_to_each(transform: Callable[[Data], object], graphs: Sequence[Data]) -> None:
    for graph in graphs:
        transform(graph)


def count_walks_with_networkx(data: Data) -> Tensor:
    adjacency = nx.to_numpy_array(to_networkx(data))
    power = adjacency
    columns = []
    for _ in range(WALK_LENGTH):
        columns.append(torch.tensor(power.diagonal()))
        power = power @ adjacency
    return torch.cat([data.x, torch.stack(columns, dim=1).to(data.x.dtype)], dim=1)


def convert_to_networkx(data: Data) -> nx.DiGraph:
    """Convert the edges of `data` only, which is faster than `to_networkx`."""
    graph = nx.empty_graph(data.num_nodes, nx.DiGraph)
    graph.add_edges_from(zip(*data.edge_index.tolist(), strict=True))
    return graph


def append_distances(data: Data, anchor_distances: list[dict[int, int]]) -> Tensor:
    rows = [[distances.get(node, -1) for distances in anchor_distances] for node in range(data.num_nodes)]
    return torch.cat([data.x, torch.tensor(rows, dtype=data.x.dtype)], dim=1)


def compute_distances_with_networkx(data: Data) -> Tensor:
    graph = convert_to_networkx(data)
    return append_distances(data, [nx.single_source_shortest_path_length(graph, node) for node in ANCHORS])


def refine_rows(rows: list[tuple], distances: dict[int, int]) -> list[tuple]:
    return [(row, distances.get(node)) for node, row in enumerate(rows)]


def select_anchors_with_networkx(data: Data) -> Tensor:
    candidates = [distances for _, distances in nx.all_pairs_shortest_path_length(convert_to_networkx(data))]
    rows = list(map(tuple, data.x.tolist()))
    selected = []
    while len(selected) < len(ANCHORS) and len(set(rows)) < len(rows):
        best = max(candidates, key=lambda distances: len(set(refine_rows(rows, distances))))
        rows = refine_rows(rows, best)
        selected.append(best)
    return append_distances(data, selected)


def hash_with_networkx(data: Data) -> str:
    graph = nx.Graph()
    graph.add_nodes_from((node, {"x": str(row)}) for node, row in enumerate(data.x.tolist()))
    edges = zip(*data.edge_index.tolist(), data.edge_attr.tolist(), strict=True)
    graph.add_edges_from((source, target, {"e": str(row)}) for source, target, row in edges)
    return nx.weisfeiler_lehman_graph_hash(graph, "e", "x", iterations=3)


def benchmark_blind_spots() -> None:
    graphs = datasets.load_molecules("moses_200k", scale_count(200_000))
    gmv.blind_spots(graphs[:2] * 2)
    sample_seconds = measure_call(apply_to_each, hash_with_networkx, graphs[:SAMPLE_SIZE])
    for name, argument in (("list", graphs), ("batch", Batch.from_data_list(graphs))):
        record_speedup(
            f"Blind spots of MOSES 200k, as a {name}",
            sample_seconds * len(graphs) / SAMPLE_SIZE,
            measure_seconds(partial(gmv.blind_spots, argument)),
            baseline="networkx's Weisfeiler-Leman hash",
            note=f"baseline scaled from {SAMPLE_SIZE:,} molecules",
        )


def benchmark_molecules() -> None:
    graphs = datasets.load_molecules("moses_50k", SAMPLE_SIZE)
    batch = Batch.from_data_list(graphs)
    random_walks = AddRandomWalkPE(WALK_LENGTH)
    workloads = [
        (
            "Closed walks",
            ClosedWalks(WALK_LENGTH),
            {"PyG": random_walks, "networkx": count_walks_with_networkx},
        ),
        ("Given anchors", AnchorDistances(ANCHORS), {"networkx": compute_distances_with_networkx}),
        ("Selected anchors", AnchorDistances(len(ANCHORS)), {"networkx": select_anchors_with_networkx}),
    ]
    for title, transform, baselines in workloads:
        variants = {name: partial(apply_to_each, function, graphs) for name, function in baselines.items()}
        name, baseline_seconds = measure_fastest(variants, repeat=2)
        seconds = measure_seconds(partial(apply_to_each, transform, graphs), repeat=5)
        record_speedup(
            f"{title}, one molecule", baseline_seconds / len(graphs), seconds / len(graphs), baseline=name
        )
        if "PyG" in baselines:
            name, baseline_seconds = measure_fastest(
                variants | {"PyG on the batch": partial(random_walks, batch)}, repeat=2
            )
        seconds = measure_seconds(partial(transform, batch), repeat=5)
        record_speedup(
            f"{title}, a batch of {len(graphs):,} molecules", baseline_seconds, seconds, baseline=name
        )


def benchmark_large_graph() -> None:
    data = datasets.load_circuit("div" if SCALE == 1 else "adder")
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], dim=1)
    workloads = [
        ("Closed walks", ClosedWalks(4), "PyG", AddRandomWalkPE(4)),
        ("Given anchors", AnchorDistances(ANCHORS), "networkx", compute_distances_with_networkx),
    ]
    for title, transform, name, baseline in workloads:
        seconds = measure_seconds(partial(transform, data), repeat=2)
        record_speedup(
            f"{title}, {data.num_nodes:,} nodes", measure_call(baseline, data), seconds, baseline=name
        )


if __name__ == "__main__":
    run_suite(headline=[benchmark_molecules], extended=[benchmark_large_graph, benchmark_blind_spots])
