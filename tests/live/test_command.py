import pytest
import torch
from click.testing import CliRunner

from gmv_graphdb.command import main
from tests.live.helpers import Net, assert_close, run_eager

MODEL = ["--model", "tests.live.helpers:Net", "--arg", "width=3"]


@pytest.fixture
def run_write(sandbox, neo4j_env, index_name, tmp_path):
    sandbox.create_accounts([{"id": 1, "tier": "gold", "ok": True}, {"id": 2, "tier": "tin"}], [(1, 2)])
    torch.save(Net(width=3, seed=5).state_dict(), tmp_path / "net.pt")
    defaults = ["write", "risk", "--index", index_name, *MODEL, "--weights", str(tmp_path / "net.pt")]
    return lambda *options: CliRunner().invoke(main, [*defaults, *options])


def test_options_or_a_function_describe_the_graph(sandbox, run_write, tmp_path):
    options = {"features": ["tier", "ok"], "categories": {"tier": ["gold", "tin"]}, "defaults": {"ok": False}}
    result = run_write(
        *f"--label {sandbox.account} --key id --feature tier=gold|tin --feature ok --default ok=false".split()
    )
    assert result.output == "Set risk on 2 nodes.\n"
    expected = run_eager(Net(width=3, seed=5), sandbox.declare_graph(**options).to_data())
    assert_close([sandbox.read_values("risk")[key] for key in (1, 2)], expected)

    (tmp_path / "job.py").write_text(
        f"def graph(db):\n    return db.graph([{sandbox.account!r}], key='id', **{options})"
    )
    assert run_write("--graph", f"{tmp_path / 'job.py'}:graph").output == "Set risk on 0 nodes.\n"


def test_bad_input_gives_a_message_and_no_traceback(sandbox, run_write):
    result = run_write("--label", sandbox.account, "--key", "id", "--feature", "tier")
    assert result.exit_code == 1
    assert result.output.startswith("Error: The feature 'tier' is the text 'gold'")
    assert "Give --label and --key" in run_write().output


@pytest.mark.parametrize(
    "options", ["--watch", "--marker Stale", "--watch --marker Stale --timestamp edited"]
)
def test_watching_needs_exactly_one_feed(sandbox, run_write, options):
    result = run_write("--label", sandbox.account, "--key", "id", *options.split())
    assert result.exit_code == 2
    assert "--watch needs either --marker or --timestamp" in result.output
