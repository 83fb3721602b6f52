"""The experiment's table and plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from gmv_graphdb.errors import Error
from gmv_graphdb.experiment.variants import ExperimentResult

_ROW_FORMAT = "{:<13}{:<16}{:>11}{:>10}{:>15}{:>12}"
# GVInf-nomin is left out, because it lies on or beside GVInf.
_STYLES = {"GVInf": "o-", "GVInf-all": "s--", "GVInf-ran": "^:", "one counterpart": "x-."}


def format_table(name: str, result: ExperimentResult) -> Iterator[str]:
    """Yield the lines of the table of `result`, for the model `name`."""
    yield f"{name}: {result.rounds} rounds, {result.views:,} views, {result.queries:,} queries"
    yield _ROW_FORMAT.format("answers", "variant", "from views", "fidelity", "largest error", "ms a query")
    for row in result.rows:
        allowed = "exact" if row.min_rounds is None else f"rounds >= {row.min_rounds}"
        milliseconds = "" if row.seconds is None else f"{1000 * row.seconds / result.queries:.3f}"
        metrics = f"{row.coverage:.1%}", f"{row.fidelity:.1%}", f"{row.error:.2g}", milliseconds
        yield _ROW_FORMAT.format(allowed, row.variant, *metrics).rstrip()
    gvsel_count, all_count, random_count = (
        round(result.get_row(variant).coverage * result.queries)
        for variant in ("GVInf", "GVInf-all", "GVInf-ran")
    )
    percentage = f" ({gvsel_count / all_count:.0%})" if all_count else ""
    ratio = f" (GVSel is {gvsel_count / random_count:.1f}x that)" if random_count else ""
    yield (
        f"Exact answers: all views give {all_count}, GVSel {gvsel_count}{percentage}, "
        f"random {random_count}{ratio}."
    )
    stats = result.stats
    yield (
        f"GVMin keeps {stats.outputs:,} of {stats.added_outputs:,} outputs ({1 - stats.saving:.0%}) "
        f"and {stats.nodes:,} of {stats.added_nodes:,} nodes ({stats.nodes / stats.added_nodes:.0%})."
    )


def plot_results(results: Mapping[str, ExperimentResult], path: Path) -> None:
    """Plot coverage against fidelity to `path`, with a panel for each of `results` and a point per depth."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(0.8 + 3.4 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        for variant, style in _STYLES.items():
            rows = [row for row in result.rows if row.variant == variant]
            points = [(row.coverage, row.fidelity) for row in rows]
            axes.plot([x for x, _ in points], [y for _, y in points], style, label=variant, fillstyle="none")
            for row, point in zip(rows if variant == "GVInf" else (), points, strict=False):
                text = "exact" if row.min_rounds is None else f"≥ {row.min_rounds}"
                axes.annotate(text, point, (0, 7), textcoords="offset points", ha="center", fontsize=9)
        axes.set(xlabel="Coverage: answered from views", xlim=(-0.06, 1.06))
        axes.set_title(name, parse_math=False)
        axes.margins(y=0.15)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel("Fidelity: same prediction")
    panels[0].set_yticks([tick for tick in panels[0].get_yticks()[1:] if tick <= 1 + 1e-9])
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend(loc="lower left", fontsize=9)
    try:
        figure.savefig(path, dpi=90)
    except (OSError, ValueError) as error:
        raise Error(f"Cannot write the plot to {path}: {error}. Choose another --plot.") from error
