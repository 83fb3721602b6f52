import math

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gmv_graphdb.files.output.columns import tag_name
from gmv_graphdb.files.output.top_k import TopK

SCORES = st.none() | st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 1.0, 2.0, 3.0])


@given(st.lists(st.lists(SCORES, max_size=9), max_size=9), st.integers(1, 6), st.booleans())
def test_top_k_equals_the_head_of_a_stable_sort(chunks, count, highest):
    top_k, resumed, scores = TopK(count, highest, None), TopK(count, highest, None), []
    for chunk in chunks:
        rows = pa.array(range(len(scores), len(scores) + len(chunk)), pa.int64())
        # What `add_candidates` returns is all that a resumed run has.
        resumed.add_candidates(
            top_k.add_candidates(pa.table({"row": rows, tag_name("output"): pa.array(chunk, pa.float32())}))
        )
        scores += chunk
    scored = [row for row, score in enumerate(scores) if score is not None and not math.isnan(score)]
    expected = sorted(scored, key=scores.__getitem__, reverse=highest)[:count]
    for kept in (top_k, resumed):
        assert [row for table in kept.get_tables() for row in table["row"].to_pylist()] == expected
