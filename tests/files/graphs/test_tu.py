import pytest
import torch
from torch_geometric.io import read_tu_data

import gmv_graphdb as gmv

FILES = {
    "A": b"1, 2\n2, 1\n4, 3\n3, 4\n4, 4\n",
    "graph_indicator": b"1\n1\n2\n2\n3\n",
    "graph_labels": b"-1\n1\n1\n",
    "node_labels": b"2\n5\n2\n2\n5\n",
    "node_attributes": b"0.5\n1\n2\n3\n4\n",
}


def read_records(directory, changes=None, **options):
    for part, content in (FILES | (changes or {})).items():
        (directory / f"TOY_{part}.txt").write_bytes(content)
    return list(gmv.read(directory, **options).records())


def test_graphs_keep_the_files_numbers(directory):
    first, second, isolated = read_records(directory, node_types="2..5")
    assert first.columns == {"graph": 1, "label": -1} and second.nodes["node"].to_pylist() == [3, 4]
    assert first.graph.x.tolist() == [[0.5, 1, 0, 0, 0], [1, 0, 0, 0, 1]]
    assert second.graph.edge_index.tolist() == [[0, 1], [1, 0]] and isolated.graph.num_edges == 0


def test_a_labels_encoding_does_not_depend_on_the_other_labels(directory):
    other = read_records(directory, {"node_labels": b"0\n9\n1\n1\n5\n"})
    assert torch.equal(read_records(directory)[2].graph.x, other[2].graph.x)


def test_windows_line_ends_and_blank_lines_change_nothing(directory):
    edited = {
        part: b"\xef\xbb\xbf" + content.replace(b"\n", b" \r\n \r\n") for part, content in FILES.items()
    }
    assert [r.graph.x.tolist() for r in read_records(directory, edited)] == [
        r.graph.x.tolist() for r in read_records(directory)
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"A": b"1, 99999999999\n"}, "ends at node 99999999999, but the nodes are 1 to 5"),
        ({"A": b"1, 2\n\n2, 3\n"}, "line 3 of TOY_A.txt joins nodes of two graphs"),
        ({"A": b"1, 2\n\n2"}, "line 3 of TOY_A.txt is '2'"),
        ({"node_labels": b"1\n"}, "TOY_node_labels.txt has 1 lines"),
    ],
)
def test_inconsistent_files_are_refused(directory, changes, cause):
    with pytest.raises(gmv.Error, match=cause):
        read_records(directory, changes)


@pytest.mark.parametrize("part", sorted(FILES))
def test_corruption_gives_valid_graphs_or_a_gmv_error(directory, fuzz, part):
    fuzz(FILES[part], lambda content: read_records(directory, {part: content}), 50)


def test_listed_labels_give_pygs_own_tensors(shared_data):
    graphs = list(gmv.read(shared_data / "tu" / "MUTAG", node_types="0..6", edge_types="0..3"))
    expected, _, _ = read_tu_data(str(shared_data / "tu" / "MUTAG"), "MUTAG")
    for name, axis in (("x", 0), ("edge_index", 1), ("edge_attr", 0)):
        assert torch.equal(torch.cat([graph[name] for graph in graphs], axis), expected[name])
