import gzip

import numpy as np
import pytest
import torch

import gmv_graphdb as gmv
from gmv_graphdb.pipeline.destination import check_output

FILES = {
    "edge": b"0,1\n0,1\n1,0\n2,1\n",
    "num-node-list": b"2\n3\n",
    "num-edge-list": b"1\n3\n",
    "node-feat": b"0,1\n2,3\n4,5\n6,7\n8,9\n",
    "edge-feat": b"0.5\n1\n2\n3\n",
    "node_depth": b"0\n1\n0\n1\n2\n",
    "graph-label": b"1,,\n,0,1\n",
}


def read_records(directory, files, **options):
    for name, content in files.items():
        path = directory / "raw" / f"{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content))
    return list(gmv.read(directory, **options).records())


def test_graphs_have_local_indices_integer_features_and_missing_labels(tmp_path):
    first, second = (record.graph for record in read_records(tmp_path, FILES))
    assert second.edge_index.tolist() == [[0, 1, 2], [1, 0, 1]]
    assert first.x.dtype == torch.int64 and first.x.tolist() == [[0, 1], [2, 3]]
    assert first.edge_attr.tolist() == [[0.5]] and second.node_depth.tolist() == [[0], [1], [2]]
    assert torch.cat([first.y, second.y]).nan_to_num(-1).tolist() == [[1, -1, -1], [-1, 0, 1]]


def test_undirected_data_sets_get_reverse_edges_in_ogbs_order(tmp_path):
    graph = read_records(tmp_path / "ogbg_molhiv", FILES)[1].graph
    assert graph.edge_index.tolist() == [[0, 1, 1, 0, 2, 1], [1, 0, 0, 1, 1, 2]]
    assert graph.edge_attr[:, 0].tolist() == [1, 1, 2, 2, 3, 3]
    graph = read_records(tmp_path / "other", FILES, undirected=True)[1].graph
    assert graph.edge_index.tolist() == [[0, 1, 2, 1], [1, 0, 1, 2]]


def test_a_heterogeneous_directory_gives_hetero_data(tmp_path):
    files = {
        "num-node-dict": b"author,paper\n3,2\n",
        "triplet-type-list": b"author,writes,paper\n",
        "relations/author___writes___paper/edge": b"2,0\n1,1\n",
        "relations/author___writes___paper/num-edge-list": b"2\n",
        "node-feat/paper/node-feat": b"0.5\n1.5\n",
        "node-label/paper/node-label": b"7\n9\n",
    }
    (record,) = read_records(tmp_path, files)
    graph = record.graph
    assert graph["author"].x.tolist() == [[1]] * 3 and graph["paper"].x.tolist() == [[0.5], [1.5]]
    assert graph["writes"].edge_index.tolist() == [[2, 1], [0, 1]] and graph["paper"].y.tolist() == [[7], [9]]


def test_an_output_may_not_replace_a_data_file(tmp_path):
    read_records(tmp_path, FILES)
    for name in FILES:
        with pytest.raises(gmv.Error, match="would overwrite"):
            check_output(tmp_path / "raw" / f"{name}.csv.gz", [tmp_path])


def test_a_binary_directory_is_read_as_a_numpy_archive(tmp_path):
    np.savez(tmp_path / "data.npz", edge_index=[[0], [2]], num_nodes_list=[1, 3], num_edges_list=[0, 1])
    assert [graph.num_nodes for graph in gmv.read(tmp_path)] == [1, 3]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edge": b"\n2,3\n0,1\n1,0\n2,1\n"}, "line 2 of edge.csv.gz has node 2, but .* are 0 to 1"),
        ({"edge": b"source,target\n0,1\n"}, "line 1 of edge.csv.gz is 'source,target'"),
        ({"node-feat": b"1\n"}, "node-feat.csv.gz has 1 lines, where 5 are expected"),
        ({"num-node-list": b"99999999999\n"}, "limit"),
    ],
)
def test_inconsistent_files_are_refused(tmp_path, changes, cause):
    with pytest.raises(gmv.Error, match=cause):
        read_records(tmp_path, FILES | changes)


@pytest.mark.parametrize("name", ["edge", "node-feat", "graph-label"])
def test_corruption_gives_valid_graphs_or_a_gmv_error(tmp_path, fuzz, name):
    fuzz(FILES[name], lambda content: read_records(tmp_path, FILES | {name: content}), 60)
