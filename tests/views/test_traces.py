import json

import pytest
from click.testing import CliRunner

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from tests.inference.cases import NodeModel, make_eval_model, make_graph
from tests.views.helpers import make_path


def run_traces_command(*arguments):
    return CliRunner().invoke(main, ["traces", *map(str, arguments)])


def read_json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_each_query_is_a_line_and_the_command_sums_them_by_variant(db, index_name, model, tmp_path):
    file = tmp_path / "runs" / "trace.jsonl"
    index = db.index(index_name, model, trace=file)
    (view,) = index.add(make_path("aaaaa")).views
    index.predict(make_path("aaaab"), min_rounds=1, k=5)
    for _ in range(2):
        index.predict(make_path("aaaab"))
    first, *others = read_json_lines(file)
    assert first["route"] == {"view_exact": 2, "view_approx": 1, "fallback": 2}
    assert (first["depth"], first["views"]) == ({"-1": 2, "1": 1, "2": 2}, [view])
    assert set(first["seconds"]) == {"colour", "lookup", "model", "write", "total"}
    exact, chosen = map(json.loads, run_traces_command(file.parent, "--json").stdout.splitlines())
    assert (exact["variant"], exact["queries"], exact["route"]["fallback"]) == ("all exact", 2, 6)
    assert exact["seconds"]["p50"] == pytest.approx(sum(line["seconds"]["total"] for line in others) / 2)
    assert chosen["variant"] == "gvsel k=5 min_rounds=1"
    assert "40.0%" in run_traces_command(file).stdout


class Wide(NodeModel):
    """Costly enough to be worth sharing."""

    def __init__(self):
        super().__init__()
        self.first, self.second = type(self.first)(2, 256), type(self.first)(256, 256)


def test_a_fallback_says_how_many_states_each_layer_reused(db, index_name, tmp_path):
    index = db.index(index_name, make_eval_model(Wide), trace=tmp_path / "trace", variant="mine")
    data = make_graph(12_000, 24_000)
    # Colours mark self-loops, which SAGE treats as any other edge.
    data.edge_index = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    index.predict(data)
    index.predict(data)
    line, cached_line = read_json_lines(tmp_path / "trace")
    assert (line["variant"], line["route"]) == ("mine", {"fallback": 12_000})
    distinct_count = len({colours[-1] for colours in index.colours(data)})
    reused_count = 12_000 - distinct_count
    assert line["layers"][-1] == {
        "module": "second (SAGEConv)",
        "rows": 12_000,
        "computed": distinct_count,
        "reused": reused_count,
    }
    assert line["reused"] >= reused_count > 0
    assert (cached_line["layers"], cached_line["reused"]) == ([], 0)


def test_a_truncated_line_is_skipped_and_another_file_is_refused(db, index_name, model, tmp_path):
    file = tmp_path / "trace.jsonl"
    db.index(index_name, model, trace=file).predict(make_path("ab"))
    file.write_text(file.read_text() + file.read_text()[:60])
    result = run_traces_command(file)
    assert (result.exit_code, "Skipped 1 line" in result.stderr) == (0, True)
    file.write_text("smiles,score\n")
    assert "Line 1 of" in run_traces_command(file).output
    assert "can't be read" in run_traces_command(tmp_path / "missing").output
    with pytest.raises(gmv.Error, match="can't be written"):
        db.index(index_name, model, trace=tmp_path)
