import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from gmv_graphdb.command import main
from gmv_graphdb.files.records import ReadOptions
from gmv_graphdb.pipeline.profile import sampling

SAGE = ["--model", "torch_geometric.nn:GraphSAGE", "--arg", "hidden_channels=64", "--arg", "num_layers=2"]


def run_profile(*arguments):
    return CliRunner().invoke(main, ["profile", *map(str, arguments)])


def parse_distinct_counts(output):
    return [int(count) for count in re.findall(r"^\d+ +(\d+) ", output, re.MULTILINE)]


@pytest.fixture
def paths(tmp_path):
    """Forty directed paths of 100 nodes."""
    rows = (f"{graph},{node},{node + 1}\n" for graph in range(40) for node in range(99))
    (tmp_path / "paths.csv").write_text("graph,source,target\n" + "".join(rows))
    return tmp_path / "paths.csv"


def test_distinct_neighbourhoods_are_counted_at_each_depth(paths):
    output = run_profile(paths, "--rounds", 3).output
    assert parse_distinct_counts(output) == [1, 2, 3, 4] and "projected" not in output
    assert parse_distinct_counts(run_profile(paths, "--rounds", 2, "--direction", "both").output) == [1, 3, 5]


def test_a_sample_is_projected_to_the_whole(paths):
    output = run_profile(paths, "--rounds", 1, "--sample", 4).output
    assert "in 40 graphs (projected)" in output and re.search(r"^1 +2 +0.50% +0.05%", output, re.MULTILINE)


def test_a_sorted_library_is_sampled_throughout(tmp_path):
    (tmp_path / "a.smi").write_text("C\n" * 3000 + "CC\n" * 3000 + "not-a-molecule\n" * 3000)
    drawn = sampling.draw_sample([tmp_path / "a.smi"], ReadOptions(features="pyg"), 600)
    assert sum(graph.num_nodes == 2 for graph in drawn.graphs) / len(drawn.graphs) == pytest.approx(
        0.5, abs=0.1
    )
    assert drawn.record_count == 9000 and drawn.graph_count == pytest.approx(6000, rel=0.1)


def test_a_very_long_file_is_read_in_part_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_RECORDS", 100)
    (tmp_path / "a.smi").write_text("CCO\n" * 5000)
    output = run_profile(tmp_path / "a.smi", "--sample", 10).output
    assert "the first 2,048 records" in output and "--total" in output


def test_graphs_with_other_types_are_counted_together(tmp_path):
    (tmp_path / "log.csv").write_text("graph,source,source_type,target,target_type\ng,1,a,2,b\nh,1,a,2,c\n")
    assert parse_distinct_counts(run_profile(tmp_path / "log.csv", "--hetero", "--rounds", 1).output) == [
        3,
        3,
    ]


@pytest.mark.parametrize("options", [[], ["--sample", 1], ["--sample", 30, "--total", 10**6, "-j", 2]])
def test_model_sets_the_depth_and_gets_an_estimate(paths, options):
    output = run_profile(paths, *SAGE, "--arg", "in_channels=1", *options).output
    assert parse_distinct_counts(output) == [1, 2, 3]
    assert re.search(r"Expected time of `gmv predict`: [\d,]+\.\d", output)
    assert re.search(r"Expected speed-up: [\d,]+\.\dx", output)


def test_missing_certificate_is_reported(tmp_path):
    (tmp_path / "a.smi").write_text("CCO\nCCCN\n" * 200)
    model = f"{Path(__file__).with_name('scoring_models.py')}:Random"
    assert "random numbers" in run_profile(tmp_path / "a.smi", "--features", "pyg", "--model", model).stdout


def test_invalid_input_gets_a_message(paths, tmp_path):
    (tmp_path / "a.smi").write_text("C1\n")
    for arguments, cause in [
        ([paths, *SAGE, "--arg", "in_channels=7"], "width"),
        ([tmp_path / "a.smi"], "No graph could be read"),
        ([tmp_path / "a.smi", *SAGE], "--features"),
        ([tmp_path / "gone.aig"], "no file"),
    ]:
        result = run_profile(*arguments)
        assert result.exit_code == 1 and cause in result.output
