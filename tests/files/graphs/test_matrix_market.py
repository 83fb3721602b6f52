import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse
from scipy.io import mmwrite

import gmv_graphdb as gmv

BANNER = b"%%MatrixMarket matrix coordinate real general\n% A comment\n"


def read_record(directory, content, name="g.mtx", **options):
    (directory / name).write_bytes(content)
    (record,) = gmv.read(directory / name, **options).records()
    return record


@given(
    arrays.arrays(np.int64, (4, 4), elements=st.integers(-2, 2)),
    st.sampled_from(["general", "symmetric", "skew-symmetric"]),
    st.sampled_from([1, 0.25]),
    st.sampled_from([np.asarray, sparse.coo_array]),
)
def test_weighted_edges_equal_the_matrix_that_scipy_wrote(directory, matrix, symmetry, scale, convert):
    matrix = scale * (matrix + {"general": 0, "symmetric": 1, "skew-symmetric": -1}[symmetry] * matrix.T)
    content = io.BytesIO()
    mmwrite(content, convert(matrix), symmetry=symmetry)
    record = read_record(directory, content.getvalue())
    actual = np.zeros((4, 4))
    np.add.at(actual, tuple(record.graph.edge_index.numpy()), record.graph.edge_weight.numpy())
    assert actual.tolist() == matrix.tolist()
    assert record.nodes["node"].to_pylist() == [1, 2, 3, 4]


def test_a_pattern_has_no_weights_and_tolerates_comments_and_windows_line_ends(directory):
    content = b"%MatrixMarket matrix coordinate PATTERN symmetric\r\n\r\n3 3 2 \r\n2 1\r\n% loop\r\n 3\t3"
    graph = read_record(directory, gzip.compress(content), "g.mtx.gz").graph
    assert sorted(graph.edge_index.T.tolist()) == [[0, 1], [1, 0], [2, 2]]
    assert graph.edge_weight is None


@pytest.mark.parametrize("name", ["g.txt", "g.edges"])
def test_the_banner_identifies_a_matrix_with_another_suffix(directory, name):
    graph = read_record(directory, BANNER + b"3 3 1\n1 2 5\n", name).graph
    assert graph.num_nodes == 3 and graph.edge_index.tolist() == [[0], [1]]


def test_a_rectangular_matrix_is_a_bipartite_graph(directory):
    graph = read_record(directory, BANNER + b"2 3 1\n1 1 +5e+0\n", hetero=True).graph
    assert (graph["row"].num_nodes, graph["column"].num_nodes) == (2, 3)
    assert graph["row", "to", "column"].edge_weight.tolist() == [5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1 2\n", "line 1 is not a banner"),
        (BANNER.replace(b"real", b"complex"), "complex"),
        (BANNER + b"2 2\n", "line 3 must give"),
        (BANNER + b"2 2 2\n1 2 1\n\n2 1 0,5\n", "line 6 is '2 1 0,5'"),
        (BANNER + b"2 2 2\n1 2 1\n\n0 1 1\n", "line 6 is out of range"),
        (BANNER + b"2 2 99999999999\n1 2 1\n", "it has 1 entries, but line 3 declares"),
        (BANNER + b"99999999999 2 0\n", "limit"),
    ],
)
def test_an_invalid_file_is_reported_with_its_line_number(directory, content, cause):
    with pytest.raises(gmv.Error, match=cause):
        read_record(directory, content)


def test_corruption_gives_a_valid_graph_or_a_gmv_error(directory, fuzz):
    fuzz(BANNER + b"3 3 2\n1 2 0.53125\n3 1 4.0625\n", lambda content: [read_record(directory, content)])
