"""Views on NCI1: adding, approximate and selected answers, the documented queries, and trimming."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch_geometric.data import Batch, Data

import gmv_graphdb as gmv
from gmv_graphdb.index import Index
from scripts.benchmark import datasets
from scripts.benchmark.harness import (
    measure_call,
    measure_median,
    measure_seconds,
    record_speedup,
    record_value,
    run_suite,
    scale_count,
)
from scripts.benchmark.index import (
    K_HOP_BASELINE,
    QUERY_COUNT,
    open_temporary_index,
    predict_uncached,
    run_on_k_hop_subgraph,
)
from scripts.benchmark.models import NodeModel, make_eval_model

VIEW_COUNT = scale_count(3_000, minimum=20)


@cache
def load_shuffled_molecules() -> list[Data]:
    graphs = datasets.load_tu_dataset("NCI1")
    permutation = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0))
    return [graphs[index] for index in permutation]


@contextmanager
def open_empty_index() -> Iterator[Index]:
    """Yield an index without views, whose model is already certified."""
    molecules = load_shuffled_molecules()
    with open_temporary_index(make_eval_model(NodeModel, "sage", molecules[0].num_features)) as index:
        index.add(molecules[-50:])
        index.trim(max_views=0)
        yield index


def benchmark_add() -> None:
    graphs = load_shuffled_molecules()[:VIEW_COUNT]
    label = f"Add {VIEW_COUNT:,} molecules"
    record = partial(record_speedup, baseline="`minimise=False`")
    with open_empty_index() as index:
        baseline_seconds = measure_call(index.add, graphs, minimise=False)
        record_value(f"Trim {VIEW_COUNT:,} views", measure_call(index.trim, 0), "s")
        seconds = measure_call(index.add, graphs)
        record(label, baseline_seconds, seconds, note=f"stores {index.stats().saving:.0%} fewer outputs")
        record(f"{label} again", baseline_seconds, measure_call(index.add, graphs))
        index.trim(0)
        seconds = measure_call(index.add, graphs, max_views=VIEW_COUNT // 10)
        record(f"{label}, `max_views={VIEW_COUNT // 10}`", baseline_seconds, seconds)
        index.trim(0)
        graph = gmv.Graph(Batch.from_data_list(graphs))
        nodes = torch.linspace(0, graph.num_nodes - 1, scale_count(1_000)).long().tolist()
        baseline_seconds = measure_call(index.add, graph, nodes, minimise=False)
        index.trim(0)
        record(f"Add {len(nodes):,} neighbourhoods", baseline_seconds, measure_call(index.add, graph, nodes))


def benchmark_predict() -> None:
    """Query nodes of molecules that were not added."""
    molecules = load_shuffled_molecules()
    batch = Batch.from_data_list(molecules[VIEW_COUNT : VIEW_COUNT + 500])
    data = Data(batch.x, batch.edge_index)
    graph = gmv.Graph(data)
    nodes = torch.linspace(0, data.num_nodes - 1, QUERY_COUNT).long().tolist()
    variants = {
        "`min_rounds=1`": {},
        "GVSel, `k=5`": {"k": 5},
        "least forgotten, `k=5`": {"k": 5, "select": "forgetting"},
        "random, `k=5`": {"k": 5, "select": "random"},
    }
    record = partial(record_speedup, baseline=K_HOP_BASELINE)
    with open_empty_index() as index:
        k_hop_seconds = measure_median(partial(run_on_k_hop_subgraph, index.model, data), nodes[:100])
        index.add(molecules[:VIEW_COUNT])
        for name, options in variants.items():
            predict = partial(predict_uncached, index, graph, min_rounds=1, **options)
            note = f"{(predict(nodes).route != 'fallback').mean():.0%} from views"
            seconds = measure_seconds(partial(predict, nodes), repeat=2)
            record(f"{len(nodes)} nodes, {name}", len(nodes) * k_hop_seconds, seconds, note=note)
            record(f"One node, {name}", k_hop_seconds, measure_median(predict, nodes[::10]))


def benchmark_cypher() -> None:
    molecules = load_shuffled_molecules()
    with open_empty_index() as index:
        for view_count in (VIEW_COUNT // 10, VIEW_COUNT):
            index.add(molecules[:view_count])
            colours = "/".join(index.colours(molecules[-1])[0])
            queries = {"counterparts": {"colours": colours}, "subgraph": {"view": index.views()[0].id}}
            queries |= {name: {} for name in ("commonest", "rarest", "lookalikes", "coverage")}
            for name, parameters in queries.items():
                seconds = measure_seconds(partial(index.cypher, name, **parameters), repeat=3)
                record_value(f"Query `{name}`, {view_count:,} molecules added", seconds, "s")


if __name__ == "__main__":
    run_suite(headline=[benchmark_predict], extended=[benchmark_add, benchmark_cypher])
