"""Every route compared with the eager model, on a part of every public data set."""

import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import to_hetero
from torch_geometric.utils import from_smiles

from scripts.benchmark import datasets
from scripts.benchmark.models import GINE, NodeModel, make_eval_model
from tests.inference.cases import get_routes

pytestmark = pytest.mark.usefixtures("shared_data")


def check_every_route(open_index, model, stored, other, names):
    def check_answer(answer, graphs):
        batch = Batch.from_data_list(graphs)
        with torch.no_grad():
            expected = model(*(batch[name] for name in names))
        known = answer.route != "unknown"
        torch.testing.assert_close(answer.output[known], expected[known], rtol=1e-4, atol=1e-4)
        assert answer.output[~known].isnan().all()
        return get_routes(answer)

    assert check_answer(open_index(model).predict(stored, remember=True), stored) == {"fallback"}
    assert check_answer(open_index(model).predict(stored + other), stored + other) <= {
        "view_exact",
        "fallback",
    }
    assert check_answer(open_index().predict(stored), stored) == {"view_exact"}
    assert check_answer(open_index().predict(other), other) <= {"view_exact", "unknown"}


def test_molecules(open_index, shared_data):

    graphs = []
    for path in sorted((shared_data / "molecules").iterdir()):
        table = pd.read_csv(path, nrows=60, names=["smiles"] if ".smi" in path.suffixes else None)
        graphs += [from_smiles(smiles) for smiles in [*table["smiles"], "C", "[Na+].[Cl-]"]]
    check_every_route(
        open_index,
        make_eval_model(GINE, 3, 16),
        graphs[::2],
        graphs[1::2],
        ("x", "edge_index", "edge_attr", "batch"),
    )


@pytest.mark.parametrize(
    ("conv", "read"),
    [
        ("gcn", lambda: [datasets.load_circuit(name) for name in ("adder", "i2c", "router", "sin")]),
        ("sage", lambda: datasets.load_provenance()[:8]),
        ("gat", lambda: datasets.load_tu_dataset("MUTAG")),
        ("gcn", lambda: datasets.load_tu_dataset("NCI1")[:200]),
        ("gcn", lambda: [datasets.load_cora(), datasets.load_cora().subgraph(torch.arange(900))]),
    ],
    ids=["circuits", "provenance", "MUTAG", "NCI1", "Cora"],
)
def test_node_outputs(open_index, conv, read):
    graphs = read()
    model = make_eval_model(NodeModel, conv, graphs[0].num_features, 8, 2)
    check_every_route(open_index, model, graphs[::2], graphs[1::2], ("x", "edge_index"))


def test_pole(open_index):
    data = datasets.load_pole()
    model = to_hetero(NodeModel("sage", len(data.node_types), 8, 1), data.metadata()).eval()
    with torch.no_grad():
        expected = model(data.x_dict, data.edge_index_dict)
    for answer in (open_index(model).predict(data, remember=True), open_index().predict(data)):
        torch.testing.assert_close(answer.output, expected, rtol=1e-4, atol=1e-4)
