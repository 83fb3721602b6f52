"""Load the benchmarks' public data from the directory `GMV_DATA`, by default `../shared/data`."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import platformdirs
import torch
from torch.nn.functional import one_hot
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.transforms import ToUndirected

import gmv_graphdb as gmv

DATA_DIRECTORY = Path(os.environ.get("GMV_DATA", Path(__file__).resolve().parents[3] / "shared" / "data"))
CACHE_DIRECTORY = platformdirs.user_cache_path("gmv-graphdb") / "benchmark"

MOLECULE_FILES = {
    "moses_50k": "moses_test_50k.smi.gz",
    "moses_200k": "moses_train_200k.smi.gz",
    "quinazolines": "quinazolines_100k.smi.gz",
    "enamine": "enamine_50k.csv.gz",
    "bbbp": "bbbp.csv",
    "esol": "esol.csv",
    "lipophilicity": "lipophilicity.csv",
}
PROVENANCE_TYPES = ["dns", "file", "module", "pipe", "process", "registry", "socket"]


def load_smiles(name: str) -> list[str]:
    path = DATA_DIRECTORY / "molecules" / MOLECULE_FILES[name]
    table = pd.read_csv(path, names=["smiles"]) if ".smi" in path.suffixes else pd.read_csv(path)
    return table["smiles"].tolist()


def load_molecules(name: str, limit: int | None = None) -> list[Data]:
    """Return the first `limit` valid molecules of the data set `name`, with `from_smiles` features."""
    arrays = load_molecule_arrays(name)
    nodes, edges = arrays["nodes"][:limit].tolist(), arrays["edges"][:limit].tolist()
    x = torch.from_numpy(arrays["x"][: sum(nodes)]).long().split(nodes)
    edge_index = torch.from_numpy(arrays["edge_index"][:, : sum(edges)]).long().split(edges, dim=1)
    edge_attr = torch.from_numpy(arrays["edge_attr"][: sum(edges)]).long().split(edges)
    return [Data(*parts) for parts in zip(x, edge_index, edge_attr, strict=True)]


def load_molecule_batches(name: str, size: int, limit: int | None = None) -> list[Batch]:
    graphs = load_molecules(name, limit)
    return [Batch.from_data_list(graphs[start : start + size]) for start in range(0, len(graphs), size)]


def load_molecule_arrays(name: str) -> dict[str, np.ndarray]:
    """Return the concatenated features of the data set `name`, which are cached on disk."""
    path = CACHE_DIRECTORY / f"{name}.npz"
    if not path.exists():
        graphs = list(gmv.read(DATA_DIRECTORY / "molecules" / MOLECULE_FILES[name], features="pyg"))
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(
            temporary_path,
            x=torch.cat([graph.x for graph in graphs]).short().numpy(),
            edge_index=torch.cat([graph.edge_index for graph in graphs], dim=1).short().numpy(),
            edge_attr=torch.cat([graph.edge_attr for graph in graphs]).short().numpy(),
            nodes=[graph.num_nodes for graph in graphs],
            edges=[graph.num_edges for graph in graphs],
        )
        temporary_path.replace(path)
    return dict(np.load(path))


def load_circuits() -> dict[str, Data]:
    return {
        path.stem: load_circuit(path.stem) for path in sorted((DATA_DIRECTORY / "circuits").glob("*.aig"))
    }


def load_circuit(name: str) -> Data:
    """Return the EPFL circuit `name`, with edges directed from inputs to outputs.

    Features, both one-hot: the node's kind (constant, input, gate, output) and its number of inverted inputs.
    """
    with (DATA_DIRECTORY / "circuits" / f"{name}.aig").open("rb") as file:
        _, inputs, _, outputs, gates = map(int, file.readline().split()[1:6])
        output_literals = np.array([int(file.readline()) for _ in range(outputs)])
        body = np.frombuffer(file.read(), np.uint8)
    # Each gate is two differences between literals, in groups of seven bits.
    ends = np.flatnonzero(body < 128)[: 2 * gates] + 1
    starts = np.r_[0, ends[:-1]]
    shifts = 7 * (np.arange(ends[-1]) - np.repeat(starts, ends - starts))
    deltas = np.add.reduceat((body[: ends[-1]] & 127).astype(np.int64) << shifts, starts).reshape(gates, 2)
    gate = 1 + inputs + np.arange(gates)
    literals = np.r_[(2 * gate[:, None] - deltas.cumsum(1)).ravel(), output_literals]
    targets = np.r_[gate.repeat(2), 1 + inputs + gates + np.arange(outputs)]
    kind = torch.from_numpy(np.repeat(np.arange(4), [1, inputs, gates, outputs]))
    inverted = torch.from_numpy(np.bincount(targets, literals & 1)).long()
    x = torch.cat([one_hot(kind, 4), one_hot(inverted, 3)], dim=1).float()
    return Data(x, torch.from_numpy(np.stack([literals >> 1, targets])))


def load_distinct_events() -> pd.DataFrame:
    """Return the Sysmon events, without repeats of a (source, relation, target) within a recording."""
    events = pd.read_csv(DATA_DIRECTORY / "provenance" / "sysmon_events.csv.gz", dtype=str)
    return events.drop_duplicates(["graph", "source", "relation", "target"])


def load_provenance(both_ways: bool = False) -> list[Data]:
    """Return a graph for each Sysmon recording, with one-hot node types and distinct events as edges."""
    graphs = []
    for _, edges in load_distinct_events().groupby("graph"):
        ends, ids = pd.factorize(pd.concat([edges["source"], edges["target"]]))
        types = np.empty(len(ids), np.int64)
        types[ends] = pd.Index(PROVENANCE_TYPES).get_indexer([*edges["source_type"], *edges["target_type"]])
        edge_index = torch.tensor(ends.reshape(2, -1))
        if both_ways:
            edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
        graphs.append(Data(one_hot(torch.from_numpy(types), len(PROVENANCE_TYPES)).float(), edge_index))
    return graphs


def load_pole() -> HeteroData:
    """Return the POLE crime graph after `ToUndirected`. A node's only feature is its label, one-hot."""
    nodes = pd.read_csv(DATA_DIRECTORY / "pole" / "nodes.csv.gz", usecols=["id", "label"], index_col="id")
    nodes["row"] = nodes.groupby("label").cumcount()
    edges = pd.read_csv(DATA_DIRECTORY / "pole" / "relationships.csv.gz")
    edges = edges.join(nodes.add_prefix("source_"), on="source").join(
        nodes.add_prefix("target_"), on="target"
    )
    data, counts = HeteroData(), nodes.groupby("label").size()
    for code, (label, count) in enumerate(counts.items()):
        data[label].x = one_hot(torch.full((count,), code), len(counts)).float()
    for edge_type, group in edges.groupby(["source_label", "type", "target_label"]):
        data[edge_type].edge_index = torch.tensor(
            group[["source_row", "target_row"]].to_numpy().T
        ).contiguous()
    return ToUndirected()(data)


def load_cora() -> Data:
    data = Data(
        **{
            name: torch.from_numpy(array)
            for name, array in np.load(DATA_DIRECTORY / "citation/cora.npz").items()
        }
    )
    data.x = data.x.float()
    return data


def load_tu_dataset(name: str) -> list[Data]:
    """Return the graphs of "MUTAG" or "NCI1", with one-hot node labels and a class `y`."""

    def read_table(suffix: str) -> torch.Tensor:
        path = next((DATA_DIRECTORY / "tu" / name).glob(f"{name}_{suffix}.txt*"))
        return torch.tensor(pd.read_csv(path, header=None).to_numpy()).squeeze(1)

    batch = read_table("graph_indicator") - 1
    edges = read_table("A") - 1
    x = one_hot(read_table("node_labels").unique(return_inverse=True)[1]).float()
    y = read_table("graph_labels").unique(return_inverse=True)[1]
    node_counts = batch.bincount()
    edge_batch = batch[edges[:, 0]]
    local = (edges - (node_counts.cumsum(0) - node_counts)[edge_batch, None])[edge_batch.argsort(stable=True)]
    parts = zip(
        x.split(node_counts.tolist()),
        local.split(edge_batch.bincount(minlength=len(y)).tolist()),
        y,
        strict=True,
    )
    return [Data(rows, ends.t().contiguous(), y=label[None]) for rows, ends, label in parts]
