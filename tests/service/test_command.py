import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from click.testing import CliRunner

from gmv_graphdb.command import main
from tests.service.harness import JSON_HEADERS, MODELS, Client, wait_until

TOKEN = "0123456789abcdef"
MODEL = ["--model", f"{MODELS}:identity"]
BLOCKING_MODEL = """
import pathlib, time, torch

class Net(torch.nn.Module):
    def forward(self, x):
        gate = pathlib.Path(__file__).with_name("gate")
        if gate.exists():
            gate.write_text("entered")
        while gate.exists():
            time.sleep(0.01)
        return x * 2
"""


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        ([], None, "Give --model, --index or both"),
        ([*MODEL, "--remember"], None, "--remember needs"),
        ([*MODEL, "--label", "Account"], None, "Give --label and --key"),
        ([*MODEL, "--host", "0.0.0.0"], None, "not a loopback address"),
        ([*MODEL, "--host", ""], None, "not a loopback address"),
        ([*MODEL, "--token-file", "missing.txt"], None, "Cannot read --token-file"),
        (MODEL, "", "at least 16"),
        (MODEL, "s3cret", "at least 16"),
        (MODEL, None, "Cannot listen"),
    ],
)
def test_invalid_options_are_refused(arguments, token, message):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = str(occupied.getsockname()[1])
        result = CliRunner().invoke(
            main, ["serve", "--port", port, *arguments], env={"GMV_SERVE_TOKEN": token}
        )
    assert result.exit_code != 0
    assert message in result.output
    assert "s3cret" not in result.output


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_finishes_the_requests_in_progress_and_leaves_no_process(tmp_path):
    (tmp_path / "net.py").write_text(BLOCKING_MODEL)
    (tmp_path / "token").write_text(TOKEN + "\n")
    gate = tmp_path / "gate"
    options = [
        "--model",
        f"{tmp_path / 'net.py'}:Net",
        "--token-file",
        tmp_path / "token",
        "--features",
        "pyg",
    ]
    command = [sys.executable, "-m", "gmv_graphdb", "serve", "--port", "0", "-j", "1", *options]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor() as executor,
    ):
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening on http://127.0.0.1:")
            client = Client(int(line.rpartition(":")[2]))
            children = psutil.Process(process.pid).children()
            assert client.post({"smiles": "C"})[0] == 401
            gate.touch()
            headers = JSON_HEADERS | {"Authorization": f"Bearer {TOKEN}"}
            future = executor.submit(client.post, {"graphs": {"x": [[0.5], [1.5]]}}, headers)
            wait_until(gate.read_text)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(client.port))
            gate.unlink()
            assert future.result()[1]["results"][0]["output"] == [[1], [3]]
            assert process.wait(60) == 0
            assert process.stderr.read() == ""
        finally:
            process.kill()
    assert children
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
