"""`gmv serve` compared with `baseline_server.py`: GINE 5x300, and clients that send one molecule at a time.

The baseline has a process of one thread for each core, with the clients divided evenly among them. Its rate
does not depend on what it has seen, so it runs on a sample. `gmv serve` has its default options, and its
outputs for that sample are checked against the baseline's. The load generator runs on the same cores.
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from gmv_graphdb.pipeline.executors import count_cores
from scripts.benchmark import datasets
from scripts.benchmark.harness import record_speedup, record_value, run_suite, scale_count
from scripts.benchmark.http_load import LoadResult, send_requests
from scripts.benchmark.models import GINE, make_eval_model
from scripts.benchmark.results import ROOT

CLIENT_COUNT = 32
WARM_UP_COUNT = 128
BASELINE = "FastAPI and PyG"
STARTUP_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    ports: list[int]
    roots: list[psutil.Process]

    def list_processes(self) -> list[psutil.Process]:
        return [process for root in self.roots for process in (root, *root.children(recursive=True))]

    def measure_cpu_seconds(self) -> float:
        return sum(process.cpu_times().user + process.cpu_times().system for process in self.list_processes())

    def send_molecules(self, molecules: Sequence[str], client_count: int = CLIENT_COUNT) -> "Measurement":
        before = self.measure_cpu_seconds()
        load = send_requests(self.ports, [{"smiles": [smiles]} for smiles in molecules], client_count)
        return Measurement(load, (self.measure_cpu_seconds() - before) / len(molecules))


@dataclass(frozen=True)
class Measurement:
    load: LoadResult
    cpu_seconds: float  # Of the server's processes, for each request.

    @property
    def seconds(self) -> float:
        """The wall time for each request."""
        return self.load.seconds / len(self.load.bodies)

    def parse_outputs(self) -> np.ndarray:
        return np.array([json.loads(body)["results"][0]["output"] for body in self.load.bodies], np.float64)


@contextmanager
def run_server(is_baseline: bool) -> Iterator[Server]:
    with ExitStack() as stack:
        weights = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "gine.pt")
        torch.save(make_eval_model(GINE).state_dict(), weights)
        environment = {name: value for name, value in os.environ.items() if name != "GMV_SERVE_TOKEN"}
        if is_baseline:
            environment |= {"WEIGHTS": weights, "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
            arguments = ["uvicorn", "scripts.benchmark.baseline_server:app", "--log-level", "warning"]
        else:
            arguments = ["gmv_graphdb", "serve", "--model", "scripts.benchmark.models:GINE"]
            arguments += ["--weights", weights, "--features", "pyg"]
        ports = reserve_ports(count_cores() if is_baseline else 1)
        processes = []
        for port in ports:
            command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment)))
            stack.callback(processes[-1].terminate)
        for process, port in zip(processes, ports, strict=True):
            wait_for_port(process, port)
        server = Server(ports, [psutil.Process(process.pid) for process in processes])
        server.send_molecules(datasets.load_smiles("lipophilicity")[:WARM_UP_COUNT])
        yield server


def reserve_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def wait_for_port(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start: {process.args}")


def sample_molecules(dataset: str, count: int) -> list[str]:
    """Return distinct molecules in random order: neighbours in the file are more alike than requests are."""
    return random.Random(0).sample(sorted(set(datasets.load_smiles(dataset))), count)


def record_comparison(label: str, baseline: Measurement, candidate: Measurement) -> None:
    note = (
        f"{1 / candidate.seconds:,.0f} and {1 / baseline.seconds:,.0f} requests/s; "
        f"{1e3 * candidate.cpu_seconds:.2f} and {1e3 * baseline.cpu_seconds:.2f} ms of server CPU each"
    )
    record_speedup(
        f"{label}: time per request", baseline.seconds, candidate.seconds, baseline=BASELINE, note=note
    )
    baseline_p99, p99 = (float(np.quantile(entry.load.latencies, 0.99)) for entry in (baseline, candidate))
    record_speedup(f"{label}: p99 latency", baseline_p99, p99, baseline=BASELINE)


def benchmark_throughput() -> None:
    molecules = sample_molecules("moses_50k", scale_count(10_000, minimum=200))
    sample = molecules[: len(molecules) // 5]
    lone_sample = sample_molecules("enamine", scale_count(300, minimum=50))
    with run_server(is_baseline=True) as server:
        baseline = server.send_molecules(sample)
        lone_baseline = server.send_molecules(lone_sample, client_count=1)
    with run_server(is_baseline=False) as server:
        new = server.send_molecules(molecules)
        repeated = server.send_molecules(molecules * 3)
        lone = server.send_molecules(lone_sample, client_count=1)
    for measurement, expected in ((new, baseline), (repeated, baseline), (lone, lone_baseline)):
        outputs = expected.parse_outputs()
        np.testing.assert_allclose(measurement.parse_outputs()[: len(outputs)], outputs, rtol=1e-3, atol=1e-4)
    record_comparison(f"HTTP, {CLIENT_COUNT} clients, new molecules", baseline, new)
    record_comparison(f"HTTP, {CLIENT_COUNT} clients, repeats", baseline, repeated)
    record_comparison("HTTP, one client, new molecules", lone_baseline, lone)


def benchmark_memory() -> None:
    step = scale_count(20_000, minimum=200)
    molecules = sample_molecules("moses_200k", 5 * step)
    with run_server(is_baseline=False) as server:
        for stop in range(step, len(molecules) + 1, step):
            server.send_molecules(molecules[stop - step : stop])
            resident_bytes = sum(process.memory_info().rss for process in server.list_processes())
            record_value(f"HTTP: resident memory after {stop:,} new molecules", resident_bytes >> 20, "MiB")


if __name__ == "__main__":
    run_suite(headline=[benchmark_throughput], extended=[benchmark_memory])
