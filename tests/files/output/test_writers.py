import csv
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmv_graphdb.files.output.writers import write_file, write_text


@given(st.lists(st.text('a1 ,"\r\n\t=+-@é', max_size=5), max_size=9), st.floats(width=32, allow_nan=False))
def test_csv_round_trip_adds_at_most_an_apostrophe(cells, number):
    table, file = pa.table({"a": pa.array(cells, pa.string()), "b": len(cells) * [number]}), io.BytesIO()
    write_text(file, table.schema, [table])
    _, *rows = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    for cell, (text, value) in zip(cells, rows, strict=True):
        assert text.removeprefix("'") == cell and float(value) == number
        assert not text.startswith(("=", "@", "+a", "-a"))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_failed_write_keeps_the_existing_file(tmp_path, name):
    table = pa.table({"a": [1]})

    def generate_tables():
        yield table
        raise OSError("no space left")

    (tmp_path / name).write_text("earlier")
    with pytest.raises(OSError, match="no space"):
        write_file(tmp_path / name, table.schema, generate_tables())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
