"""Run benchmark suites, each in a process of its own, or merge a results file into the published one."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from scripts.benchmark import results

# These take long or need a GPU, so they run only when named.
EXPLICIT_SUITES = ("sharing", "gpu")


def find_suites() -> list[str]:
    """Return the names of the modules in this directory that call `run_suite`."""
    paths = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [path.stem for path in paths if path.stem != "harness" and "run_suite(" in path.read_text("utf-8")]


def run_suites(suites: list[str], cases: list[str]) -> list[str]:
    """Run `cases` (the headline ones if empty) of each of `suites`, and return the suites that failed."""
    failed = []
    for suite in suites:
        print(f"== {suite}", flush=True)
        start = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", f"scripts.benchmark.{suite}", *cases], cwd=results.ROOT
        )
        print(
            f"== {suite}: exit status {process.returncode}, {time.perf_counter() - start:.0f} s", flush=True
        )
        if process.returncode:
            failed.append(suite)
    return failed


def merge_results(path: Path) -> None:
    """Publish the entries of the file `path`, in place of the earlier entries of the same cases."""
    entries = results.load_entries(path)
    if not entries:
        sys.exit(f"{path} does not exist or has no entries.")
    if any(entry.scale for entry in entries):
        sys.exit(f"{path} has entries measured with GMV_BENCHMARK_SCALE. Run again without it.")
    published = results.load_entries(results.PUBLISHED_RESULTS)
    results.save_entries(
        results.PUBLISHED_RESULTS, results.merge_entries(published, entries, replace_cases=True)
    )
    print(f"Merged {len(entries)} entries into {results.PUBLISHED_RESULTS}.")


def main() -> None:
    available = find_suites()
    default = [suite for suite in available if suite not in EXPLICIT_SUITES]
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default: {', '.join(default)}")
    parser.add_argument("--all", action="store_true", help="run the extended cases too")
    parser.add_argument("--merge", type=Path, metavar="FILE", help="publish this file's entries; run nothing")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(available)):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(available)}")
    if arguments.merge:
        merge_results(arguments.merge)
    elif failed := run_suites(arguments.suites or default, ["all"] if arguments.all else []):
        sys.exit(f"Failed suites: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
