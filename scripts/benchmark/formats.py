"""Each file format through `gmv.read`, compared with its usual reader. Both return PyG graphs."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch
from rdkit import Chem
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.datasets import TUDataset
from torch_geometric.utils import from_networkx, from_rdmol, from_smiles

import gmv_graphdb as gmv
from gmv_graphdb.files.graphs.aiger import parse_aiger
from scripts.benchmark import datasets
from scripts.benchmark.datasets import DATA_DIRECTORY
from scripts.benchmark.harness import SCALE, measure_seconds, record_speedup, run_suite, scale_count

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="gmv-benchmark-")
WORK_DIRECTORY = Path(TEMPORARY_DIRECTORY.name)


def compare_readers(
    label: str,
    baseline: str,
    read_baseline: Callable[[Path], list],
    path: Path,
    repeat: int = 1,
    **options: object,
) -> None:
    """Check that `read_baseline` and `gmv.read` find equally many edges in `path`, then time both."""
    readers = [partial(read_baseline, path), lambda: list(gmv.read(path, **options))]
    expected_count, edge_count = (sum(graph.num_edges for graph in read()) for read in readers)
    assert edge_count == expected_count, f"{label}: read {edge_count} edges, expected {expected_count}"
    baseline_seconds, seconds = (measure_seconds(read, scale_count(repeat)) for read in readers)
    record_speedup(label, baseline_seconds, seconds, baseline=baseline, note=f"{edge_count:,} edges")


def benchmark_molecules() -> None:
    table = pd.read_csv(DATA_DIRECTORY / "molecules" / "lipophilicity.csv", nrows=scale_count(2_000))
    path = WORK_DIRECTORY / "molecules"
    table.to_csv(path.with_suffix(".csv"), index=False)
    table.to_parquet(path.with_suffix(".parquet"))
    with Chem.SDWriter(path.with_suffix(".sdf")) as writer:
        for name, _, smiles in table.itertuples(index=False):
            molecule = Chem.MolFromSmiles(smiles)
            molecule.SetProp("id", name)
            writer.write(molecule)
    readers = {
        "CSV": lambda path: list(map(from_smiles, pd.read_csv(path)["smiles"])),
        "Parquet": lambda path: list(map(from_smiles, pd.read_parquet(path)["smiles"])),
        "SDF": lambda path: list(map(from_rdmol, Chem.SDMolSupplier(path))),
    }
    for name, read in readers.items():
        baseline = "RDKit, `from_rdmol`" if name == "SDF" else "pandas, `from_smiles`"
        compare_readers(
            f"Molecules, {name}", baseline, read, path.with_suffix(f".{name.lower()}"), features="pyg"
        )


def read_aiger(path: Path) -> list[Data]:
    """Read `path` with the decoding loop of the AIGER specification, as circuit-learning scripts do."""
    with path.open("rb") as file:
        kind, *counts = file.readline().split()
        _, inputs, _, outputs, gates = map(int, counts)
        lines = [int(file.readline()) for _ in range(outputs + (inputs if kind == b"aag" else 0))]
        if kind == b"aag":
            literals = np.loadtxt(file, np.int64, max_rows=gates)[:, 1:].ravel().tolist()
        else:
            literals = []
            body = iter(file.read())
            for literal in range(2 * inputs + 2, 2 * (inputs + gates) + 2, 2):
                for _ in range(2):
                    shift = 0
                    while (byte := next(body)) & 128:
                        literal -= (byte & 127) << shift
                        shift += 7
                    literal -= byte << shift
                    literals.append(literal)
    signals = torch.tensor(literals + lines[-outputs:])
    kinds = torch.arange(4).repeat_interleave(torch.tensor([1, inputs, gates, outputs]))
    targets = torch.arange(len(kinds)).repeat_interleave(torch.tensor([0, 0, 2, 1])[kinds])
    x = torch.cat([torch.eye(4)[kinds], torch.eye(3)[targets.bincount(signals & 1).long()]], dim=1)
    return [Data(x, torch.stack([signals >> 1, targets]))]


def benchmark_aiger() -> None:
    path = DATA_DIRECTORY / "circuits" / ("hyp.aig" if SCALE == 1 else "adder.aig")
    compare_readers("AIGER, binary", "a Python loop", read_aiger, path, repeat=3)
    circuit = parse_aiger(path.read_bytes())
    text_path = WORK_DIRECTORY / "circuit.aag"
    with text_path.open("w") as file:
        file.write(path.read_bytes().split(b"\n")[0].decode().replace("aig", "aag") + "\n")
        for section in (circuit.inputs, circuit.outputs, circuit.gates):
            np.savetxt(file, section, "%d")
    compare_readers("AIGER, text", "`np.loadtxt`", read_aiger, text_path, repeat=3)


def benchmark_events() -> None:
    path = DATA_DIRECTORY / "provenance" / "sysmon_events.csv.gz"
    options = {"node_types": datasets.PROVENANCE_TYPES, "edge_types": [], "distinct_edges": True}
    compare_readers("Event log", "pandas", lambda _: datasets.load_provenance(), path, **options)


def read_edge_list(path: Path) -> list[Data]:
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, sep="\t")
    indices, ids = pd.factorize(table.to_numpy().ravel())
    return [Data(torch.ones(len(ids), 1), torch.from_numpy(indices.reshape(-1, 2).T.copy()))]


def benchmark_edges() -> None:
    edges = np.random.default_rng(0).integers(0, scale_count(200_000), (scale_count(1_000_000), 2))
    table = pd.DataFrame(edges, columns=["src", "dst"])
    text_path = WORK_DIRECTORY / "edges.txt"
    table.to_csv(text_path, sep="\t", index=False)
    compare_readers("Integer edge list, text", "pandas", read_edge_list, text_path, repeat=2)
    parquet_path = WORK_DIRECTORY / "edges.parquet"
    table.to_parquet(parquet_path)
    compare_readers("Integer edge list, Parquet", "pandas", read_edge_list, parquet_path, repeat=2)


def benchmark_hetero() -> None:
    compare_readers(
        "Node and edge tables, as `HeteroData`",
        "pandas",
        lambda _: [datasets.load_pole()],
        DATA_DIRECTORY / "pole" / "relationships.csv.gz",
        repeat=3,
        node_table=DATA_DIRECTORY / "pole" / "nodes.csv.gz",
        node_columns=[],
        hetero=True,
        undirected=True,
    )


def read_graphml(path: Path) -> list[Data]:
    return [from_networkx(nx.read_graphml(path), "all")]


def benchmark_graphml() -> None:
    circuit = datasets.load_circuit("arbiter" if SCALE == 1 else "adder")
    graph = nx.DiGraph(circuit.edge_index.T.tolist())
    nx.set_node_attributes(graph, dict(enumerate(circuit.x.argmax(1).tolist())), "value")
    path = WORK_DIRECTORY / "circuit.graphml"
    nx.write_graphml(graph, path)
    compare_readers("GraphML", "networkx, `from_networkx`", read_graphml, path, repeat=2)


def read_tu_dataset(raw_directory: Path) -> list[Data]:
    shutil.rmtree(raw_directory.with_name("processed"), ignore_errors=True)
    return list(TUDataset(str(WORK_DIRECTORY), "NCI1"))


def benchmark_tu() -> None:
    raw_directory = WORK_DIRECTORY / "NCI1" / "raw"
    raw_directory.mkdir(parents=True)
    for path in (DATA_DIRECTORY / "tu" / "NCI1").iterdir():
        table = pd.read_csv(path, header=None)
        table.to_csv(raw_directory / path.name.removesuffix(".gz"), header=False, index=False)
    compare_readers("TU directory", "`TUDataset`", read_tu_dataset, raw_directory, node_types="1..37")


def benchmark_npz() -> None:
    path = DATA_DIRECTORY / "citation" / "cora.npz"
    compare_readers("NumPy archive", "`np.load`", lambda _: [datasets.load_cora()], path, repeat=5)


def read_in_memory_dataset(path: Path) -> list[Data]:
    dataset = InMemoryDataset()
    dataset.load(str(path))
    return list(dataset)


def benchmark_saved() -> None:
    graphs = [graph.clone() for graph in datasets.load_tu_dataset("NCI1")[: scale_count(2_000, minimum=2)]]
    path = WORK_DIRECTORY / "list.pt"
    torch.save(graphs, path)
    load_unsafely = partial(torch.load, weights_only=False)
    compare_readers("Saved list of graphs", "`torch.load`, which may run code", load_unsafely, path)
    path = WORK_DIRECTORY / "data.pt"
    InMemoryDataset.save(graphs, str(path))
    compare_readers(
        "Saved `InMemoryDataset`", "`InMemoryDataset.load`", read_in_memory_dataset, path, repeat=3
    )


if __name__ == "__main__":
    with TEMPORARY_DIRECTORY:
        run_suite(
            headline=[
                benchmark_molecules,
                benchmark_aiger,
                benchmark_events,
                benchmark_edges,
                benchmark_hetero,
                benchmark_graphml,
                benchmark_tu,
                benchmark_npz,
                benchmark_saved,
            ]
        )
