"""The documented queries that start from a node of a user's graph."""

import json
import uuid

import pytest
import torch
from click.testing import CliRunner
from torch_geometric.data import Data
from torch_geometric.nn import GraphNorm, SAGEConv

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from gmv_graphdb.store.queries import quote_identifier
from gmv_graphdb.store.user_queries import list_user_queries

NODE_COUNT = 14
NODE_QUERIES = [query for query in list_user_queries() if query.identifier_names]


class Classifier(torch.nn.Module):
    """Two rounds, with float and integer results."""

    def __init__(self, seed=0, has_norm=False):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = SAGEConv(1, 8, aggr="sum"), SAGEConv(8, 3, aggr="sum")
        self.norm = GraphNorm(8) if has_norm else None
        self.eval()

    def forward(self, x, edge_index, batch):
        hidden = self.first(x, edge_index)
        scores = self.second((self.norm(hidden, batch) if self.norm else hidden).sin(), edge_index)
        return scores[:, :2], scores.argmax(dim=1), scores[:, 2]


def make_graph(seed, node_count, value_count):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(value_count, (node_count, 1), generator=generator).float()
    return Data(x, torch.randint(node_count, (2, node_count), generator=generator))


@pytest.fixture(scope="module")
def names():
    return {"label": f"A`) {uuid.uuid4().hex} //", "key": "it's {key}", "colours_property": "$node `c`"}


@pytest.fixture(scope="module")
def graph(db, names):
    data = make_graph(3, NODE_COUNT, 2)
    data.x[0] = 7  # in no view
    label, key = quote_identifier(names["label"]), quote_identifier(names["key"])
    db.driver.execute_query(f"CREATE CONSTRAINT FOR (n:{label}) REQUIRE n.{key} IS UNIQUE")
    db.driver.execute_query(
        f"UNWIND range(0, size($x) - 1) AS i CREATE (n:{label} {{{key}: i, x: $x[i]}}) "
        "WITH collect(n) AS nodes UNWIND $edges AS edge "
        "WITH nodes[edge[0]] AS source, nodes[edge[1]] AS target CREATE (source)-[:LINKS]->(target)",
        x=data.x[:, 0].tolist(),
        edges=data.edge_index.T.tolist(),
    )
    return db.graph([names["label"]], ["LINKS"], key=names["key"], features=["x"])


@pytest.fixture(scope="module")
def index(db, graph, names):
    index = db.index(f"test_{uuid.uuid4().hex}", Classifier())
    # Enough nodes that the matches at depth 0 are sampled.
    index.add([make_graph(seed, 40, 2) for seed in range(100, 108)], minimise=False)
    index.add(make_graph(0, 60, 2))
    index.write(graph, "score", output=0, colours=names["colours_property"])
    return index


def test_answers_equal_those_of_predict(db, index, graph, names):
    answer = db.index(index.name).predict(graph.to_data(), min_rounds=0)
    assert set(answer.depth) == {-1, 0, 1, 2}
    outputs = torch.column_stack(answer.output)
    for node, (route, depth) in enumerate(zip(answer.route, answer.depth, strict=True)):
        expected = {"output": pytest.approx(outputs[node].tolist(), abs=1e-5), "depth": depth, "route": route}
        assert index.cypher("node_answer", node=node, min_rounds=0, **names) == [expected] * int(depth >= 0)
        assert index.cypher("node_answer", node=node, **names) == [expected] * int(depth == 2)


def test_counterparts_and_novelty_equal_pythons(index, graph, names):
    data = graph.to_data()
    novelty = index.novelty(data).tolist()
    for node in range(NODE_COUNT):
        assert index.cypher("node_novelty", node=node, **names) == [{"novelty": novelty[node]}]
        options = {"min_rounds": node % 2, "limit": 3 + node}
        expected = [
            {name: getattr(match, name) for name in ("depth", "view", "graph", "node", "count", "output")}
            for match in index.counterparts(data, node, **options)
        ]
        assert index.cypher("node_counterparts", node=node, **options, **names) == expected


def test_lookalikes_are_the_other_nodes_with_equal_colours(index, graph, names):
    colours = index.colours(graph.to_data())
    for node in range(NODE_COUNT):
        depths = [sum(map(str.__eq__, colours[node], row)) - 1 for row in colours]
        expected = sorted(
            (-depth, other) for other, depth in enumerate(depths) if other != node and depth >= 0
        )
        rows = index.cypher("node_lookalikes", node=node, limit=NODE_COUNT, **names)
        assert [(-row["depth"], row["node"]) for row in rows] == expected
        rows = index.cypher("node_lookalikes", node=node, limit=2, **names)
        assert [-row["depth"] for row in rows] == [depth for depth, _ in expected[:2]]


def list_operators(plan):
    return [
        plan["operatorType"],
        *(name for child in plan.get("children", []) for name in list_operators(child)),
    ]


@pytest.mark.parametrize("query", NODE_QUERIES, ids=lambda query: query.name)
def test_each_cypher_version_only_seeks_and_gives_the_same_rows(db, index, names, query):
    arguments = {"index": index.name, "node": 1, **names}
    if "min_rounds" in query.text:
        arguments["min_rounds"] = 0
    expected = query.run(db.connection, arguments)
    assert expected
    for language in ["CYPHER 5", "CYPHER 25"] if db.connection.version >= (2025, 6) else [""]:
        # A client may pass an integer key as it is.
        parameters = query.bind(arguments) | {"node": 1}
        result = db.driver.execute_query(f"PROFILE {language}\n{query.render(names)}", parameters)
        assert [record.data() for record in result.records] == expected
        operators = " ".join(list_operators(result.summary.profile))
        assert "Seek" in operators
        assert "Scan" not in operators


def test_the_command_runs_and_shows_a_node_query(index, names, neo4j_env):
    options = [f"--param={name}={value}" for name, value in (names | {"node": 1}).items()]
    for name, index_options in (("node_novelty", ["--index", index.name]), ("node_lookalikes", [])):
        result = CliRunner().invoke(main, ["cypher", name, "--json", *index_options, *options])
        assert list(map(json.loads, result.stdout.splitlines())) == index.cypher(name, node=1, **names)
    text = CliRunner().invoke(main, ["cypher", "node_answer", "--show", *options]).stdout
    assert f"(source:{quote_identifier(names['label'])} " in text


def test_a_node_without_colours_is_an_error(index, names):
    for changes in ({"node": 99}, {"node": 1, "colours_property": "score"}, {"node": 1, "label": "Absent"}):
        with pytest.raises(gmv.InvalidInput, match=r"has the property.*index\.write"):
            index.cypher("node_lookalikes", **names | changes)
    with pytest.raises(gmv.Error, match="can't be used as a label"):
        index.cypher("node_answer", node=1, label="a\\u0060b")


def test_another_model_or_index_gets_no_answer_from_these_colours(db, index, index_name, names):
    for other in (db.index(index.name, Classifier(seed=1)), db.index(index_name, Classifier())):
        other.add(make_graph(3, NODE_COUNT, 2))
        assert other.cypher("node_answer", node=1, min_rounds=0, **names) == []
        other.drop(other.model_id)


def test_a_model_that_reads_the_whole_graph_has_counterparts_but_no_answer(db, graph, index_name, names):
    index, names = db.index(index_name, Classifier(has_norm=True)), names | {"colours_property": "normalised"}
    index.add(graph.to_data())
    index.write(graph, "normalised score", output=0, colours="normalised")
    assert index.cypher("node_counterparts", node=1, **names)
    assert index.cypher("node_answer", node=1, min_rounds=0, **names) == []
