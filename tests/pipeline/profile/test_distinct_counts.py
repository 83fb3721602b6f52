from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmv_graphdb.ops.hashing import hash_rows
from gmv_graphdb.pipeline.profile.distinct_counts import DistinctCounts, count_distinct


def count_kinds(kinds, graphs):
    return count_distinct(hash_rows(np.array(kinds)), np.array(graphs))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 4)), min_size=1), st.floats(1, 1e9))
def test_neighbourhoods_are_counted_by_the_graphs_that_hold_them(nodes, scale):
    graph_counts = list(Counter(kind for kind, _ in set(nodes)).values())
    counts = count_kinds(*zip(*nodes, strict=True))
    assert counts == DistinctCounts(
        len(nodes), len(graph_counts), graph_counts.count(1), graph_counts.count(2)
    )
    assert counts.project_fraction() == pytest.approx(len(graph_counts) / len(nodes))
    assert (
        counts.project_fraction() / scale * 0.999
        <= counts.project_fraction(scale)
        <= counts.project_fraction() * 1.001
    )


def test_a_projection_is_close_where_the_sample_fraction_is_not():
    weights = 1 / np.arange(1, 300_001)
    kinds = np.random.default_rng(0).choice(len(weights), 1_000_000, p=weights / weights.sum())
    graphs = np.arange(len(kinds)) // 20
    expected, sample = (
        count_kinds(kinds, graphs).project_fraction(),
        count_kinds(kinds[:50_000], graphs[:50_000]),
    )
    assert sample.project_fraction() > 2 * expected
    assert sample.project_fraction(20) == pytest.approx(expected, rel=0.2)
