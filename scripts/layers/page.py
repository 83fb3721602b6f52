"""Write docs/layers.md from the matrix: ``python -m scripts.layers.page``."""

from itertools import groupby
from pathlib import Path

from scripts.layers.catalogue import ALL_CASES, NEED_EXTRAS
from scripts.layers.matrix import run_case

PAGE_PATH = Path(__file__).resolve().parents[2] / "docs" / "layers.md"

_INTRODUCTION = """\
# Layers

What `gmv.share` shares, and what an index can certify, for PyG's layers and for models as people write them.
The rules apply to operations, so a layer that is not listed is treated in the same way.

`python -m scripts.layers.page` writes this page. It runs each layer after a linear encoder on directed graphs
with self-loops, parallel edges and isolated nodes, in float64 and float32. It checks that the shared result
equals the eager one, and that nodes with equal keys under the certificate have equal outputs.

All {total} cases give the eager model's result. Of the {local} that read only neighbourhoods, in no
particular order, {shared} are shared to the end and {certified} are certified.

| Column | Value | Meaning |
| --- | --- | --- |
| Shared | yes | No hidden state is computed for all rows. |
| | up to `op` | That operation runs on all rows. Sharing resumes after it, unless it needs real memory. |
| | no | The eager model runs, as it does if it ranks rows, or the layer has no hidden states. |
| Certificate | R rounds | The node's colour after R rounds decides its output. |
| | graph, R rounds | The colours of the whole graph decide it. |
| | in, out, both | The edges that colours follow. |
| | alone | Graphs in one batch affect each other, so an index runs each by itself. |
| | none | An index stores no outputs, and answers with the model. |
"""


def _format_sharing(result):
    if result.is_fully_shared:
        return "yes"
    report = result.report
    return f"up to `{report.stops[0].operation}`" if report.shared_calls and report.stops else "no"


def _format_certificate(analysis):
    if analysis is None or analysis.scope is None:
        return "none"
    parts = ["graph"] * (analysis.scope == "graph") + [
        f"{analysis.rounds} round{'s' * (analysis.rounds != 1)}"
    ]
    return ", ".join(
        parts + [analysis.direction] * (analysis.rounds > 0) + ["alone"] * (not analysis.separable)
    )


def render_page():
    local = [run_case(case) for case in ALL_CASES if case.local]
    shared = sum(result.is_fully_shared for result in local)
    certified = sum(_format_certificate(result.certificate) != "none" for result in local)
    lines = [_INTRODUCTION.format(total=len(ALL_CASES), local=len(local), shared=shared, certified=certified)]
    for group, cases in groupby(ALL_CASES, lambda case: case.group):
        lines += [f"## {group}", "", "| Layer | Shared | Certificate |", "| --- | --- | --- |"]
        for case in sorted(cases, key=lambda case: case.name.lower()):
            result = run_case(case)
            lines.append(
                f"| {case.name} | {_format_sharing(result)} | {_format_certificate(result.certificate)} |"
            )
        lines.append("")
    lines += ["## Not run", "", f"These need compiled extras: {', '.join(sorted(NEED_EXTRAS))}.", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
