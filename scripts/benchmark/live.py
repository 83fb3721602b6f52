"""Graphs in Neo4j, compared with export, PyG and write-back, on a temporary server with a 1 GB heap."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from torch_geometric.nn import SAGEConv, to_hetero

import gmv_graphdb as gmv
from scripts.benchmark import live_graphs
from scripts.benchmark.harness import (
    measure_call,
    measure_fastest,
    record_speedup,
    record_value,
    run_suite,
    scale_count,
)
from scripts.benchmark.index import record_server_version
from scripts.benchmark.live_graphs import GraphTables, StoredGraph, store_graph
from scripts.benchmark.live_novelty import print_novelty
from scripts.benchmark.models import NodeModel, make_eval_model

BASELINE = "export, PyG and write-back"
SMALL_GATE_COUNT = scale_count(20_000, minimum=2_000)  # enough to have every kind of node
LARGE_GATE_COUNT = scale_count(2_000_000, minimum=4_000)
COMMIT_COUNT = scale_count(100, minimum=2)
RESOURCES = ExitStack()


@dataclass(frozen=True)
class BaselineTimes:
    """`scoring_seconds` covers the export and the model; `total_seconds` includes the write-back."""

    scoring_seconds: float
    total_seconds: float


@cache
def start_database() -> gmv.Database:
    os.environ["GMV_NEO4J_HEAP"] = "1g"
    home = RESOURCES.enter_context(tempfile.TemporaryDirectory(prefix="gmv-benchmark-"))
    db = RESOURCES.enter_context(gmv.connect(home=home))
    record_server_version(db)
    return db


def measure_baseline(stored: StoredGraph, model: torch.nn.Module) -> BaselineTimes:
    start = time.perf_counter()
    data, keys = stored.export_graph()
    outputs = stored.run_model(model, data)
    scoring_seconds = time.perf_counter() - start
    stored.write_property("expected", keys, outputs)
    return BaselineTimes(scoring_seconds, time.perf_counter() - start)


def measure_write(stored: StoredGraph, model: torch.nn.Module) -> tuple[float, int]:
    """Return the seconds and node count of `index.write`, with a new index object as in a scheduled job."""
    db = start_database()
    start = time.perf_counter()
    node_count = db.index("benchmark", model).write(db.graph(**stored.graph_options), "actual")
    return time.perf_counter() - start, node_count


def warm_up(stored: StoredGraph, model: torch.nn.Module) -> None:
    """Select the faster adjacency format for the baseline, and let the server compile both sides' queries."""
    data, _ = stored.export_graph()

    def run_model(is_sparse: bool) -> None:
        stored.is_sparse = is_sparse
        stored.run_model(model, data)

    name, _ = measure_fastest({"sparse": partial(run_model, True), "edge_index": partial(run_model, False)})
    stored.is_sparse = name == "sparse"
    measure_baseline(stored, model)
    measure_write(stored, model)
    for label in stored.categories:
        stored.run_query(f"MATCH (n:{label}) REMOVE n.expected, n.actual")


def assert_properties_agree(stored: StoredGraph, max_nodes: int) -> None:
    clause = "UNWIND range(0, 7) AS i RETURN max(coalesce(abs(n.expected[i] - n.actual[i]), 1e9))"
    for label in stored.categories:
        [[difference]] = stored.run_query(f"MATCH (n:{label}) WITH n LIMIT {max_nodes} {clause}")
        assert difference < 1e-4, f"the properties of {label} differ by {difference}"


def move_edges(stored: StoredGraph, moves: pd.DataFrame) -> None:
    """Replace each relationship from `source` to `target` with one from `new_source`."""
    [label] = stored.categories
    stored.run_query(
        "UNWIND range(0, size($source) - 1) AS i "
        f"MATCH (gate:{label} {{id: $target[i]}}) MATCH (other:{label} {{id: $new_source[i]}}) "
        "WITH i, gate, other SKIP 0 MATCH (source)-[old:FEEDS]->(gate) WHERE source.id = $source[i] "
        "DELETE old CREATE (other)-[:FEEDS]->(gate)",
        **moves.to_dict("list"),
    )


def sample_moves(tables: GraphTables, count: int, seed: int) -> pd.DataFrame:
    """Return `count` random edges of the circuits, each with a random `new_source`."""
    [nodes], [edges] = tables.nodes.values(), tables.edges.values()
    new_sources = np.random.default_rng(seed).integers(len(nodes), size=count)
    return edges.sample(count, random_state=seed).assign(new_source=new_sources)


def compare_writes(
    label: str, stored: StoredGraph, model: torch.nn.Module, readme_label: str | None = None
) -> BaselineTimes:
    """Time both sides, and check that their properties agree on up to 100,000 nodes of each label."""
    times = measure_baseline(stored, model)
    seconds, node_count = measure_write(stored, model)
    assert_properties_agree(stored, 100_000)
    note = f"{node_count:,} nodes written"
    record_speedup(
        label, times.total_seconds, seconds, baseline=BASELINE, note=note, readme_label=readme_label
    )
    return times


def make_node_model(stored: StoredGraph) -> torch.nn.Module:
    [categories] = stored.categories.values()
    return make_eval_model(NodeModel, "sage", sum(map(len, categories.values())))


def measure_interleaved(functions: list[Callable[[int], object]], warm_up_count: int) -> list[float]:
    """Return the median time of each of `functions`, called in turn with the iteration number.

    The first `warm_up_count` iterations are discarded, since the server is slow until its code is compiled.
    """
    count = scale_count(100, minimum=3)
    iterations = range(scale_count(warm_up_count) + count)
    times = [[measure_call(function, iteration) for function in functions] for iteration in iterations]
    return np.median(times[-count:], axis=0).tolist()


def benchmark_pole() -> None:
    stored = store_graph(start_database().driver, live_graphs.load_pole(), is_undirected=True)
    data, _ = stored.export_graph()
    model = make_eval_model(NodeModel, "sage", 1)
    model.convs[0] = SAGEConv((-1, -1), 256)
    model = to_hetero(model, data.metadata()).eval()
    with torch.no_grad():
        model(data.x_dict, data.edge_index_dict)
    warm_up(stored, model)
    compare_writes("Score and write POLE", stored, model)


def benchmark_provenance() -> None:
    stored = store_graph(start_database().driver, live_graphs.load_provenance("Entity", scale_count(89)))
    model = make_node_model(stored)
    warm_up(stored, model)
    compare_writes("Score and write provenance", stored, model, "Score a graph in Neo4j and write back")


def benchmark_circuits() -> None:
    db = start_database()
    small = store_graph(db.driver, live_graphs.load_circuits("SmallGate", SMALL_GATE_COUNT))
    model = make_node_model(small)
    warm_up(small, model)
    tables = live_graphs.load_circuits("Gate", LARGE_GATE_COUNT)
    large = store_graph(db.driver, tables)
    large.categories["Gate"] = small.categories["SmallGate"]
    title = f"{LARGE_GATE_COUNT:,} gates"
    first_times = compare_writes(f"Score and write {title}", large, model)

    [edges] = tables.edges.values()
    move_edges(large, sample_moves(tables, len(edges) // 1000, seed=0))
    second_times = compare_writes(f"{title} again, 0.1% of edges moved", large, model)

    index = db.index("benchmark", model)
    graphs = {
        SMALL_GATE_COUNT: db.graph(**small.graph_options),
        LARGE_GATE_COUNT: db.graph(**large.graph_options),
    }

    def query_node(gate_count: int, iteration: int) -> None:
        index.forget()
        index.predict(graphs[gate_count], nodes=[iteration * 1_000_003 % gate_count])

    small_seconds, large_seconds = measure_interleaved([partial(query_node, count) for count in graphs], 400)
    scoring_seconds = min(first_times.scoring_seconds, second_times.scoring_seconds)
    record_speedup(f"One of {title}", scoring_seconds, large_seconds, baseline="export and a full pass")
    record_value(f"One of {SMALL_GATE_COUNT:,} gates", small_seconds, "s")
    seconds = measure_call(index.history("gates").commit, graphs[LARGE_GATE_COUNT])
    record_value(f"First commit of {title} to a history", seconds, "s")


def benchmark_refresh() -> None:
    """Move random edges of the circuits, and time the incremental write of a process that stays running."""
    db = start_database()
    counts = {"EditedGate": LARGE_GATE_COUNT, "EditedTenthGate": LARGE_GATE_COUNT // 10}
    large_tables, small_tables = (live_graphs.load_circuits(*item) for item in counts.items())
    large, small = (store_graph(db.driver, tables) for tables in (large_tables, small_tables))
    small.categories["EditedTenthGate"] = large.categories["EditedGate"]
    model = make_node_model(large)
    warm_up(small, model)
    large.is_sparse = small.is_sparse
    index = db.index("benchmark", model)
    graphs = {id(stored): db.graph(**stored.graph_options) for stored in (large, small)}
    for graph in graphs.values():
        index.write(graph, "actual")

    def measure_refresh(stored: StoredGraph, moves: pd.DataFrame, argument: str) -> float:
        move_edges(stored, moves)
        pairs = np.concatenate([moves[["source", "target"]], moves[["new_source", "target"]]])
        edit = {argument: pairs if argument == "changed_edges" else pairs.ravel()}
        return measure_call(index.write, graphs[id(stored)], "actual", **edit)

    seeds, [edges] = itertools.count(), large_tables.edges.values()
    arguments = {"changed_edges": "given as edges", "changed": "given as endpoints"}
    # The server is slow until it has compiled the queries.
    for _ in range(20):
        measure_refresh(large, sample_moves(large_tables, 100, next(seeds)), "changed")
    times = {
        f"{name} moved, {description}": statistics.median(
            measure_refresh(large, sample_moves(large_tables, count, next(seeds)), argument)
            for _ in range(repeat)
        )
        for name, count, repeat in (("100 edges", 100, 11), ("0.1% of edges", len(edges) // 1000, 3))
        for argument, description in arguments.items()
    }
    # The small graph is the start of the large one, so the same edits apply to both.
    same_moves = [sample_moves(small_tables, 100, next(seeds)) for _ in range(11)]
    paired_times = [
        [measure_refresh(stored, moves, "changed") for stored in (large, small)] for moves in same_moves
    ]
    baseline_seconds = measure_baseline(large, model).total_seconds
    assert_properties_agree(large, LARGE_GATE_COUNT)
    for name, seconds in times.items():
        label = f"Refresh {LARGE_GATE_COUNT:,} gates, {name}"
        record_speedup(label, baseline_seconds, seconds, baseline=BASELINE, note="median")
    for count, seconds in zip(counts.values(), np.median(paired_times, axis=0).tolist(), strict=True):
        record_value(f"Refresh after the same 100 edges moved in {count:,} gates", seconds, "s")


def benchmark_history() -> None:
    """Replay the two largest recordings in time order, and check every version against the eager model."""
    db = start_database()
    tables = live_graphs.load_provenance("Replayed", recording_count=2)
    stored = store_graph(db.driver, tables, is_empty=True)
    [events] = tables.edges.values()
    model = make_node_model(stored)
    history = db.index("benchmark", model).history("replay")
    snapshots = []
    commit_times = []
    graph = None
    for rows in np.array_split(np.arange(scale_count(len(events))), COMMIT_COUNT):
        new_events = events.iloc[rows]
        stored.run_query(
            "UNWIND $events AS e MERGE (a:Replayed {id: e.source}) ON CREATE SET a.kind = e.source_type "
            "MERGE (b:Replayed {id: e.target}) ON CREATE SET b.kind = e.target_type "
            "CREATE (a)-[:TOUCHED]->(b)",
            events=new_events.to_dict("records"),
        )
        if graph is None:
            graph = db.graph(**stored.graph_options)
        commit_times.append(measure_call(history.commit, graph, at=new_events["time"].iloc[-1]))
        data, keys = stored.export_graph()
        snapshots.append((keys["Replayed"], stored.run_model(model, data)["Replayed"]))

    for version, (keys, expected) in enumerate(snapshots, start=1):
        step = 50 if version % 10 else 1
        actual = history.predict(keys[::step], as_of=version).output
        torch.testing.assert_close(actual, expected[::step], atol=1e-5, rtol=0)
    [[state_count]] = stored.run_query(
        "MATCH (h:GmvHistory {name: 'replay'}) "
        "MATCH (s:GmvState) WHERE s.batch STARTS WITH h.id RETURN count(s)"
    )
    title = f"History of {COMMIT_COUNT} commits"
    note = f"of {sum(len(keys) for keys, _ in snapshots):,} in all versions"
    record_value(f"{title}: states stored", state_count, "", note=note)
    record_value(f"{title}: median commit", statistics.median(commit_times), "s")

    short_history = db.index("benchmark", model).history("one commit")
    short_history.commit(graph)
    first_keys, _ = snapshots[0]
    queries = [
        lambda _: short_history.predict(first_keys[:1], as_of=1),
        lambda _: history.predict(first_keys[:1], as_of=COMMIT_COUNT // 2),
    ]
    for name, seconds in zip(
        ("History of one commit", title), measure_interleaved(queries, 100), strict=True
    ):
        record_value(f"{name}: as-of query", seconds, "s")


def benchmark_novelty() -> None:
    print_novelty(start_database())


if __name__ == "__main__":
    with RESOURCES:
        run_suite(
            headline=[benchmark_provenance],
            extended=[
                benchmark_pole,
                benchmark_history,
                benchmark_novelty,
                benchmark_circuits,
                benchmark_refresh,
            ],
        )
