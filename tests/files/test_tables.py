import csv
import gzip
import io
import threading

import pyarrow.csv
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import gmv_graphdb as gmv
from gmv_graphdb.files.dialect import WHITESPACE, CsvDialect, TableHints
from gmv_graphdb.files.tables import TextTable, open_table

HINTS = TableHints(lambda cells, _: bool({"id", "smiles"} & set(cells)))
CELLS = st.text('ab07 ,;\t"\n|é-', max_size=6)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 5),
)
def test_csv_writer_round_trip(path, cells, separator, line_end, size):
    rows = [[f"n{number}", *pair] for number, pair in enumerate(cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows([["id", "a", "b"], *rows])
    path.write_bytes(text.getvalue().encode())
    batches = list(open_table(path, HINTS).read_batches(size))
    assert [list(row.values()) for batch in batches for row in batch.cells.to_pylist()] == rows
    assert not any(batch.errors for batch in batches)


@given(st.text('aC1 ,;\t"\r\n|#%\0', max_size=60))
@example('1"1,"')
def test_arbitrary_text_does_not_hide_later_row(path, text):
    path.write_bytes(f"id,smiles\nfirst,CC\n{text}\nlast,CCO\n".encode())
    table = open_table(path, HINTS)
    rows = table.read_all()
    assert rows.cells.to_pylist()[-1] == {"id": "last", "smiles": "CCO"}
    assert rows.line_numbers[-1] == len(path.read_bytes().splitlines())
    assert rows.cells.to_pylist() == [
        row for batch in table.read_batches(1) for row in batch.cells.to_pylist()
    ]


@given(st.lists(st.text("ab \t\xa0", max_size=7), min_size=1, max_size=3), st.booleans())
@example(["a \xa0"], False)
def test_arrow_and_line_parser_split_white_space_alike(path, lines, has_free_text):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    dialect = CsvDialect(WHITESPACE, ["u", "v"], has_free_text=has_free_text)
    regular = TextTable(path, dialect, "utf-8").read_all()
    with path.open("a") as file:
        file.write("# A comment selects the line parser.\n")
    irregular = TextTable(path, dialect, "utf-8").read_all()
    assert (regular.cells, regular.errors) == (irregular.cells, irregular.errors)


def test_line_numbers_count_multiline_cells(path):
    path.write_text('Title\nid,note\n\n1,"two\nlines"\n2,x\n')
    assert open_table(path, HINTS).read_all().line_numbers.tolist() == [4, 6]


def test_quoted_empty_cell_is_row_but_blank_line_is_not(path):
    path.write_text('smiles\nC\n""\n\nN\n')
    assert open_table(path, HINTS).read_all().cells["smiles"].to_pylist() == ["C", "", "N"]


def test_truncated_table_yields_complete_rows_then_error(tmp_path):
    compressed = gzip.compress("".join(["id,square\n", *(f"{n},{n * n}\n" for n in range(20_000))]).encode())
    (tmp_path / "a.csv.gz").write_bytes(compressed[: len(compressed) // 2])
    rows = []
    with pytest.raises(gmv.Error, match="truncated") as error:
        for batch in open_table(tmp_path / "a.csv.gz", HINTS).read_batches(1000):
            rows += batch.cells.to_pylist()
    assert len(rows) > 5000 and rows == [{"id": str(n), "square": str(n * n)} for n in range(len(rows))]
    assert f"after line {len(rows) + 1:,}" in str(error.value)


def test_arrow_parses_outside_the_main_thread(tmp_path, monkeypatch):
    """On the main thread it would replace the SIGINT handler."""
    threads = []
    read_csv = pyarrow.csv.read_csv

    def record_thread(*arguments):
        threads.append(threading.current_thread())
        return read_csv(*arguments)

    monkeypatch.setattr(pyarrow.csv, "read_csv", record_thread)
    (tmp_path / "a.csv").write_text("id,smiles\n" + "1,CCO\n" * 200)
    assert len(list(gmv.read(tmp_path / "a.csv", features="pyg"))) == 200
    assert threads and threading.main_thread() not in threads
