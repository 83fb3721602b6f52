import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from neo4j.spatial import CartesianPoint
from neo4j.time import Duration
from neo4j.vector import Vector
from torch_geometric.transforms import ToUndirected

import gmv_graphdb as gmv
from gmv_graphdb.live.features import declare_feature, encode_features
from gmv_graphdb.store.queries import quote_identifier


def list_edges(edge_index):
    return sorted(map(tuple, edge_index.t().tolist()))


def add_shops(sandbox):
    sandbox.create_accounts(
        [{"id": 1, "size": 1}, {"id": 2, "size": 2}], [(1, 2, {"sum": 1}), (1, 2, {"sum": 2})]
    )
    sandbox.run_query(
        "MATCH (a:Account {id: 2}) "
        "CREATE (a)-[:PAID {sum: 5}]->(:Shop {code: 'b', stars: 4})-[:KNOWS]->(:Shop {code: 'a', stars: 3})"
    )
    key = {sandbox.account: "id", sandbox.shop: "code"}
    features = {sandbox.account: ["size"], sandbox.shop: ["stars"]}
    return {"key": key, "features": features, "types": [sandbox.paid, sandbox.knows]}


def test_properties_become_features_in_the_order_given_and_rows_follow_the_keys(sandbox):
    sandbox.create_accounts(
        [
            {"id": "b", "tier": "gold", "ok": True, "at": [1.5, 2.0], "tags": ["x", "y"]},
            {"id": "a", "tier": "tin", "at": [3, 4], "tags": []},
            {"id": "é", "ok": float("nan"), "tags": ["y"]},
        ],
        [("a", "b")],
    )
    data = sandbox.declare_graph(
        features=["ok", "tier", "at", "tags"],
        categories={"tier": ["tin", "silver", "gold"], "tags": ["x", "y"]},
        defaults={"ok": False, "tier": None, "at": -1},
    ).to_data()
    assert data.node_id == ["a", "b", "é"]
    assert data.x.tolist() == [
        [0, 1, 0, 0, 3, 4, 0, 0],
        [1, 0, 0, 1, 1.5, 2, 1, 1],
        [0, 0, 0, 0, -1, -1, 0, 1],
    ]
    assert data.x.dtype == torch.float32


def test_parallel_edges_loops_and_hubs_survive_small_pages(sandbox, small_pages):
    edges = [(i, 3) for i in range(14)] + [(5, 6), (5, 6), (3, 3), (13, 0)]
    sandbox.create_accounts(
        ({"id": i, "size": i} for i in range(14)), ((a, b, {"sum": a + b / 100}) for a, b in edges)
    )
    data = sandbox.declare_graph(edge_features=["sum"], edge_weight="sum", dtype=torch.float64).to_data()
    assert data.x.flatten().tolist() == data.node_id == list(range(14))
    assert list_edges(data.edge_index) == sorted(edges)
    assert torch.equal(data.edge_weight, data.edge_index[0] + data.edge_index[1].double() / 100)
    assert torch.equal(data.edge_attr, data.edge_weight[:, None])


def test_several_labels_and_types_make_one_graph_and_exclude_other_nodes(sandbox):
    sandbox.create_index(sandbox.shop)
    sandbox.run_query(
        "CREATE (a:Account {id: 1})-[:KNOWS]->(:Shop {id: 0})-[:PAID]->(b:Shop:Account {id: 2}), "
        "(b)-[:PAID]->(a)<-[:PAID]-(:Bystander {tag: $tag})",
        tag=sandbox.tag,
    )
    data = sandbox.db.graph(
        [sandbox.account, sandbox.shop], [sandbox.paid, sandbox.knows], "id", edge_type=True
    ).to_data()
    sandbox.run_query("MATCH (n:Bystander {tag: $tag}) DETACH DELETE n", tag=sandbox.tag)
    assert data.x.tolist() == [[1]] * 3
    assert sorted(zip(*data.edge_index.tolist(), data.edge_type.tolist(), strict=True)) == [
        (0, 2, 0),
        (1, 0, 1),
        (2, 1, 0),
    ]


def test_features_by_label_give_hetero_data_with_the_edge_types_that_occur(sandbox):
    data = sandbox.db.graph(**add_shops(sandbox)).to_data()
    account, shop = sandbox.account, sandbox.shop
    assert data.edge_types == [
        (account, sandbox.paid, account),
        (account, sandbox.paid, shop),
        (shop, sandbox.knows, shop),
    ]
    assert data[shop].node_id == ["a", "b"]
    assert data[shop].x.tolist() == [[3], [4]]
    assert list_edges(data[account, sandbox.paid, shop].edge_index) == [(1, 1)]


@pytest.mark.parametrize("hetero", [False, True])
def test_undirected_is_pygs_transform_of_the_directed_graph(sandbox, hetero):
    options = add_shops(sandbox) | {"edge_features": {sandbox.paid: ["sum"]}}
    sandbox.run_query("MATCH (a:Account {id: 1}) CREATE (a)-[:PAID {sum: 7}]->(a)")
    if not hetero:
        options = {"labels": [sandbox.account], "key": "id", "edge_features": ["sum"]}
    expected = ToUndirected()(sandbox.db.graph(**options).to_data())
    actual = sandbox.db.graph(**options, undirected=True).to_data()
    for found, expected_store in zip(actual.edge_stores, expected.edge_stores, strict=True):
        assert found._key == expected_store._key
        torch.testing.assert_close(found.to_dict(), expected_store.to_dict())


def test_a_function_gets_the_properties_as_a_table(sandbox, small_pages):
    sandbox.create_chain(9)
    data = sandbox.declare_graph(features=lambda table: table[["size", "id"]] * 2).to_data()
    assert data.x.tolist() == [[i % 3 * 2, i * 2] for i in range(9)]


def test_a_null_on_a_relationship_is_reported_with_its_endpoints(sandbox):
    sandbox.create_accounts(
        [{"id": 1, "size": 1}, {"id": 2, "size": 1}], [(1, 2, {"sum": 3}), (2, 1), (1, 1, {"sum": 4})]
    )
    with pytest.raises(gmv.Error, match=r"'sum' is null on the PAID.* from .* id = 2 to .* id = 1"):
        sandbox.declare_graph(edge_weight="sum").to_data()
    assert sandbox.declare_graph(edge_weight="sum", defaults={"sum": 9}).to_data().edge_weight.tolist() == [
        4,
        9,
        3,
    ]


def test_special_characters_in_identifiers_are_escaped(sandbox):
    label, type_ = f"счёт `{sandbox.tag}`) DETACH DELETE n //", f"払う {{label}}`|`{sandbox.tag}"
    key, feature = "the `key`", "$size {key}"
    sandbox.create_index(label, key)
    sandbox.run_query(
        f"CREATE (a:{quote_identifier(label)})-[:{quote_identifier(type_)}]->(b:{quote_identifier(label)}) "
        "SET a = $a, b = $b",
        a={key: "x'", feature: 1},
        b={key: "y`", feature: 2},
    )
    data = sandbox.db.graph([label], [type_], key, [feature]).to_data()
    assert (data.node_id, data.x.tolist(), list_edges(data.edge_index)) == (
        ["x'", "y`"],
        [[1], [2]],
        [(0, 1)],
    )


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        (None, {"labels": ["Acount"]}, "no label 'Acount'"),
        (None, {"types": ["PAYED"]}, "no relationship type 'PAYED'"),
        (None, {"features": ["sise"]}, "has the property 'sise'.*with id = .* has: 'id', 'size'"),
        (None, {"features": ["never seen"], "defaults": {"never seen": 0}}, "has the property 'never seen'"),
        (None, {"key": "number"}, "has the property 'number'"),
        (None, {"edge_features": ["cost"]}, "has the property 'cost'"),
        (None, {"labels": ["A\\u0060"]}, "backslash"),
        (None, {"categories": {"tier": ["gold"]}}, "`categories` names 'tier'"),
        (None, {"categories": {"size": {0, 1, 2}}}, "must be a list"),
        (None, {"categories": {"size": [0, 1]}}, "'size' is 2 on .* id = 2, which is not among"),
        (None, {"defaults": {"size": "none"}}, "default 'none' of 'size' must be a number"),
        (None, {"features": lambda table: table["sise"]}, "KeyError: 'sise'"),
        (None, {"features": lambda table: torch.ones(2, 1)}, "one row a node"),
        (None, {"features": lambda table: table, "row_wise": True}, "needs `properties`"),
        (None, {"features": lambda table: table / 2, "dtype": torch.long}, "0.5, which dtype int64 can't"),
        ({"size": 1}, {}, "key 'id' is null on the .* elementId"),
        ({"id": "seven", "size": 1}, {}, "key 'id' is ('seven'|[0-5]) on .* all integers or all text"),
        ({"id": 2.5, "size": 1}, {}, "key 'id' is 2.5"),
        ({"id": 1, "size": 1}, {}, "key 'id' is repeated.* id = 1"),
        ({"id": 3, "size": 1}, {}, "key 'id' is repeated.* id = 3"),
        ({"id": 70}, {}, "'size' is null on .* id = 70.*defaults="),
        ({"id": 70}, {"features": lambda table: table[["size"]]}, r"NaN for .* id = 70, on which \['size'\]"),
        ({"id": 70, "size": "big"}, {}, "'size' is the text 'big' on .* id = 70.*categories="),
        ({"id": 70, "size": [1, 2]}, {}, "'size' is of uneven length.* id = "),
        ({"id": 70, "size": 0.5}, {"dtype": torch.long}, "id = 70, which int64 can't hold"),
    ],
)
def test_invalid_input_is_reported_with_an_example(sandbox, small_pages, node, options, message):
    sandbox.create_chain(6)
    sandbox.create_accounts([node] if node else [])
    with pytest.raises(gmv.Error, match=message):
        sandbox.declare_graph(**options).to_data()


@pytest.mark.parametrize("value", [CartesianPoint((1.0, 2.0)), Duration(days=3), [Duration(days=3)]])
def test_points_and_durations_are_not_features(sandbox, value):
    sandbox.create_accounts([{"id": 1, "size": value}])
    with pytest.raises(gmv.Error, match="which is not a number"):
        sandbox.declare_graph(types=None).to_data()


def test_a_vector_gives_a_column_for_each_coordinate():
    # Community Edition can't store a VECTOR, so these are the driver's values.
    values = [Vector([1.5, 2.0], "f32"), None, Vector([3, 4], "i8"), [5, 6]]
    feature = declare_feature("embedding", values[0], None, 0, True)
    matrix = encode_features([feature], {"embedding": values}, len(values), np.dtype("f4"), str)
    assert matrix.tolist() == [[1.5, 2], [0, 0], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    "options", [{"defaults": {"size": 0.0}}, {"features": lambda table: table[["size"]].fillna(0)}]
)
def test_large_integers_stay_exact_beside_floats_and_nulls(sandbox, options):
    sandbox.create_accounts([{"id": 0, "size": 2**53 + 1}, {"id": 1, "size": 2.0}, {"id": 2}], [(0, 1)])
    assert sandbox.declare_graph(dtype=torch.int64, **options).to_data().x.tolist() == [[2**53 + 1], [2], [0]]


@pytest.mark.parametrize("page_size", [3, 4, 100])
def test_text_keys_whose_utf8_and_utf16_orders_differ(sandbox, monkeypatch, page_size):
    monkeypatch.setattr("gmv_graphdb.store.live.pages.PAGE_NODES", page_size)
    keys = sorted(
        prefix + last for prefix in ("", "a", "\uff41") for last in "z\ue000\uffe5\U0001f600\U00020000"
    )
    edges = [(i - 1, i) for i in range(1, len(keys))]
    sandbox.create_accounts(({"id": key, "size": 1} for key in keys), ((keys[a], keys[b]) for a, b in edges))
    data = sandbox.declare_graph().to_data()
    assert (data.node_id, list_edges(data.edge_index)) == (keys, edges)


def test_text_keys_are_not_paged_after_their_index_is_dropped(sandbox, small_pages):
    sandbox.create_accounts(({"id": i, "handle": chr(0x1F600 + i), "size": 1} for i in range(9)), [(0, 1)])
    sandbox.run_query(f"CREATE INDEX handle_{sandbox.tag} FOR (n:Account) ON (n.handle)")
    try:
        graph = sandbox.declare_graph(key="handle")
    finally:
        sandbox.run_query(f"DROP INDEX handle_{sandbox.tag}")
    with pytest.raises(gmv.Error, match="has no index"):
        graph.to_data()


@pytest.mark.parametrize("hetero", [False, True])
def test_default_types_are_resolved_at_each_read(sandbox, hetero):
    sandbox.create_accounts({"id": i, "size": 1} for i in range(2))
    graph = sandbox.declare_graph(
        types=None, key={sandbox.account: "id"} if hetero else "id", edge_weight="sum"
    )
    assert graph.to_data().num_edges == 0
    for count, type_ in enumerate(["PAID", "KNOWS"], 1):
        sandbox.run_query(
            f"MATCH (a:Account {{id: 0}}), (b:Account {{id: 1}}) CREATE (a)-[:{type_} {{sum: 3}}]->(b)"
        )
        weights = [store.edge_weight for store in graph.to_data().edge_stores]
        assert torch.cat(weights).tolist() == [3] * count


def test_a_new_type_does_not_renumber_edge_type(sandbox):
    sandbox.create_chain(2)
    graph = sandbox.declare_graph(types=None, edge_type=True)
    sandbox.run_query("MATCH (a:Account {id: 0}) CREATE (a)-[:KNOWS]->(a)")
    with pytest.raises(gmv.Error, match=r"KNOWS.* now joins .* Pass `types`"):
        graph.to_data()


def test_a_property_becomes_the_training_target(sandbox, small_pages):
    sandbox.create_chain(6)
    sandbox.run_query(
        "MATCH (n:Account) WHERE n.id > 3 SET n.fraud = n.id = 5, n.tier = 't' + n.id, n.at = [n.id, 0.5]"
    )
    graph = sandbox.declare_graph()
    for name, options, expected in [
        ("size", {}, [0, 1, 2, 0, 1, 2]),
        ("fraud", {"y_default": -1}, [-1, -1, -1, -1, 0, 1]),
        ("fraud", {"y_default": -1.0}, [-1.0, -1, -1, -1, 0, 1]),
        ("tier", {"y_default": -1, "y_classes": ["t5", "t4"]}, [-1, -1, -1, -1, 1, 0]),
        ("at", {"y_default": 0}, [[0, 0]] * 4 + [[4, 0.5], [5, 0.5]]),
    ]:
        torch.testing.assert_close(graph.to_data(name, **options).y, torch.tensor(expected))
    for name, options, message in [
        ("fraud", {}, "null on .* id = 0.*y_default"),
        ("fraut", {"y_default": -1}, "null on every node"),
        ("tier", {"y_default": -1}, "'t4' on .*y_classes"),
        ("tier", {"y_default": -1, "y_classes": ["t4"]}, "'t5' on .*y_classes"),
        ({"Other": "size"}, {}, "must be a property name"),
    ]:
        with pytest.raises(gmv.Error, match=message):
            graph.to_data(name, **options)


def test_the_training_target_may_be_given_by_label(sandbox):
    data = sandbox.db.graph(**add_shops(sandbox)).to_data(y={sandbox.shop: "stars"})
    assert data[sandbox.shop].y.tolist() == [3, 4]
    assert "y" not in data[sandbox.account]
    assert data[sandbox.account].node_id == [1, 2]


def test_a_key_without_an_index_gets_a_statement_that_creates_one(sandbox):
    sandbox.create_accounts([{"id": 1, "size": 1, "iban": "x"}, {"id": 2, "size": 1, "iban": "y"}], [(1, 2)])
    with pytest.raises(gmv.Error, match="has no index") as error:
        sandbox.declare_graph(key="iban")
    sandbox.run_query(re.search("CREATE .*", str(error.value))[0])
    try:
        assert sandbox.declare_graph(key="iban").to_data().node_id == ["x", "y"]
    finally:
        [row] = sandbox.run_query(
            "SHOW CONSTRAINTS YIELD name, labelsOrTypes WHERE labelsOrTypes = [$l] RETURN name",
            l=sandbox.account,
        )
        sandbox.run_query(f"DROP CONSTRAINT {row['name']}")


@pytest.mark.parametrize("defaults", [{}, {"size": -1, "sum": -1}])
def test_concurrent_deletions_give_no_dangling_edge_and_no_default(sandbox, defaults):
    count = 3000
    sandbox.create_chain(count)
    sandbox.run_query("MATCH (a:Account)-[r:PAID]->() SET r.sum = a.id")
    graph, done = sandbox.declare_graph(edge_weight="sum", defaults=defaults), threading.Event()

    def edit_graph():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            ids = list(range(1 + step % 20, count - 1, 20))
            sandbox.run_query("MATCH (old:Account) WHERE old.id IN $ids DETACH DELETE old", ids=ids)
            sandbox.run_query(
                "UNWIND $ids AS id MATCH (a:Account {id: id - 1}), (b:Account {id: id + 1}) "
                "CREATE (a)-[:PAID {sum: id - 1}]->(:Account {id: id, size: id % 3})-[:PAID {sum: id}]->(b)",
                ids=ids,
            )

    with ThreadPoolExecutor(1) as pool:
        editing = pool.submit(edit_graph)
        try:
            for _ in range(20):
                data = graph.to_data()
                keys = torch.tensor(data.node_id)
                source, target = keys[data.edge_index]
                assert torch.equal(target, source + 1)
                assert torch.equal(data.edge_weight, source.float())
                assert torch.equal(data.x.flatten(), keys.float() % 3)
        finally:
            done.set()
        editing.result()
