"""Render `docs/benchmarks.json` into the manual and the plot: `python -m scripts.benchmark.render`.

The text between `<!-- benchmark:NAME -->` and `<!-- /benchmark -->` is replaced in the README and in every
page of `docs/`. NAME is a suite, `readme` (the entries with a `readme_label`), `runs` (the machines and
commits), or `other` (the suites that have no marker in `docs/performance.md`).
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from scripts.benchmark.results import (
    PUBLISHED_RESULTS,
    ROOT,
    Entry,
    format_duration,
    format_number,
    format_value,
    load_entries,
)

PERFORMANCE_PAGE = ROOT / "docs" / "performance.md"
PLOT_PATH = ROOT / "docs" / "pictures" / "performance.png"
MARKED_BLOCK = re.compile(r"(<!-- benchmark:(\w+) -->\n).*?(<!-- /benchmark -->)", re.DOTALL)
LEADING_SUITES = ("sharing", "gpu", "command", "index")
NUMERIC_COLUMNS = ("Time", "Speed-up", "Value", "Cores")


class Run(NamedTuple):
    """The machine and the commit that entries were measured on."""

    date: str
    commit: str
    processor: str
    gpu: str
    core_count: int


def get_run(entry: Entry) -> Run:
    return Run(entry.date, entry.commit, entry.processor, entry.gpu or "", entry.core_count)


def number_runs(entries: Iterable[Entry]) -> dict[Run, str]:
    return {run: str(number) for number, run in enumerate(sorted(set(map(get_run, entries))), start=1)}


def describe_device(entry: Entry) -> str:
    return entry.gpu or f"{entry.processor}, {entry.core_count} cores"


def format_ratio(entry: Entry) -> str:
    return f"{format_number(entry.ratio)}x"


def select_readme_entries(entries: Iterable[Entry]) -> list[Entry]:
    order = {suite: index for index, suite in enumerate(LEADING_SUITES)}
    selected = [entry for entry in entries if entry.readme_label]
    return sorted(selected, key=lambda entry: order.get(entry.suite, len(order)))


def render_table(rows: Sequence[dict[str, str]]) -> str:
    """Return `rows` as a Markdown table, without the columns that are empty in all of them."""
    if not rows:
        return ""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    alignments = ["---:" if column in NUMERIC_COLUMNS else "---" for column in columns]
    cells = [[row[column].replace("|", r"\|") for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [columns, alignments, *cells])


def render_suite(suite: str, entries: Sequence[Entry]) -> str:
    """Return the tables of the speed-ups and of the other values that `entries` has for `suite`."""
    run_numbers = number_runs(entries)
    speedups = []
    values = []
    for entry in entries:
        if entry.suite != suite:
            continue
        source = {"Notes": entry.note, "Run": run_numbers[get_run(entry)]}
        if entry.ratio is None:
            values.append(
                {"Measurement": entry.label, "Value": format_value(entry.value, entry.unit), **source}
            )
        else:
            time = format_duration(entry.seconds) if entry.seconds else ""
            row = {"Workload": entry.label, "Speed-up": format_ratio(entry), "Time": time}
            speedups.append({**row, "Baseline": entry.baseline, **source})
    tables = filter(None, [render_table(speedups), render_table(values)])
    return "\n".join(tables) or "No measurement has been published.\n"


def render_runs(entries: Sequence[Entry]) -> str:
    rows = []
    for run, number in number_runs(entries).items():
        versions = {}
        for entry in entries:
            if get_run(entry) == run:
                versions |= entry.versions
        rows.append(
            {
                "Run": number,
                "Processor": run.processor,
                "Cores": str(run.core_count),
                "GPU": run.gpu,
                "Commit": f"`{run.commit}`",
                "Date": run.date,
                "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
            }
        )
    return render_table(rows)


def render_summary(entries: Sequence[Entry]) -> str:
    rows = [
        {
            "Workload": entry.readme_label,
            "Speed-up": format_ratio(entry),
            "Baseline": entry.baseline,
            "Measured on": describe_device(entry),
        }
        for entry in select_readme_entries(entries)
    ]
    return render_table(rows)


def render_block(name: str, entries: Sequence[Entry]) -> str:
    if name == "readme":
        return render_summary(entries)
    if name == "runs":
        return render_runs(entries)
    if name == "other":
        marked = {match[2] for match in MARKED_BLOCK.finditer(PERFORMANCE_PAGE.read_text(encoding="utf-8"))}
        suites = sorted({entry.suite for entry in entries} - marked)
        return "\n".join(f"## Suite `{suite}`\n\n{render_suite(suite, entries)}" for suite in suites)
    return render_suite(name, entries)


def render_pages(entries: Sequence[Entry]) -> dict[Path, str]:
    """Return the text of each page that has markers, with `entries` rendered between them."""
    pages = {}
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text, block_count = MARKED_BLOCK.subn(
            lambda match: f"{match[1]}\n{render_block(match[2], entries)}\n{match[3]}",
            path.read_text(encoding="utf-8"),
        )
        if block_count:
            pages[path] = text
    return pages


def draw_plot(entries: Sequence[Entry]) -> None:
    """Save a bar for each of the README's entries. The file's description holds the plotted values."""
    from matplotlib.figure import Figure

    selected = select_readme_entries(entries)
    figure = Figure(figsize=(9, 1.3 + 0.33 * len(selected)), layout="constrained")
    axes = figure.subplots()
    for device in dict.fromkeys(map(describe_device, selected)):
        bars = {row: entry for row, entry in enumerate(selected) if describe_device(entry) == device}
        axes.barh(list(bars), [entry.ratio - 1 for entry in bars.values()], left=1, height=0.7, label=device)
    for row, entry in enumerate(selected):
        axes.text(1.06 * max(entry.ratio, 1), row, format_ratio(entry), va="center")
    ratios = [1, *(entry.ratio for entry in selected)]
    axes.set(xscale="log", xlim=(min(ratios) / 1.3, 1.8 * max(ratios)), frame_on=False)
    axes.set_xlabel("Speed-up over the baseline (logarithmic)")
    axes.set_yticks(range(len(selected)), [entry.readme_label.replace("`", "") for entry in selected])
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.tick_params(which="both", length=0)
    axes.tick_params(which="minor", labelbottom=False)
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(PLOT_PATH, dpi=90, metadata={"Description": render_summary(entries)})


def main() -> None:
    entries = load_entries(PUBLISHED_RESULTS)
    for path, text in render_pages(entries).items():
        path.write_text(text, encoding="utf-8")
    draw_plot(entries)


if __name__ == "__main__":
    main()
