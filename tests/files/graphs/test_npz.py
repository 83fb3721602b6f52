import contextlib
import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

import gmv_graphdb as gmv
from gmv_graphdb.files import limits

X, EDGE_INDEX = np.arange(10.0).reshape(5, 2), np.array([[0, 3, 2], [1, 4, 4]])


def read_records(directory, **content):
    if content:
        np.savez_compressed(directory / "g.npz", **content)
    return list(gmv.read(directory / "g.npz").records())


def test_arrays_become_one_graph_with_its_ids(directory):
    (record,) = read_records(
        directory, X=X, edges=EDGE_INDEX.T.astype(np.int16), node_ids=list("abcde"), mask=X[:, 0] > 3
    )
    assert record.graph.x.dtype == torch.float32 and record.graph.x.tolist() == X.tolist()
    assert record.graph.edge_index.tolist() == EDGE_INDEX.tolist() and record.graph.mask.dtype == torch.bool
    assert record.nodes["node"].to_pylist() == list("abcde")


@pytest.mark.parametrize(
    "layout",
    [
        {"edge_index": EDGE_INDEX, "batch": [0, 0, 1, 1, 1]},
        {"edge_index": EDGE_INDEX, "ptr": [0, 2, 5]},
        {"edge_index": [[0, 1, 0], [1, 2, 2]], "num_nodes_list": [2, 3], "num_edges_list": [1, 2]},
    ],
)
def test_an_archive_may_hold_many_graphs(directory, layout):
    _, second = read_records(
        directory, x=X, edge_attr=[7.0, 8, 9], y=[0.5, 1.5], graph_id=["a", "b"], **layout
    )
    assert second.columns == {"graph": "b"} and second.graph.edge_index.tolist() == [[1, 0], [2, 2]]
    assert second.graph.x.tolist() == X[2:].tolist()
    assert second.graph.edge_attr.tolist() == [8, 9] and second.graph.y.tolist() == [1.5]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_scipys_matrices_are_weighted_edges(directory, layout):
    sparse.save_npz(directory / "g.npz", sparse.coo_array(([2.0], ([0], [1])), shape=(3, 3)).asformat(layout))
    graph = read_records(directory)[0].graph
    assert (graph.num_nodes, graph.edge_index.tolist(), graph.edge_weight.tolist()) == (3, [[0], [1]], [2])


def test_the_gnn_benchmarks_sparse_features_are_read(directory):
    matrices = {"adj": sparse.csr_array((np.ones(3), EDGE_INDEX), shape=(5, 5)), "attr": sparse.csr_array(X)}
    parts = ("data", "indices", "indptr", "shape")
    content = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
    graph = read_records(directory, metadata={"never": "loaded"}, **content)[0].graph
    assert graph.x.tolist() == X.tolist() and graph.edge_index.tolist() == [[0, 2, 3], [1, 4, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"x": X}, "no array 'edge_index', only x"),
        ({"x": X, "edge_index": EDGE_INDEX + 1}, "ends at node 5"),
        ({"edge_index": EDGE_INDEX * 10**12}, "limit"),
        ({"edge_index": EDGE_INDEX, "ptr": [0, 10**12]}, "limit"),
        ({"x": X.astype(object), "edge_index": EDGE_INDEX}, "pickled"),
        ({"x": X.astype(str), "edge_index": EDGE_INDEX}, "'x' must hold numbers"),
        ({"x": X, "edge_index": EDGE_INDEX, "edge_attr": X}, "there are 3 edges"),
    ],
)
def test_invalid_arrays_are_refused(directory, content, cause):
    with pytest.raises(gmv.Error, match=cause):
        read_records(directory, **content)


def test_oversized_archives_are_refused_before_decompression(directory, monkeypatch):
    with zipfile.ZipFile(directory / "g.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 2}
        )
    with pytest.raises(gmv.Error, match="too short for the shape"):
        read_records(directory)
    monkeypatch.setattr(limits, "EXPANSION_THRESHOLD", 1000)
    with pytest.raises(gmv.Error, match="unpacks to over 500 times"):
        read_records(directory, x=np.zeros(500_000), edge_index=EDGE_INDEX)


NAMES = ["x", "edge_index", "edge_attr", "batch", "ptr", "node_id", "graph_id", "num_nodes", "y", "pos"]
ANY_ARRAY = arrays.arrays(
    st.sampled_from(["i8", "f4", "?", "U1", ">i2"]),
    arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=5),
).map(
    lambda array: (
        array % 7 if array.dtype.kind == "i" else np.sign(array) if array.dtype.kind == "f" else array
    )
)


def test_arbitrary_arrays_give_valid_graphs_or_a_gmv_error(directory):
    graph_counts = []

    @given(st.dictionaries(st.sampled_from(NAMES), ANY_ARRAY, min_size=1, max_size=2))
    def check_example(changes):
        with contextlib.suppress(gmv.Error):
            records = read_records(directory, **{"x": X, "edge_index": EDGE_INDEX, **changes})
            graph_counts.append(sum(record.graph.validate() for record in records if not record.error))

    check_example()
    assert any(graph_counts)


def test_corruption_gives_valid_graphs_or_a_gmv_error(directory, fuzz):
    def read_content(content):
        (directory / "g.npz").write_bytes(content)
        return read_records(directory)

    original = io.BytesIO()
    np.savez(original, x=X, edge_index=EDGE_INDEX)
    fuzz(original.getvalue(), read_content)


def test_byte_string_ids_are_decoded(directory):
    node_ids = np.array(["é".encode(), b"\xff"])
    (record,) = read_records(directory, edge_index=[[0], [1]], node_id=node_ids)
    assert record.nodes["node"].to_pylist() == ["é", "\N{REPLACEMENT CHARACTER}"]
