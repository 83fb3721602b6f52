import sys
from dataclasses import replace
from importlib import import_module

import pytest

from scripts.benchmark import harness, render, results
from scripts.benchmark.__main__ import find_suites, merge_results

REMEDY = "run `python -m scripts.benchmark.render`"


@pytest.fixture
def results_path(tmp_path, monkeypatch):
    """Stands in for the published file."""
    path = tmp_path.resolve() / "published.json"
    monkeypatch.setattr(results, "PUBLISHED_RESULTS", path)
    monkeypatch.setattr(harness, "SCALE", 1)
    monkeypatch.setattr(sys, "argv", ["example.py"])
    monkeypatch.delenv("GMV_BENCHMARK_RESULTS", raising=False)
    return path


def make_case(name, ratios, error=None):
    def run_case():
        for label, ratio in ratios.items():
            harness.record_speedup(label, ratio, 1, baseline="eager")
        if error:
            raise error

    run_case.__name__ = f"benchmark_{name}"
    return run_case


def load_ratios(path):
    return {entry.label: entry.ratio for entry in results.load_entries(path)}


def test_a_case_replaces_only_its_own_entries(results_path):
    harness.run_suite([make_case("first", {"a": 2, "obsolete": 3}), make_case("second", {"b": 4})])
    harness.run_suite([make_case("first", {"a": 5})], extended=[make_case("second", {"b": 6})])
    assert load_ratios(results_path) == {"a": 5, "b": 4}


def test_a_failed_case_loses_no_entry_and_later_cases_run(results_path):
    harness.run_suite([make_case("first", {"a": 2, "b": 3})])
    with pytest.raises(SystemExit, match="Failed cases of example: first"):
        harness.run_suite([make_case("first", {"a": 4}, ValueError()), make_case("second", {"c": 5})])
    assert load_ratios(results_path) == {"a": 4, "b": 3, "c": 5}


def test_redirected_results_are_published_only_by_a_merge(results_path, tmp_path, monkeypatch):
    harness.run_suite([make_case("first", {"obsolete": 2}), make_case("second", {"b": 3})])
    monkeypatch.setenv("GMV_BENCHMARK_RESULTS", str(tmp_path / "other.json"))
    harness.run_suite([make_case("first", {"a": 4})])
    assert load_ratios(results_path) == {"obsolete": 2, "b": 3}
    merge_results(tmp_path / "other.json")
    assert load_ratios(results_path) == {"a": 4, "b": 3}


def test_scaled_results_are_never_published(results_path, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "SCALE", 0.1)
    harness.run_suite([make_case("first", {"a": 2})])
    monkeypatch.setenv("GMV_BENCHMARK_RESULTS", str(tmp_path / "other.json"))
    harness.run_suite([make_case("first", {"a": 2})])
    with pytest.raises(SystemExit, match="GMV_BENCHMARK_SCALE"):
        merge_results(tmp_path / "other.json")
    assert not results_path.exists()


@pytest.mark.parametrize(
    ("seconds", "expected"), [(237, "240 s"), (0.9996, "1.0 s"), (0.0123, "12 ms"), (4.1e-5, "41 µs")]
)
def test_durations_have_two_significant_digits(seconds, expected):
    assert results.format_duration(seconds) == expected


def test_the_pages_match_the_published_results():
    pages = render.render_pages(results.load_entries(results.PUBLISHED_RESULTS))
    assert {"README.md", "performance.md"} <= {path.name for path in pages}
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, REMEDY


def test_the_plot_matches_the_published_results():
    expected = render.render_summary(results.load_entries(results.PUBLISHED_RESULTS))
    with pytest.importorskip("PIL.Image").open(render.PLOT_PATH) as image:
        assert image.info["Description"] == expected, REMEDY


def test_a_suite_without_a_marker_is_rendered_too():
    entries = results.load_entries(results.PUBLISHED_RESULTS)
    page = render.render_pages([replace(entries[0], suite="new", label="A new row")])[render.PERFORMANCE_PAGE]
    assert "## Suite `new`" in page
    assert "| A new row |" in page


@pytest.mark.parametrize("suite", find_suites())
def test_published_entries_come_from_cases_that_exist(suite):
    try:
        module = import_module(f"scripts.benchmark.{suite}")
    except ModuleNotFoundError as error:
        if error.name.startswith(("gmv_graphdb", "scripts")):
            raise
        pytest.skip(f"needs {error.name}")
    cases = {entry.case for entry in results.load_entries(results.PUBLISHED_RESULTS) if entry.suite == suite}
    assert {case for case in cases if not hasattr(module, f"benchmark_{case}")} == set()
