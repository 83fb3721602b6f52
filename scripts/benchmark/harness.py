"""Time benchmark cases and record their results in `docs/benchmarks.json`.

A suite is a module of this directory, and a case is a function without parameters:

    from scripts.benchmark.harness import measure_seconds, record_speedup, run_suite, scale_count

    def benchmark_sorting() -> None:
        values = make_values(scale_count(100_000))
        baseline_seconds = measure_seconds(lambda: sorted(values), repeat=3)
        seconds = measure_seconds(lambda: our_sort(values), repeat=3)
        record_speedup("Sort 100,000 values", baseline_seconds, seconds, baseline="`sorted`")

    if __name__ == "__main__":
        run_suite(headline=[benchmark_sorting], extended=[benchmark_sorting_on_disk])

`python -m scripts.benchmark.SUITE [CASE...]` runs the named cases (here `sorting`), `all` of them, or by
default the headline ones, which should take about a minute in all on two cores: time a linear baseline on a
sample, scale it, and say so in `note`. `python -m scripts.benchmark` finds and runs every suite.

A label is a row of the manual, is unique in its suite, and holds nothing measured. A case that finishes
replaces all of its earlier entries. `record_value` records a quantity that is no speed-up. Afterwards,
`python -m scripts.benchmark.render` updates the manual.

Environment variables:

    GMV_BENCHMARK_RESULTS   Another file to write to, for a trial or for another machine.
                            `python -m scripts.benchmark --merge FILE` publishes its entries.
    GMV_BENCHMARK_SCALE     A factor for `scale_count`, such as 0.01, to check quickly that a suite runs.
                            Scaled results are never written to the published file.
    GMV_BENCHMARK_COMMIT    The commit to record, where the checkout has no git history.
"""

import datetime
import gc
import os
import platform
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from scripts.benchmark import results
from scripts.benchmark.results import Entry

type Case = Callable[[], object]

SCALE = float(os.environ.get("GMV_BENCHMARK_SCALE", 1))
LIBRARIES = ("torch", "torch-geometric", "numba", "triton", "rdkit", "chemprop")


@dataclass
class _CaseRun:
    """The case that is running, and the entries that it has recorded."""

    suite: str = ""
    case: str = ""
    entries: list[Entry] = field(default_factory=list)


_current = _CaseRun()


def scale_count(count: int, minimum: int = 1) -> int:
    """Return the input size `count` multiplied by `GMV_BENCHMARK_SCALE`, and at least `minimum`."""
    return max(minimum, round(count * SCALE))


def measure_call[**P](function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> float:
    """Return the wall time, in seconds, of one call of `function` with `args` and `kwargs`."""
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def measure_seconds(function: Callable[[], object], repeat: int = 1) -> float:
    """Return the shortest wall time of `repeat` calls of `function`, after a garbage collection."""
    gc.collect()
    return min(measure_call(function) for _ in range(repeat))


def measure_median[T](function: Callable[[T], object], arguments: Iterable[T]) -> float:
    """Return the median wall time of `function` over `arguments`, with one call for each."""
    return statistics.median(measure_call(function, argument) for argument in arguments)


def measure_fastest(variants: Mapping[str, Callable[[], object]], repeat: int = 1) -> tuple[str, float]:
    """Return the name and the wall time of the fastest of `variants`, each timed `repeat` times."""
    times = {name: measure_seconds(function, repeat) for name, function in variants.items()}
    name = min(times, key=times.__getitem__)
    return name, times[name]


def record_speedup(
    label: str,
    baseline_seconds: float,
    seconds: float,
    *,
    baseline: str,
    note: str = "",
    readme_label: str | None = None,
    gpu: str | None = None,
) -> float:
    """Print, record and return the ratio of `baseline_seconds` to `seconds`.

    `label` names the workload and `baseline` what it is compared with. With `readme_label`, the README and
    the plot show the ratio under that text. `gpu` is the device's name, if the workload ran on one.
    """
    ratio = baseline_seconds / seconds
    times = f"{results.format_duration(seconds)}; {baseline}: {results.format_duration(baseline_seconds)}"
    print(f"{label:<60} {ratio:8.2f}x  {times}  {note}".rstrip(), flush=True)
    entry = replace(
        _create_entry(label, note, gpu),
        readme_label=readme_label,
        ratio=_round_significant(ratio),
        seconds=_round_significant(seconds),
        baseline_seconds=_round_significant(baseline_seconds),
        baseline=baseline,
    )
    _save_entry(entry)
    return ratio


def record_value(label: str, value: float, unit: str, *, note: str = "", gpu: str | None = None) -> None:
    """Print and record a `value` in `unit`, such as "s" or "MiB". The rest is as in `record_speedup`."""
    print(f"{label:<60} {results.format_value(value, unit):>9}  {note}".rstrip(), flush=True)
    value = value if isinstance(value, int) else _round_significant(value)
    _save_entry(replace(_create_entry(label, note, gpu), value=value, unit=unit))


def record_version(name: str, version: str) -> None:
    """Add the `version` of the program `name`, such as a server, to the entries recorded from now on."""
    _get_library_versions()[name] = version


def run_suite(headline: Sequence[Case], extended: Sequence[Case] = ()) -> None:
    """Run the cases named on the command line, or else `headline`. `extended` cases run only on request.

    A case's name is its function's, without the prefix `benchmark_`. After a failure the other cases still
    run, and the exit status is 1.
    """
    cases = {case.__name__.removeprefix("benchmark_"): case for case in (*headline, *extended)}
    names = sys.argv[1:] or list(cases)[: len(headline)]
    if names == ["all"]:
        names = list(cases)
    if unknown := [name for name in names if name not in cases]:
        sys.exit(f"Unknown case {', '.join(unknown)}. Choose from: all, {', '.join(cases)}.")
    _current.suite = Path(sys.argv[0]).stem
    failed = []
    for name in names:
        _current.case = name
        _current.entries = []
        try:
            seconds = measure_call(cases[name])
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            _write_entries(replace_cases=True)
            print(f"({_current.suite} {name} took {seconds:.0f} s)", flush=True)
    if failed:
        sys.exit(f"Failed cases of {_current.suite}: {', '.join(failed)}.")


def _round_significant(value: float) -> float:
    return float(f"{value:.4g}")


def _create_entry(label: str, note: str, gpu: str | None) -> Entry:
    return Entry(
        suite=_current.suite,
        case=_current.case,
        label=label,
        note=note,
        processor=_get_processor_name(),
        gpu=gpu,
        core_count=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        thread_count=torch.get_num_threads(),
        versions=dict(_get_library_versions()),
        commit=_get_commit(),
        date=datetime.date.today().isoformat(),
        scale=None if SCALE == 1 else SCALE,
    )


def _save_entry(entry: Entry) -> None:
    """Write `entry` at once, so that a later failure or timeout does not lose it."""
    _current.entries.append(entry)
    _write_entries(replace_cases=False)


def _write_entries(*, replace_cases: bool) -> None:
    path = results.get_results_path()
    if not _current.suite or (SCALE != 1 and path.resolve() == results.PUBLISHED_RESULTS):
        return
    merged = results.merge_entries(results.load_entries(path), _current.entries, replace_cases=replace_cases)
    results.save_entries(path, merged)


@cache
def _get_processor_name() -> str:
    """Return the model name and the widest vector extension, since virtual machines abbreviate the former."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(" \t:")
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


@cache
def _get_commit() -> str:
    if commit := os.environ.get("GMV_BENCHMARK_COMMIT"):
        return commit
    command = ["git", "rev-parse", "--short=7", "HEAD"]
    try:
        return subprocess.check_output(
            command, cwd=results.ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
