import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gmv_graphdb.files.graphs.arrays import deduplicate_rows, encode_values

CODES = st.integers(0, 2) | st.just(2**40)


@given(st.lists(st.tuples(CODES, CODES, CODES), min_size=1))
def test_distinct_rows_are_numbered_as_they_appear(rows):
    classes, first = deduplicate_rows(*np.array(rows).T)
    expected = list(dict.fromkeys(rows))
    assert [expected[number] for number in classes] == rows
    assert first.tolist() == [rows.index(row) for row in expected]


@given(
    st.lists(
        st.sampled_from(["0", "7", "007", "00", "-7", "+7", "0x7", "7.0", "", "9" * 18, "9" * 25]), max_size=2
    )
)
def test_ids_that_look_like_numbers_keep_their_spelling(unusual_id):
    ids = ["7", "12", "0"] * 400 + unusual_id
    codes, names = encode_values(pa.chunked_array([ids]))
    assert names.to_pylist() == list(dict.fromkeys(ids)) and names.take(codes).to_pylist() == ids
