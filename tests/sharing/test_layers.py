"""The matrix of PyG's layers and of users' own code."""

import pytest
from torch_geometric import nn as gnn

from scripts.layers.catalogue import ALL_CASES, NEED_EXTRAS
from scripts.layers.matrix import run_case
from scripts.layers.page import PAGE_PATH, render_page


@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: case.name)
def test_results_equal_the_eager_ones_and_certificates_hold(case):
    report = run_case(case).report
    # The first takes gradients and the others rank rows, which only the eager model can do.
    runs_eagerly = case.name.startswith(
        ("Equilibrium", "Median", "Quantile", "SortAggr", "ASAPool", "EdgePool", "ClusterPool")
    )
    assert report.shared_calls == (0 if runs_eagerly else report.calls)


def test_every_layer_of_pyg_is_in_the_matrix():
    covered = {case.name.split("(")[0].split(",")[0].split()[0] for case in ALL_CASES}
    layers = {*gnn.conv.__all__, *gnn.norm.__all__, *gnn.aggr.__all__}
    layers |= {name for name in gnn.pool.__all__ if name.startswith("global")}
    assert layers - covered - {*NEED_EXTRAS} == {"MessagePassing", "Aggregation"}


def test_nearly_all_layers_that_read_only_neighbourhoods_are_shared_to_the_end():
    local = [run_case(case) for case in ALL_CASES if case.local]
    assert sum(finding.is_fully_shared for finding in local) >= 0.95 * len(local)


def test_the_page_of_layers_is_current():
    assert PAGE_PATH.read_text() == render_page(), "run python -m scripts.layers.page"
