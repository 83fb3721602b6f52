"""`gmv predict` compared with `baseline_script.py`, as whole processes on the same cores, with GINE 5x300.

The script's time is linear in its input, so it runs on the first `SAMPLE_SIZE` molecules, at its best batch
size, and all but its start-up time is scaled. The command's scores for those are checked against its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

import gmv_graphdb as gmv
from scripts.benchmark import datasets
from scripts.benchmark.comparison import load_molecule_calls, time_calls
from scripts.benchmark.harness import (
    measure_call,
    measure_seconds,
    record_speedup,
    record_value,
    run_suite,
    scale_count,
)
from scripts.benchmark.models import GINE, make_eval_model

SAMPLE_SIZE = scale_count(10_000, minimum=20)
BASELINE = "PyG script"
SAMPLE_NOTE = f"baseline scaled from {SAMPLE_SIZE:,} molecules"
SCRIPT_DIRECTORY = Path(__file__).resolve().parent
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="gmv-benchmark-")
WORK_DIRECTORY = Path(TEMPORARY_DIRECTORY.name)
SERVER_HOME = WORK_DIRECTORY / "home"
OUTPUT_PATH = WORK_DIRECTORY / "scores.csv"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("NEO4J_")}
ENVIRONMENT["GMV_HOME"] = str(SERVER_HOME)


def run_python(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{process.stderr}")


@cache
def save_weights() -> Path:
    path = WORK_DIRECTORY / "gine.pt"
    torch.save(make_eval_model(GINE).state_dict(), path)
    return path


@cache
def write_smiles(dataset: str, count: int) -> Path:
    """Write the first `count` molecules of `dataset` to a file, and return its path."""
    path = WORK_DIRECTORY / f"{dataset}_{count}.smi"
    path.write_text("\n".join(datasets.load_smiles(dataset)[:count]) + "\n")
    return path


def count_molecules(dataset: str) -> int:
    return scale_count(len(datasets.load_smiles(dataset)), minimum=SAMPLE_SIZE)


def run_baseline(path: Path, batch_size: int = 128) -> None:
    run_python(
        SCRIPT_DIRECTORY / "baseline_script.py", path, save_weights(), path.with_suffix(".csv"), batch_size
    )


def build_arguments(path: Path, *options: object) -> list[object]:
    model = ["--features", "pyg", "--model", f"{SCRIPT_DIRECTORY / 'models.py'}:GINE"]
    return ["-m", "gmv_graphdb", "predict", path, *model, "-o", OUTPUT_PATH, *options]


def run_predict(path: Path, *options: object) -> None:
    run_python(*build_arguments(path, "--weights", save_weights(), *options))


@cache
def measure_baseline_startup() -> float:
    # Fills Numba's cache, which only the first run after installation has to do.
    run_predict(write_smiles("moses_50k", scale_count(3_000, minimum=20)))
    return measure_seconds(partial(run_baseline, write_smiles("moses_50k", 10)), repeat=2)


@cache
@torch.no_grad()
def find_best_batch_size() -> int:
    model = make_eval_model(GINE)
    samples = {
        size: load_molecule_calls("moses_50k", size, scale_count(1_024)) for size in (32, 64, 128, 256)
    }
    return min(samples, key=lambda size: time_calls(model, samples[size]))


@cache
def measure_baseline(dataset: str) -> float:
    startup_seconds = measure_baseline_startup()
    sample_seconds = measure_call(run_baseline, write_smiles(dataset, SAMPLE_SIZE), find_best_batch_size())
    return startup_seconds + max(sample_seconds - startup_seconds, 0) * count_molecules(dataset) / SAMPLE_SIZE


def measure_predict(dataset: str, *options: str) -> float:
    """Return the time of `gmv predict` with `options` on `dataset`, and check its scores."""
    measure_baseline(dataset)
    seconds = measure_call(run_predict, write_smiles(dataset, count_molecules(dataset)), *options)
    expected = pd.read_csv(write_smiles(dataset, SAMPLE_SIZE).with_suffix(".csv"))["output"]
    np.testing.assert_allclose(pd.read_csv(OUTPUT_PATH)["output"][:SAMPLE_SIZE], expected, atol=1e-4)
    return seconds


@cache
def measure_without_index(dataset: str) -> float:
    return measure_predict(dataset)


def record_dataset(label: str, dataset: str, seconds: float, readme_label: str | None = None) -> None:
    record_speedup(
        label,
        measure_baseline(dataset),
        seconds,
        baseline=BASELINE,
        note=SAMPLE_NOTE,
        readme_label=readme_label,
    )


def benchmark_ten_molecules() -> None:
    baseline_seconds = measure_baseline_startup()
    seconds = measure_seconds(partial(run_predict, write_smiles("moses_50k", 10)), repeat=2)
    record_speedup("Ten molecules", baseline_seconds, seconds, baseline=BASELINE)


def benchmark_moses() -> None:
    seconds = measure_without_index("moses_200k")
    record_dataset("MOSES 200k", "moses_200k", seconds, "`gmv predict` on 200,000 molecules")


def benchmark_quinazolines() -> None:
    record_dataset("Quinazolines", "quinazolines", measure_without_index("quinazolines"))


def benchmark_index() -> None:
    measure_with_index = partial(measure_predict, "moses_200k", "--index", "benchmark")
    seconds_without_index = measure_without_index("moses_200k")
    with gmv.connect(home=SERVER_HOME):
        record_speedup(
            "MOSES 200k, first run with `--index`",
            seconds_without_index,
            measure_with_index(),
            baseline="`gmv predict` without `--index`",
            note="on a newly started server",
            readme_label="`gmv predict --index`, first run",
        )
        label = "MOSES 200k, second run with `--index`"
        record_dataset(label, "moses_200k", measure_with_index(), "`gmv predict --index`, second run")
    record_dataset(f"{label}, starting and stopping Neo4j", "moses_200k", measure_with_index())


def benchmark_memory() -> None:
    """Use a narrow model and a small memo, so that any other growth is visible. No molecule repeats."""
    molecules = datasets.load_smiles("moses_200k")[: count_molecules("moses_200k")]
    path = WORK_DIRECTORY / "stream.smi"
    for salts in (["O"], ["O", "N", "Cl", "Br", "I", "F", "S", "C", "P", "B"]):
        path.write_text("".join(f"{smiles}.{salt}\n" for salt in salts for smiles in molecules))
        arguments = build_arguments(path, "--arg", "layers=2", "--arg", "hidden=16", "--memory", "16MB")
        peak_bytes = measure_peak_memory([sys.executable, *map(str, arguments)])
        label = f"Peak memory, {len(salts) * len(molecules):,} molecules"
        record_value(label, peak_bytes >> 20, "MiB", note="all processes; GINE 2x16 and a 16 MB memo")


def measure_peak_memory(command: list[str]) -> int:
    """Return the peak total resident size, in bytes, of `command` and its child processes."""
    peak_bytes = 0
    with psutil.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with status {process.returncode}.")
    return peak_bytes


if __name__ == "__main__":
    with TEMPORARY_DIRECTORY:
        run_suite(
            headline=[benchmark_moses, benchmark_index],
            extended=[benchmark_ten_molecules, benchmark_quinazolines, benchmark_memory],
        )
