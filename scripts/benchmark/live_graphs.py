"""The graphs that the suite `live` stores in Neo4j, and its baseline: export, score and write back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import neo4j
import numpy as np
import pandas as pd
import torch
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import to_torch_csr_tensor

from scripts.benchmark import datasets
from scripts.benchmark.harness import SCALE, scale_count

WRITE_BATCH_SIZE = 10_000
PAGE_SIZE = 50_000


@dataclass
class GraphTables:
    """Nodes by label, with a unique `id`, and relationships by (source label, type, target label)."""

    nodes: dict[str, pd.DataFrame]
    edges: dict[tuple[str, str, str], pd.DataFrame]


@dataclass
class StoredGraph:
    """A graph in Neo4j. `categories` holds, by label, the values of each property."""

    driver: neo4j.Driver
    categories: dict[str, dict[str, list[Any]]]
    edge_types: list[tuple[str, str, str]]
    first_key: int | str
    is_undirected: bool = False
    is_sparse: bool = True

    def run_query(self, cypher: str, **parameters: Any) -> list[neo4j.Record]:
        with self.driver.session(notifications_min_severity="OFF") as session:
            return list(session.run(cypher, parameters))

    @property
    def graph_options(self) -> dict[str, Any]:
        """The same graph, as arguments of `db.graph`."""
        features: Any = {label: list(values) for label, values in self.categories.items()}
        return {
            "labels": list(features),
            "types": list(dict.fromkeys(type_ for _, type_, _ in self.edge_types)),
            "key": "id",
            "features": features if len(features) > 1 else next(iter(features.values())),
            "categories": self.categories,
            "undirected": self.is_undirected,
        }

    def export_graph(self) -> tuple[HeteroData, dict[str, list[Any]]]:
        """Return the graph and its keys by label, read as columns in pages of the key index."""
        data = HeteroData()
        keys = {}
        endpoints = {edge_type: ([], []) for edge_type in self.edge_types}
        for label, categories in self.categories.items():
            keys[label] = []
            columns = {name: [] for name in categories}
            for page in self._read_pages(label):
                keys[label] += page["id"]
                for name, values in columns.items():
                    values += page[name]
                for (source, type_, target), (sources, targets) in endpoints.items():
                    if target == label:
                        [row] = self.run_query(
                            f"MATCH (n:{label}) WHERE $first <= n.id <= $last WITH n SKIP 0 "
                            f"MATCH (n)<-[:{type_}]-(m:{source}) RETURN collect(m.id), collect(n.id)",
                            first=page["id"][0],
                            last=page["id"][-1],
                        )
                        sources += row[0]
                        targets += row[1]
            one_hot_columns = [
                np.eye(len(values), dtype=np.float32)[pd.Index(values).get_indexer(columns[name])]
                for name, values in categories.items()
            ]
            data[label].x = (
                torch.from_numpy(np.hstack(one_hot_columns))
                if one_hot_columns
                else torch.ones(len(keys[label]), 1)
            )
        rows = {label: pd.Index(values) for label, values in keys.items()}
        for edge_type, (sources, targets) in endpoints.items():
            index = [rows[edge_type[0]].get_indexer(sources), rows[edge_type[2]].get_indexer(targets)]
            data[edge_type].edge_index = torch.from_numpy(np.stack(index))
        return ToUndirected()(data) if self.is_undirected else data, keys

    def _read_pages(self, label: str) -> Iterator[neo4j.Record]:
        columns = ", ".join(f"collect(n.{name}) AS {name}" for name in ["id", *self.categories[label]])
        cypher = (
            f"MATCH (n:{label}) WHERE n.id > $after WITH n ORDER BY n.id LIMIT {PAGE_SIZE} RETURN {columns}"
        )
        after = self.first_key
        while (page := self.run_query(cypher, after=after)[0])["id"]:
            yield page
            after = page["id"][-1]

    @torch.inference_mode()
    def run_model(self, model: torch.nn.Module, data: HeteroData) -> dict[str, torch.Tensor]:
        edges = data.edge_index_dict
        if self.is_sparse:
            edges = {edge_type: _build_adjacency(data, edge_type) for edge_type in edges}
        if len(self.categories) > 1:
            return model(data.x_dict, edges)
        [label] = data.node_types
        [edge_type] = data.edge_types
        return {label: model(data[label].x, edges[edge_type])}

    def write_property(self, name: str, keys: dict[str, list[Any]], outputs: dict[str, torch.Tensor]) -> None:
        for label, output in outputs.items():
            for start in range(0, len(output), WRITE_BATCH_SIZE):
                self.run_query(
                    f"UNWIND range(0, size($keys) - 1) AS i MATCH (n:{label} {{id: $keys[i]}}) "
                    f"SET n.{name} = $values[i]",
                    keys=keys[label][start : start + WRITE_BATCH_SIZE],
                    values=output[start : start + WRITE_BATCH_SIZE].tolist(),
                )


def _build_adjacency(data: HeteroData, edge_type: tuple[str, str, str]) -> torch.Tensor:
    """Return a CSR matrix that keeps parallel edges, since a mean must count each."""
    source, target = data[edge_type].edge_index
    size = data[edge_type[2]].num_nodes, data[edge_type[0]].num_nodes
    order = target.argsort(stable=True)
    return to_torch_csr_tensor(torch.stack([target[order], source[order]]), size=size, is_coalesced=True)


def store_graph(
    driver: neo4j.Driver, tables: GraphTables, *, is_empty: bool = False, **options: Any
) -> StoredGraph:
    """Create the key constraints and, unless `is_empty`, load `tables`."""
    categories = {
        label: {name: sorted(table[name].unique().tolist()) for name in table.columns.drop("id")}
        for label, table in tables.nodes.items()
    }
    has_integer_keys = all(table["id"].dtype.kind == "i" for table in tables.nodes.values())
    stored = StoredGraph(driver, categories, list(tables.edges), -1 if has_integer_keys else "", **options)
    ids = {}
    for label, table in tables.nodes.items():
        if not is_empty:
            values = ", ".join(f"{name}: ${name}[i]" for name in table.columns)
            create = (
                f"UNWIND range(0, size($id) - 1) AS i CREATE (n:{label} {{{values}}}) RETURN collect(id(n))"
            )
            node_ids = [
                stored.run_query(create, **rows.to_dict("list"))[0][0] for rows in _split_pages(table)
            ]
            ids[label] = pd.Series(np.concatenate(node_ids), table["id"])
        stored.run_query(f"CREATE CONSTRAINT FOR (n:{label}) REQUIRE n.id IS UNIQUE")
    for (source, type_, target), table in () if is_empty else tables.edges.items():
        endpoints = pd.DataFrame(
            {"a": ids[source][table["source"]].array, "b": ids[target][table["target"]].array}
        )
        for rows in _split_pages(endpoints):
            stored.run_query(
                "UNWIND range(0, size($a) - 1) AS i MATCH (a) WHERE id(a) = $a[i] "
                f"MATCH (b) WHERE id(b) = $b[i] CREATE (a)-[:{type_}]->(b)",
                **rows.to_dict("list"),
            )
    return stored


def _split_pages(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (table[start : start + PAGE_SIZE] for start in range(0, len(table), PAGE_SIZE))


def load_circuits(label: str, count: int) -> GraphTables:
    """Return the disjoint union of the EPFL circuits, repeated up to `count` nodes."""
    graphs = list(datasets.load_circuits().values())
    x = []
    edges = []
    start = 0
    while start < count:
        graph = graphs[len(x) % len(graphs)]
        x.append(graph.x.numpy())
        edges.append(graph.edge_index.numpy() + start)
        start += graph.num_nodes
    rows = np.concatenate(x)[:count]
    endpoints = np.concatenate(edges, axis=1)
    source, target = endpoints[:, (endpoints < count).all(axis=0)]
    kinds = np.array(["constant", "input", "gate", "output"])[rows[:, :4].argmax(axis=1)]
    nodes = pd.DataFrame({"id": np.arange(count), "kind": kinds, "inverted": rows[:, 4:].argmax(axis=1)})
    return GraphTables(
        {label: nodes}, {(label, "FEEDS", label): pd.DataFrame({"source": source, "target": target})}
    )


def load_pole() -> GraphTables:
    nodes = pd.read_csv(datasets.DATA_DIRECTORY / "pole" / "nodes.csv.gz", dtype=str).astype({"id": int})
    edges = pd.read_csv(datasets.DATA_DIRECTORY / "pole" / "relationships.csv.gz")
    if SCALE < 1:
        edges = edges.groupby("type").head(scale_count(10_000))
        nodes = nodes[nodes["id"].isin([*edges["source"], *edges["target"]])]
    labels = nodes.set_index("id")["label"]
    edge_types = [labels[edges["source"]].array, edges["type"], labels[edges["target"]].array]
    return GraphTables(
        {
            label: table.drop(columns="label").dropna(axis=1, how="all").fillna("none")
            for label, table in nodes.groupby("label")
        },
        dict(list(edges.groupby(edge_types))),
    )


def load_provenance(label: str, recording_count: int | None = None) -> GraphTables:
    """Return the distinct events of the `recording_count` largest recordings, in time order."""
    events = datasets.load_distinct_events()
    events = events[events["graph"].isin(events["graph"].value_counts().index[:recording_count])]
    events = events.sort_values("time", kind="stable")
    for end in ("source", "target"):
        events[end] = pd.factorize(events["graph"])[0].astype(str) + ("/" + events[end])
    endpoints = [
        events[[end, f"{end}_type"]].set_axis(["id", "kind"], axis=1) for end in ("source", "target")
    ]
    return GraphTables(
        {label: pd.concat(endpoints).drop_duplicates("id")}, {(label, "TOUCHED", label): events}
    )
