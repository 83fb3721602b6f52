"""Passwords stay secret, and data is never run."""

import ast
import logging
import re
from pathlib import Path

from click.testing import CliRunner

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from tests.faults.jobs import Write

MODEL = """
import torch
from torch_geometric.nn import global_add_pool

class Sum(torch.nn.Module):
    def forward(self, x, edge_index, batch):
        return global_add_pool(x.float(), batch)
"""
UNSAFE_CALL = re.compile(
    r"^(eval|exec|(\w*pickle|marshal|joblib)\.(loads?|Unpickler)|\w+\.read_pickle|yaml\.(unsafe_)?load)\("
    r"|allow_pickle=True|shell=True|^torch\.load\((?!.*weights_only=True)"
)


def test_the_password_is_in_no_repr_log_trace_report_or_output(neo4j_env, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "neo4j")
    monkeypatch.chdir(tmp_path)
    with gmv.connect() as db:
        job = Write(db)
        index = db.index(job.name, job.model, trace="trace.jsonl")
        objects = [db, db.connection, db.connection.address, index, vars(db), vars(index)]
        objects += [index.add(job.graphs[:2]), index.predict(job.graphs[:3]), index.stats(), index.report()]
        objects += [index.history("days"), job.live]
    Path("sum_model.py").write_text(MODEL)
    Path("in.smi").write_text("CCO\nCCN\n")
    arguments = (
        "predict in.smi --features pyg --model sum_model.py:Sum -o out.csv --report report.html --jobs 1"
    )
    result = CliRunner().invoke(main, [*arguments.split(), "--index", job.name], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    files = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir() if path.is_file()}
    assert {"trace.jsonl", "report.html", "out.csv"} <= set(files) and "LOGON" in caplog.text
    texts = files | {"reprs": repr(objects), "log": caplog.text, "output": result.output}
    assert [name for name, text in texts.items() if neo4j_env["NEO4J_PASSWORD"] in text] == []


def find_unsafe_calls(source):
    calls = [ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return [call for call in calls if UNSAFE_CALL.search(call)]


def test_no_code_unpickles_or_evaluates_data():
    assert len(find_unsafe_calls("pickle.loads(a); torch.load(b); np.load(c, allow_pickle=True)")) == 3
    found = [
        (path.name, call.partition("(")[0])
        for path in Path(gmv.__file__).parent.rglob("*.py")
        for call in find_unsafe_calls(path.read_text(encoding="utf-8"))
    ]
    assert sorted(found) == [
        ("executors.py", "pickle.loads"),  # what our own workers send each other
        ("sampling.py", "pickle.loads"),  # the same transfer within one process, to time it
        ("user_code.py", "exec"),  # the Python file that the user names as a model
    ]
