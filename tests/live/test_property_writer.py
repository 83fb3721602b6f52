import pytest
import torch

import gmv_graphdb as gmv
from tests.live.helpers import (
    Net,
    assert_close,
    copy_features,
    interrupt_after,
    record_queries,
    run_after_query,
    run_eager,
)


@pytest.fixture(scope="module")
def index(db, session_sandbox):
    return db.index(f"{session_sandbox.tag} writing", Net())


def assert_written(sandbox, name, expected):
    assert_close([value for _, value in sorted(sandbox.read_values(name).items())], expected)


def test_only_the_nodes_whose_value_changed_are_written(db, sandbox, index, small_pages):
    sandbox.create_chain(20)
    graph = sandbox.declare_graph()
    assert index.write(graph, "risk") == 20
    assert db.index(index.name, Net()).write(graph, "risk") == 0

    sandbox.run_query("MATCH (n:Account {id: 10}) SET n.size = 9")
    sandbox.run_query("MATCH (a:Account {id: 1}), (b:Account {id: 2}) SET a.risk = 'high', b.risk = [1.0]")
    with record_queries(db) as sent_queries:
        assert index.write(graph, "risk") == 5
    batches = [parameters["keys"] for name, parameters, _ in sent_queries if name == "live/set_property"]
    assert sorted(batches) == [[1, 2, 10], [11, 12]]
    assert_written(sandbox, "risk", run_eager(index.model, graph.to_data()))
    assert sandbox.run_query(
        "MATCH (n:Account) UNWIND keys(n) AS name RETURN DISTINCT name ORDER BY name"
    ) == [{"name": name} for name in ("id", "risk", "size")]


def test_running_again_finishes_a_write_that_was_interrupted(db, sandbox, index, small_pages):
    sandbox.create_chain(30)
    graph = sandbox.declare_graph()
    with interrupt_after(db, "live/set_property"):
        index.write(graph, "risk")
    missing_count = list(sandbox.read_values("risk").values()).count(None)
    assert 0 < missing_count < 30
    assert index.write(graph, "risk") == missing_count
    assert_written(sandbox, "risk", run_eager(index.model, graph.to_data()))


@pytest.mark.parametrize(
    ("dtype", "old", "new"),
    [
        (torch.float32, 2.0**-20, 2.0**-30),
        (torch.float32, 1e6, 1e6 + 1),
        (torch.float32, -float("inf"), float("inf")),
        (torch.float16, 2000.0, 2001.0),
        (torch.float64, 1.0, 1 + 2.0**-45),
        (torch.int64, 2**53, 2**53 + 1),
    ],
)
def test_small_changes_are_written_and_committed(db, sandbox, index_name, dtype, old, new):
    sandbox.create_accounts([{"id": 0, "size": old}, {"id": 1, "size": 1}, {"id": 2, "size": 1}], [(1, 2)])
    graph, index = sandbox.declare_graph(dtype=dtype), db.index(index_name, copy_features)
    history = index.history("sizes")
    index.write(graph, "risk")
    history.commit(graph)
    sandbox.run_query(
        "MATCH (a:Account {id: 0}), (b:Account {id: 1}) SET a.size = $new, b.risk = 0.5", new=new
    )
    assert index.write(graph, "risk") == 2
    assert sandbox.read_values("risk") == {0: new, 1: 1, 2: 1}
    history.commit(graph)
    assert history.predict([0]).output.item() == history.predict().output[0].item() == new
    assert [(c.node, c.before.item(), c.after.item()) for c in history.changes(1, 2)] == [(0, old, new)]
    rows = index.cypher("changes", history="sizes", since=1)
    assert [(row["node"], row["before"], row["after"]) for row in rows] == [(0, [old], [new])]


@pytest.mark.parametrize("query", ["live/edges_into_page", "live/write_tokens"])
@pytest.mark.parametrize("newest_size", [0, 9])
def test_a_slow_write_does_not_replace_a_newer_one(db, sandbox, index_name, query, newest_size):
    sandbox.create_chain(12)
    graph, index = sandbox.declare_graph(), db.index(index_name, copy_features)
    index.write(graph, "risk")
    sandbox.run_query("MATCH (n:Account) WHERE n.id IN [0, 3] SET n.size = 5")

    def edit_and_write():
        # With size 0, this write finds the stored value correct and sets nothing.
        sandbox.run_query(
            "MATCH (a:Account {id: 0}), (b:Account {id: 3}) SET a.size = $n DETACH DELETE b", n=newest_size
        )
        db.index(index_name, copy_features).write(sandbox.declare_graph(), "risk")

    with run_after_query(db, query, edit_and_write):
        index.write(graph, "risk")
    assert sandbox.read_values("risk") == sandbox.read_values("size")


def test_a_slow_commit_reads_the_graph_again(db, sandbox, index_name):
    sandbox.create_chain(3)
    index = db.index(index_name, copy_features)

    def edit_and_commit():
        sandbox.run_query("MATCH (n:Account {id: 0}) SET n.size = n.size + 1")
        index.history("sizes").commit(sandbox.declare_graph())

    for size in (1, 2):
        with run_after_query(db, "live/edges_into_page", edit_and_commit):
            version = index.history("sizes").commit(sandbox.declare_graph())
        assert version == 2 * size
        assert index.history("sizes").predict([0]).output.item() == size


def test_nodes_limits_a_write(sandbox, index):
    sandbox.create_chain(9)
    assert index.write(sandbox.declare_graph(), "the `risk` 値", nodes=[5, 3, 5]) == 2
    assert [key for key, value in sorted(sandbox.read_values("the `risk` 値").items()) if value] == [3, 5]


class MultiOutputNet(Net):
    def forward(self, x, edge_index):
        scores = super().forward(x, edge_index)
        return {"score": scores[:, :1], "class": scores.argmax(dim=1)}


def test_one_of_several_results_is_chosen_and_a_single_number_is_no_list(db, sandbox, index_name):
    sandbox.create_chain(5)
    graph, index = sandbox.declare_graph(), db.index(index_name, MultiOutputNet())
    with pytest.raises(gmv.Error, match=r"Choose one as `output`, from \['score', 'class'\]"):
        index.write(graph, "risk")
    expected = run_eager(index.model, graph.to_data())
    for name, kind in (("score", float), ("class", int)):
        index.write(graph, name, output=name)
        assert {type(value) for value in sandbox.read_values(name).values()} == {kind}
        assert_written(sandbox, name, expected[name].flatten())


@pytest.mark.parametrize(
    ("name", "features", "message"),
    [
        ("id", ["size"], "'id' is the key"),
        ("size", ["size"], "'size' is a feature"),
        ("size", lambda table: table[["size"]], "'size' is read by the feature function"),
        ("risk", lambda table: table.drop(columns="id"), "'risk' is read by the feature function"),
        ("risk", ["size"], "'size' is null on"),
    ],
)
def test_a_refused_write_writes_nothing(sandbox, index, small_pages, name, features, message):
    sandbox.create_chain(9)
    sandbox.create_accounts([{"id": 9}] if "null" in message else [])
    before = sandbox.read_values(name)
    with pytest.raises(gmv.Error, match=message):
        index.write(sandbox.declare_graph(features=features), name)
    assert sandbox.read_values(name) == before


def test_a_function_that_ignores_the_property_does_not_stop_the_write(sandbox, index):
    sandbox.create_chain(4)
    graph = sandbox.declare_graph(
        features=lambda table: torch.tensor(table["size"].tolist()).float()[:, None]
    )
    assert [index.write(graph, "risk"), index.write(graph, "risk")] == [4, 0]


def test_without_a_model_only_a_fully_known_graph_is_written(db, sandbox, index_name):
    sandbox.create_chain(6)
    graph = sandbox.declare_graph()
    db.index(index_name, Net()).write(graph, "first", remember=True)
    assert db.index(index_name).write(graph, "second") == 6
    sandbox.create_accounts([{"id": 6, "size": 8}])
    with pytest.raises(gmv.Error, match="no answer for some of the nodes, so nothing was written"):
        db.index(index_name).write(graph, "third")
    assert not any(sandbox.read_values("third").values())
