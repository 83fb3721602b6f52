"""The documented queries, from Python and from the command."""

import json
import re
import uuid

import pytest
import torch
from click.testing import CliRunner
from torch_geometric.data import Data

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from gmv_graphdb.store.user_queries import list_user_queries
from tests.inference.cases import NodeModel, make_eval_model, run_per_graph
from tests.views.helpers import make_path, make_paths

MODEL = make_eval_model(NodeModel)


@pytest.fixture(scope="module")
def index(db):
    index = db.index(f"it's `{uuid.uuid4().hex}`", MODEL)
    index.add(make_paths("aba", "abb", "aaaaa"))
    return index


def select_columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def run_cypher_command(*arguments):
    return CliRunner().invoke(main, ["cypher", *arguments])


def test_counterparts_at_each_depth(index):
    colours = "/".join(index.colours(make_path("abba"))[0])
    for path in (colours, f"{index.stats().model}/{colours}"):
        rows = index.cypher("counterparts", colours=path)
        assert select_columns(rows, "depth", "graph", "node", "count") == [
            (2, "abb", 0, 1),
            (1, "aba", 0, 2),
            (1, "abb", 0, 1),
            (0, "aaaaa", 0, 2),
            (0, "aaaaa", 1, 2),
            (0, "aaaaa", 2, 1),
            (0, "aba", 0, 2),
            (0, "abb", 0, 1),
        ]
    assert rows[0]["output"] == pytest.approx(run_per_graph(MODEL, make_path("abba"))[0].tolist())


def test_counterparts_from_python_come_once_and_deepest_first(db, index):
    for handle, graph in ((index, make_path("abba")), (db.index(index.name), gmv.Graph(make_path("abba")))):
        found = handle.counterparts(graph, 0, min_rounds=1)
        assert [(match.depth, match.graph, match.node, match.count) for match in found] == [
            (2, "abb", 0, 1),
            (1, "aba", 0, 2),
        ]
    assert len(index.counterparts(make_path("abba"), 0, limit=3)) == 3
    with pytest.raises(gmv.Error, match=r"outside the graph.*0 to 3"):
        index.counterparts(make_path("abba"), 4)


def test_subgraph(index):
    (view,) = [view for view in index.views() if view.graph == "abb"]
    rows = index.cypher("subgraph", view=view.id)
    assert [(row["source"]["origin"], row["target"]["origin"]) for row in rows] == [
        (0, 1),
        (1, 0),
        (1, 2),
        (2, 1),
    ]


def test_commonest_and_rarest(index):
    assert select_columns(index.cypher("commonest", rounds=0), "nodes", "views") == [(8, 3), (3, 2)]
    assert [row["nodes"] for row in index.cypher("commonest")] == [3, 3, 2, 1, 1, 1]
    assert select_columns(index.cypher("rarest", rounds=0, limit=1), "nodes", "graph", "node") == [
        (3, "aba", 1)
    ]


def test_lookalikes(index):
    difference = (run_per_graph(MODEL, make_path("aba"))[0] - run_per_graph(MODEL, make_path("abb"))[0]).abs()
    # The like nodes of "aaaaa" have equal outputs, as the model takes means.
    first = index.cypher("lookalikes")[0]
    assert (first["difference"], first["column"]) == (
        pytest.approx(difference.max().item()),
        difference.argmax().item(),
    )
    assert {(first["low_graph"], first["low_node"]), (first["high_graph"], first["high_node"])} == {
        ("aba", 0),
        ("abb", 0),
    }
    assert index.cypher("lookalikes", rounds=2) == []


def test_coverage(db, index_name):
    index = db.index(index_name, MODEL)
    index.add(make_paths("abb", "abba"))
    assert select_columns(index.cypher("coverage"), "graph", "outputs", "only_here") == [
        ("abb", 3, 2),
        ("abba", 2, 1),
    ]


@pytest.mark.parametrize("query", list_user_queries(), ids=lambda query: query.name)
def test_a_query_declares_just_the_parameters_that_it_uses(query):
    body = "\n".join(line for line in query.text.splitlines() if not line.startswith("//"))
    assert {parameter.name for parameter in query.parameters} == set(re.findall(r"(?:\$|`\{)(\w+)", body))


def test_the_command_lists_shows_and_runs_queries(index, neo4j_env):
    assert all(query.summary in run_cypher_command().output for query in list_user_queries())
    assert "MATCH" in run_cypher_command("rarest", "--show").output
    arguments = ["commonest", "--index", index.name, "--param", "rounds=0"]
    assert [line.split()[:2] for line in run_cypher_command(*arguments).output.splitlines()] == [
        ["nodes", "views"],
        ["8", "3"],
        ["3", "2"],
    ]
    result = run_cypher_command(
        "subgraph", "--index", index.name, "--param", f"view={index.views()[0].id}", "--json"
    )
    assert json.loads(result.output.splitlines()[0])["source"]["x"] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["best"], "no query 'best'. The queries are: "),
        (["rarest", "--param", "depth=1"], "no parameter 'depth'. It takes: index, rounds, limit"),
        (["rarest", "--param", "limit=-1"], "limit must be an integer"),
        (["rarest", "--param", "limit"], "NAME=VALUE"),
        (["subgraph"], "needs the parameter view"),
        (["rarest", "--index", "nowhere"], "no index 'nowhere'. There are: "),
    ],
)
def test_the_command_says_what_is_allowed(index, neo4j_env, arguments, message):
    result = run_cypher_command("--index", index.name, *arguments)
    assert result.exit_code == 1
    assert message in result.output


def test_queries_read_the_indexs_own_generation_and_not_the_last_written(db, index_name):
    index, retrained = db.index(index_name, MODEL), db.index(index_name, make_eval_model(NodeModel, seed=1))
    index.add(make_paths("abb"))
    assert retrained.cypher("coverage") == []
    retrained.add(make_paths("abba"))
    colours = "/".join(index.colours(make_path("abb"))[0])
    expected = run_per_graph(MODEL, make_path("abb"))[0].tolist()
    for handle in (index, db.index(index_name, MODEL), db.index(index_name, generation=index.model_id)):
        assert handle.cypher("counterparts", colours=colours)[0]["output"] == pytest.approx(expected)
        assert select_columns(handle.cypher("coverage"), "graph") == [("abb",)]
    assert select_columns(db.index(index_name).cypher("coverage"), "graph") == [("abba",)]


def test_a_view_keeps_an_int64_output_that_float64_would_round(db, index_name):
    graph = Data(x=torch.tensor([[2**53 + 1], [1]]))
    index = db.index(index_name, lambda x: x.clone())
    (view_id,) = index.add(graph).views
    assert index.view(view_id).output.tolist() == graph.x.tolist()
    assert index.counterparts(graph, 0)[0].output == [2**53 + 1]
