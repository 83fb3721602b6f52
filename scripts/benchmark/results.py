"""The JSON file of benchmark results: its entries, and how they are loaded, saved and merged."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED_RESULTS = ROOT / "docs" / "benchmarks.json"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One measurement, identified by `suite` and `label`: a speed-up `ratio`, or a `value` in `unit`."""

    suite: str
    case: str
    label: str
    readme_label: str | None = None
    ratio: float | None = None
    seconds: float | None = None
    baseline_seconds: float | None = None
    baseline: str | None = None
    value: float | None = None
    unit: str | None = None
    note: str = ""
    processor: str
    gpu: str | None = None
    core_count: int
    thread_count: int | None = None
    versions: dict[str, str]
    commit: str
    date: str
    scale: float | None = None


def get_results_path() -> Path:
    """Return the file that runs write to: `GMV_BENCHMARK_RESULTS`, or else the published one."""
    return Path(os.environ.get("GMV_BENCHMARK_RESULTS") or PUBLISHED_RESULTS)


def load_entries(path: Path) -> list[Entry]:
    """Return the entries of the file `path`, or an empty list if it does not exist."""
    if not path.exists():
        return []
    return [Entry(**fields) for fields in json.loads(path.read_text(encoding="utf-8"))]


def save_entries(path: Path, entries: Iterable[Entry]) -> None:
    """Replace the file `path` atomically with `entries`, one a line and grouped by suite."""
    lines = []
    for entry in sorted(entries, key=lambda entry: entry.suite):
        fields = {name: value for name, value in asdict(entry).items() if value is not None}
        lines.append(json.dumps(fields, ensure_ascii=False))
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
    temporary_path.replace(path)


def merge_entries(old: list[Entry], new: list[Entry], *, replace_cases: bool) -> list[Entry]:
    """Return `old` updated with `new`. An entry keeps the position of the one with its suite and label.

    With `replace_cases`, the other entries of the cases in `new` are removed, so that none is left obsolete.
    """
    merged = {(entry.suite, entry.label): entry for entry in [*old, *new]}
    cases = {(entry.suite, entry.case) for entry in new if replace_cases}
    return [entry for entry in merged.values() if entry in new or (entry.suite, entry.case) not in cases]


def format_number(value: float, digits: int = 2) -> str:
    """Return `value` with `digits` significant digits, thousands separators and no exponent."""
    rounded = float(f"{value:.{digits}g}")
    exponent = int(f"{rounded:e}".partition("e")[2])
    return f"{rounded:,.{max(0, digits - 1 - exponent)}f}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, ms or µs."""
    seconds = float(f"{seconds:.2g}")
    if seconds >= 1:
        return f"{format_number(seconds)} s"
    if seconds >= 1e-3:
        return f"{format_number(seconds * 1e3)} ms"
    return f"{format_number(seconds * 1e6)} µs"


def format_value(value: float, unit: str) -> str:
    """Return `value` with its `unit`. An integer is written in full."""
    if unit == "s":
        return format_duration(value)
    number = f"{value:,}" if isinstance(value, int) else format_number(value, 3)
    return f"{number} {unit}".rstrip()
