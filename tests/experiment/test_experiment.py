import networkx as nx
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch_geometric.utils import to_networkx

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from gmv_graphdb.experiment import data, network, variants

SMALL_OPTIONS = ["--molecules", "30", "--views", "60", "--queries", "20", "--steps", "5"]


@pytest.fixture(scope="module")
def split():
    rng = np.random.default_rng(0)
    return data.split_graphs(data.generate_molecules(60, rng), rng, one_hot_codes=True)


@pytest.fixture
def run_command(neo4j_env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["experiment", *SMALL_OPTIONS, *map(str, arguments)])


def parse_exact_rows(result):
    assert result.exit_code == 0, result.output
    return [line.split() for line in result.stdout.splitlines() if line.startswith("exact")]


def test_random_molecules_are_connected_and_keep_their_valences():
    for molecule in data.generate_molecules(40, np.random.default_rng(1)):
        assert nx.is_connected(to_networkx(molecule, to_undirected=True))
        assert (molecule.edge_index[0].bincount() <= molecule.x @ torch.tensor([4.0, 3, 2, 2, 1])).all()


def test_exact_answers_are_exact_and_gvsel_finds_all_that_the_views_hold(db, split):
    torch.manual_seed(0)
    model = network.Network(split, "sage")
    network.train_model(model, None, split, steps=30)
    outcome = variants.run_experiment(
        db, model, None, split, variants.ExperimentConfig(views=300, queries=100)
    )
    exact = [row for row in outcome.rows if row.min_rounds is None]
    assert len(exact) == 6
    assert all(row.fidelity == 1 and row.error < 1e-4 for row in exact)
    gvsel_coverage, all_coverage, random_coverage = (
        outcome.get_row(name).coverage for name in ("GVInf", "GVInf-all", "GVInf-ran")
    )
    assert gvsel_coverage == all_coverage == outcome.get_row("GVInf-nomin").coverage > 2 * random_coverage
    assert (
        outcome.get_row("GVInf", 1).coverage
        == outcome.get_row("one counterpart", 1).coverage
        > gvsel_coverage
    )
    assert outcome.stats.outputs < outcome.stats.added_outputs == 300
    assert not [name for name in db.indexes() if name.startswith("experiment-")]


def test_the_command_prints_a_table_and_writes_a_plot(run_command, tmp_path):
    result = run_command("--conv", "gat", "--conv-arg", "heads=2", "--norm", "batch", "--min-rounds", "1")
    assert [row[1] for row in parse_exact_rows(result)][:5] == [
        "GVInf",
        "GVInf-all",
        "GVInf-ran",
        "GVInf-nomin",
        "local",
    ]
    assert "rounds >= 1" in result.stdout
    assert (tmp_path / "gmv-experiment.png").read_bytes().startswith(b"\x89PNG")


def test_a_users_model_runs_on_a_table_of_atoms(run_command, tmp_path):
    rows = [f"{'C' * size}O,{atom},{10.5 * atom}" for size in range(2, 12) for atom in range(size)]
    (tmp_path / "shifts.csv").write_text("\n".join(["SMILES,Atom Index,shift_ppm", *rows]))
    (tmp_path / "shift_net.py").write_text(
        "from torch_geometric.nn import GraphConv\n"
        "class Net(GraphConv):\n"
        "    def forward(self, x, edge_index):\n"
        "        return super().forward(x.float(), edge_index)\n"
    )
    options = ["--model", "shift_net.py:Net", "--arg", "in_channels=9", "--arg", "out_channels=1"]
    assert "--features" in run_command("shifts.csv", *options).stderr
    assert parse_exact_rows(run_command("shifts.csv", *options, "--features", "pyg", "--whole-graphs"))[0][
        2:4
    ] == [
        "100.0%",
        "100.0%",
    ]


def test_the_halves_of_a_single_graph_share_no_node():
    rng = np.random.default_rng(0)
    data_split = data.split_graphs(data.generate_molecules(1, rng), rng, one_hot_codes=True)
    nodes = sorted(data_split.public.nodes.tolist() + data_split.private.nodes.tolist())
    assert nodes == list(range(data_split.public.merged.num_nodes))


def test_wide_features_reach_the_model_unchanged_through_row_indices():
    graph = data.generate_molecules(1, np.random.default_rng(0))[0]
    graph.x = graph.x.repeat(1, 60)
    data_split = data.split_graphs([graph], np.random.default_rng(0), one_hot_codes=True)
    assert data_split.public.merged.x.dim() == 1
    assert torch.equal(network.Network(data_split).features(data_split.public.merged.x), graph.x)


@pytest.mark.parametrize("conv", ["gin", "GraphConv", "transformer"])
def test_any_layer_gives_a_score_for_each_class(split, conv):
    graph = split.public.graphs[0]
    model = network.Network(split, conv, norm="layer", head="mlp")
    assert model(graph.x, graph.edge_index).shape == (graph.num_nodes, split.class_count)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"conv": "gnc"}, "Unknown layer 'gnc'"),
        ({"conv": "cheb"}, "--conv-arg"),
        ({"norm": "nope"}, "Unknown norm"),
        ({"head": "nope"}, "none, linear, mlp"),
    ],
)
def test_an_unknown_part_of_the_model_names_the_cause(split, options, cause):
    with pytest.raises(gmv.Error, match=cause):
        network.Network(split, **options)


@pytest.mark.parametrize(
    ("options", "cause"), [(["--min-rounds", "7"], "Give 0 to 3"), (["--norm", "graph"], "whole graph")]
)
def test_an_option_that_is_invalid_for_the_model_names_the_cause(run_command, options, cause):
    assert cause in run_command(*options).stderr
