"""chemprop's default model on MOSES: `gmv.share` against the model, `gmv predict` against `chemprop predict`.

Both baselines are linear in their input, so they run on a sample, and all but their start-up time is scaled.
`GMV_BENCHMARK_SCALE` sets the size. This needs the `chemprop` extra.
"""

import subprocess
import sys
import tempfile
from functools import cache, partial
from importlib.util import find_spec
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gmv_graphdb as gmv
from scripts.benchmark import datasets
from scripts.benchmark.harness import measure_call, record_speedup, run_suite, scale_count

MOLECULE_COUNT = scale_count(200_000, minimum=1_000)
SAMPLE_SIZE = scale_count(10_000, minimum=1_000)
EAGER_BATCH_SIZES = (32, 64, 128, 256)
SHARED_BATCH_SIZE = 2_048
SAMPLE_NOTE = f"baseline scaled from {SAMPLE_SIZE:,} molecules"


@cache
def create_model() -> torch.nn.Module:
    """Return the architecture that `chemprop train` builds by default. Time does not depend on weights."""
    from chemprop import models, nn

    torch.manual_seed(0)
    return models.MPNN(nn.BondMessagePassing(), nn.NormAggregation(), nn.RegressionFFN()).eval()


def generate_batches(count: int, batch_size: int):
    from chemprop.featurizers import CuikmolmakerMolGraphFeaturizer

    featuriser = CuikmolmakerMolGraphFeaturizer()
    for texts in batched(datasets.load_smiles("moses_200k")[:count], batch_size):
        yield featuriser(list(texts))


@torch.no_grad()
def time_model(model: torch.nn.Module, count: int, batch_size: int) -> float:
    """Return the seconds that `model` takes on `count` molecules, without their featurisation."""
    return sum(measure_call(model, batch) for batch in generate_batches(count, batch_size))


@cache
def find_best_batch_size() -> int:
    return min(EAGER_BATCH_SIZES, key=partial(time_model, create_model(), SAMPLE_SIZE // 10))


@torch.no_grad()
def benchmark_model() -> None:
    model = create_model()
    baseline_seconds = time_model(model, SAMPLE_SIZE, find_best_batch_size()) * MOLECULE_COUNT / SAMPLE_SIZE
    batch = next(generate_batches(SHARED_BATCH_SIZE, SHARED_BATCH_SIZE))
    # This also loads the compiled kernels.
    torch.testing.assert_close(gmv.share(model)(batch), model(batch))
    seconds = time_model(gmv.share(model), MOLECULE_COUNT, SHARED_BATCH_SIZE)
    label = f"chemprop's model, MOSES 200k, {SHARED_BATCH_SIZE:,} a call"
    baseline = f"eager, {find_best_batch_size()} a call"
    record_speedup(label, baseline_seconds, seconds, baseline=baseline, note=SAMPLE_NOTE)


def run_python(directory: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)


def run_chemprop(directory: Path, count: int, *options: str) -> None:
    arguments = f"predict -i {count}.csv -o expected.csv --model-path model.pt --accelerator cpu".split()
    arguments += ["--batch-size", str(find_best_batch_size()), *options]
    run_python(directory, "-c", "from chemprop.cli.main import main; main()", *arguments)


def run_gmv(directory: Path, count: int) -> None:
    run_python(directory, *f"-m gmv_graphdb predict {count}.csv --model model.pt -o scores.csv".split())


def benchmark_command() -> None:
    from chemprop.models import save_model

    with tempfile.TemporaryDirectory(prefix="gmv-benchmark-") as name:
        directory = Path(name)
        save_model(directory / "model.pt", create_model(), ["score"])
        for count in (10, SAMPLE_SIZE, MOLECULE_COUNT):
            texts = datasets.load_smiles("moses_200k")[:count]
            (directory / f"{count}.csv").write_text("\n".join(["smiles", *texts, ""]))
        # In chemprop 2.3, this featuriser fails with --num-workers.
        cuik_flag = "--use-cuikmolmaker-featurization"
        startup_seconds = measure_call(run_chemprop, directory, 10, cuik_flag)
        sample_seconds = measure_call(run_chemprop, directory, SAMPLE_SIZE, cuik_flag)
        run_gmv(directory, SAMPLE_SIZE)  # Fills Numba's cache.
        seconds = measure_call(run_gmv, directory, MOLECULE_COUNT)
        scores, expected = (pd.read_csv(directory / name)["score"] for name in ("scores.csv", "expected.csv"))
    np.testing.assert_allclose(scores[:SAMPLE_SIZE], expected, atol=1e-5)
    record_speedup(
        "`gmv predict --model model.pt`, MOSES 200k",
        startup_seconds + (sample_seconds - startup_seconds) * MOLECULE_COUNT / SAMPLE_SIZE,
        seconds,
        baseline=f"`chemprop predict --batch-size {find_best_batch_size()} {cuik_flag}`",
        note=SAMPLE_NOTE,
        readme_label="`gmv predict` on a chemprop model, 200,000 molecules",
    )


if __name__ == "__main__":
    if find_spec("chemprop") is None:
        sys.exit("This suite needs chemprop. Install it with: pip install 'gmv-graphdb[chemprop]'")
    run_suite(headline=[benchmark_model, benchmark_command])
