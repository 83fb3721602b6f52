import io
import os

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

import gmv_graphdb as gmv


def make_data(size):
    return Data(
        torch.arange(size)[:, None] / 2, torch.tensor([[0], [size - 1]]), node_id=list("abcde"[:size])
    )


def make_hetero_data(size):
    graph = HeteroData()
    graph["user"].x, graph["item"].x = torch.ones(size, 1), torch.zeros(2, 1)
    graph["user", "buys", "item"].edge_index = torch.tensor([[size - 1], [1]])
    return graph


def read_records(directory, saved=None):
    if saved is not None:
        torch.save(saved, directory / "g.pt")
    return list(gmv.read(directory / "g.pt").records())


def get_tensors(graph):
    return {
        (store._key, key): store[key].tolist()
        for store in graph.stores
        for key in {"x", "edge_index"} & set(store)
    }


@pytest.mark.parametrize("make_graph", [make_data, make_hetero_data])
@pytest.mark.parametrize("container", ["list", "dict", "batch", "dataset", "old dataset"])
def test_graphs_round_trip_through_each_container(directory, make_graph, container):
    graphs = [make_graph(3), make_graph(5)]
    if container == "dataset":
        InMemoryDataset.save(graphs, str(directory / "g.pt"))
    saved = {"list": graphs, "dict": dict(enumerate(graphs)), "batch": Batch.from_data_list(graphs)}
    records = read_records(
        directory, (saved | {"old dataset": InMemoryDataset.collate(graphs)}).get(container)
    )
    assert [get_tensors(record.graph) for record in records] == [get_tensors(graph) for graph in graphs]
    assert [record.columns["graph"] for record in records] == ["0", "1"]


def test_names_and_node_ids_are_read(directory):
    graph = make_data(2)
    graph.name = "007"
    (record,) = read_records(directory, graph)
    assert record.columns == {"graph": "007"} and record.nodes["node"].to_pylist() == ["a", "b"]


def test_nothing_in_the_file_is_run_and_nothing_stays_allowed(directory):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(directory / "executed"),)

    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(gmv.Error, match=r"mkdir.*could run code"):
        read_records(directory, [Data(x=torch.ones(1, 1), extra=Payload())])
    assert not (directory / "executed").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_an_invalid_graph_fails_only_its_record(directory):
    out_of_range = Data(torch.ones(2, 1), torch.tensor([[0], [2]]))
    huge = Data(torch.ones(1, 1).expand(10**6, 10**6))
    errors = [
        record.error
        for record in read_records(
            directory, [make_data(2), out_of_range, huge, Data(num_nodes=10**12), "text"]
        )
    ]
    assert errors[0] is None
    for error, cause in zip(errors[1:], ["ends at node 2", "limit", "limit", "is a str"], strict=True):
        assert cause in error


def test_numpy_numbers_and_text_are_loaded_but_objects_are_not(directory):
    graph = make_data(2)
    graph.y = np.float32(1.5)
    graph.name = np.str_("aspirin")
    graph.targets = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    (record,) = read_records(directory, graph)
    assert record.graph.y == 1.5 and record.columns == {"graph": "aspirin"}
    assert type(record.graph.targets) is np.ndarray
    assert record.graph.targets.tolist() == [[0, 1, 2], [3, 4, 5]]
    graph.targets = np.array([{}, None])
    with pytest.raises(gmv.Error, match="dtype object"):
        read_records(directory, graph)


def test_weights_are_not_graphs(directory):
    with pytest.raises(gmv.Error, match="--weights"):
        read_records(directory, torch.nn.Linear(1, 1).state_dict())


def test_corruption_gives_valid_graphs_or_a_gmv_error(directory, fuzz):
    def read_content(content):
        (directory / "g.pt").write_bytes(content)
        return read_records(directory)

    original = io.BytesIO()
    torch.save([make_data(3)], original)
    fuzz(original.getvalue(), read_content)
