import json

import pytest
from click.testing import CliRunner

from gmv_graphdb.command import main

TABLE = """id,smiles,Active
a,C1CCC2CCCCC2C1,1
b,not a molecule,1
c,C1CCC(C1)C1CCCC1,0
d,CCO,1
e,OCC,1
"""


def run_command(*arguments):
    return CliRunner().invoke(main, ["blind-spots", *map(str, arguments)])


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "molecules.csv"
    path.write_text(TABLE)
    return path


def test_record_numbers_count_invalid_records(table_path, tmp_path):
    result = run_command(table_path, "--label", "active", "-o", tmp_path / "spots.json")
    assert "Best possible accuracy    75.00%" in result.stdout
    assert "record 3  C1CCC(C1)C1CCCC1  label 0" in result.stdout
    assert "record 2" in result.stderr
    report = json.loads((tmp_path / "spots.json").read_text())
    assert [[member["record"] for member in report[kind][0]] for kind in ("conflicts", "duplicates")] == [
        [1, 3],
        [4, 5],
    ]


def test_a_transform_removes_the_blind_spot(table_path):
    assert "100.00%" in run_command(table_path, "--label", "Active", "--transform", "closed-walks:6").stdout


def test_nodes_of_an_edge_list_keep_their_names(tmp_path):
    path = tmp_path / "path.csv"
    path.write_text("source,target\nann,bo\nbo,cy\n")
    result = run_command(path, "--level", "node", "--undirected")
    assert [line.split()[-1] for line in result.stdout.splitlines() if "record" in line] == ["ann", "cy"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--label", "logp"], "no column 'logp'"), (["--readout", "median"], "Choose from sum, mean, max")],
)
def test_invalid_options_name_the_cause(table_path, options, cause):
    result = run_command(table_path, *options)
    assert result.exit_code == 1
    assert cause in result.stderr


def test_an_input_is_never_overwritten(table_path):
    assert "also an input" in run_command(table_path, "-o", table_path).stderr
    assert table_path.read_text() == TABLE


def test_nci1_has_duplicates_with_other_labels_but_no_blind_spot(shared_data, tmp_path):
    run_command(shared_data / "tu" / "NCI1", "--label", "label", "-o", tmp_path / "spots.json")
    report = json.loads((tmp_path / "spots.json").read_text())
    assert (report["groups"], len(report["duplicates"])) == ([], 67)
    assert report["best_accuracy"] == (4110 - 7) / 4110
