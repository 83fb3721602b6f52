import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gmv_graphdb as gmv

TWO_GRAPHS = b"""<graphml>
<key id="a" for="node" attr.name="size" attr.type="double"><default>7</default></key>
<graph id="first" edgedefault="directed">
  <node id="007"><data key="a">1</data></node><node id="b"/>
  <edge id="e" source="007" target="b"/><edge id="e" source="007" target="b"/>
</graph>
<graph id="second"><node id="x"><graph><node id="inner"/></graph></node>
<edge source="x" target="inner"/></graph>
</graphml>"""


def read_records(directory, content, **options):
    (directory / "g.graphml").write_bytes(content)
    return list(gmv.read(directory / "g.graphml", **options).records())


def serialise_graph(graph):
    return "\n".join(nx.generate_graphml(graph)).encode()


def test_each_graph_keeps_its_ids_defaults_parallel_edges_and_nested_nodes(directory):
    first, second = read_records(directory, TWO_GRAPHS)
    assert first.columns == {"graph": "first"} and first.nodes["node"].to_pylist() == ["007", "b"]
    assert first.graph.x.tolist() == [[1], [7]] and first.graph.edge_index.tolist() == [[0, 0], [1, 1]]
    assert second.nodes["node"].to_pylist() == ["x", "inner"]
    assert second.graph.edge_index.tolist() == [[0, 1], [1, 0]]


def test_features_are_numbers_by_name_then_the_type(directory):
    graph = nx.Graph()
    graph.add_node("a", f10=1, f2=0.5, Type="user", label=1, name="Ann")
    graph.add_node("b", f2=2, Type="shop")
    graph.add_edge("a", "b", weight=3, relation="buys")
    (record,) = read_records(
        directory, serialise_graph(graph), node_types="shop,user", edge_types="sells,buys"
    )
    assert record.graph.x.tolist() == [[0.5, 1, 0, 1], [2, 0, 1, 0]]
    assert record.graph.edge_weight.tolist() == [3, 3] and record.graph.edge_type.tolist() == [1, 1]
    assert record.nodes["name"].to_pylist() == ["Ann", None]


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1),
    st.sampled_from([nx.Graph, nx.MultiDiGraph]),
)
def test_edges_are_those_that_networkx_saved(directory, pairs, kind):
    graph = kind(pairs)
    (record,) = read_records(directory, serialise_graph(graph))
    ids = [int(name) for name in record.nodes["node"].to_pylist()]
    assert sorted((ids[a], ids[b]) for a, b in record.graph.edge_index.T) == sorted(
        graph.to_directed().edges()
    )


def make_document(keys, body, edgedefault="directed"):
    namespaces = 'xmlns="http://graphml.graphdrawing.org/xmlns" xmlns:y="http://www.yworks.com/xml/graphml"'
    return (
        f'<graphml {namespaces}>{keys}\n<graph edgedefault="{edgedefault}">{body}</graph></graphml>'.encode()
    )


def make_key(name, domain="node", value_type=None, default=""):
    declared_type = f'attr.type="{value_type}"' if value_type else ""
    return f'<key id="{name}" for="{domain}" attr.name="{name}" {declared_type}>{default}</key>'


def make_element(tag, attributes, **values):
    data = "".join(f'<data key="{key}">{value}</data>' for key, value in values.items())
    return f"<{tag} {attributes}>{data}</{tag}>"


DIRECTIONS = {
    "": None,
    'directed="true"': True,
    'directed="0"': False,
    'type="directed"': True,
    'type="undirected"': False,
}


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from(list(DIRECTIONS)), st.booleans())
    ),
    st.sampled_from(["directed", "undirected"]),
    st.sampled_from(["directed", "undirected"]),
)
def test_each_edge_has_its_own_direction_or_that_of_the_enclosing_graph(directory, edges, outer, inner):
    markup = {False: "", True: ""}
    expected = []
    for source, target, attribute, is_nested in edges:
        markup[is_nested] += f'<edge source="{source}" target="{target}" {attribute}/>'
        is_directed = DIRECTIONS[attribute] if attribute else (inner if is_nested else outer) == "directed"
        expected += (
            [[source, target]] if is_directed or source == target else [[source, target], [target, source]]
        )
    nested = f'<graph edgedefault="{inner}"><node id="1"/><node id="2"/>{markup[True]}</graph>'
    (record,) = read_records(
        directory, make_document("", f'{markup[False]}<node id="0">{nested}</node>', outer)
    )
    assert sorted(record.graph.edge_index.T.tolist()) == sorted(expected)


def test_keys_may_be_shared_and_defaults_empty(directory):
    keys = make_key("weight", "all", "double", "<default>2</default>")
    keys += make_key("age", "node", "int", "<default/>") + make_key("age", "edge", "string")
    keys += make_key("seen", "node", "boolean")
    body = make_element("node", 'id="a"', age=" 3 ", seen="\n True\n", weight="0x1.8p+1") + '<node id="b"/>'
    body += make_element("edge", 'source="a" target="b"', age="old")
    (record,) = read_records(directory, make_document(keys, body))
    assert record.graph.x.tolist() == [[3, 1, 3], [0, 0, 2]]
    assert record.graph.edge_weight.tolist() == [2]


def test_yed_drawing_data_is_not_a_feature(directory):
    keys = make_key("x", value_type="int") + '<key id="shape" for="node" yfiles.type="nodegraphics"/>'
    keys += '<key id="z" attr.name="zOrder" attr.type="int" y:attr.uri="zOrder"><default>5</default></key>'
    shape = '<y:ShapeNode><y:Geometry x="250.5" y="9"/></y:ShapeNode>'
    (record,) = read_records(directory, make_document(keys, make_element("node", 'id="a"', x=4, shape=shape)))
    assert record.graph.x.tolist() == [[4]] and record.nodes.column_names == ["node", "x"]


def test_gephi_drawing_data_is_a_feature_only_on_request(directory):
    keys = "".join(make_key(name, value_type="float") for name in ("age", "r", "size", "x", "y"))
    keys += '<key id="edgelabel" for="edge" attr.name="Edge Label" attr.type="string"/>'
    content = make_document(keys, make_element("node", 'id="a"', age=30, r=153, size=10, x=-4, y=8))
    assert read_records(directory, content)[0].graph.x.tolist() == [[30]]
    assert read_records(directory, content, node_columns="x,y")[0].graph.x.tolist() == [[-4, 8]]


@pytest.mark.parametrize("export_format", ["cypher-shell", "gephi", "tinkerpop"])
def test_apoc_labels_are_the_types_in_each_export_format(directory, export_format):
    node_key, edge_key = {"gephi": ("TYPE", "TYPE"), "tinkerpop": ("labelV", "labelE")}.get(
        export_format, ("labels", "label")
    )
    is_tinkerpop = export_format == "tinkerpop"
    keys = make_key(node_key) + make_key(edge_key, "edge") + make_key("type") + make_key("type", "edge")
    keys += make_key("born", value_type="long" if is_tinkerpop else None)
    body = ""
    for node_id, labels in (("n0", "Person"), ("n1", "Actor:Person")):
        attributes = f'id="{node_id}"' + ("" if is_tinkerpop else f' labels=":{labels}"')
        values = {node_key: labels if is_tinkerpop else f":{labels}"}
        body += make_element("node", attributes, born=1964, type="retired", **values)
    attributes = 'source="n0" target="n1"' + ("" if is_tinkerpop else ' label="KNOWS"')
    body += make_element("edge", attributes, type="work", **{edge_key: "KNOWS"})
    options = {"node_types": "Person,Actor:Person", "edge_types": "PAID,KNOWS"}
    (record,) = read_records(directory, make_document(keys, body), **options)
    assert record.graph.x.tolist() == [[1964, 1, 0], [1964, 0, 1]]
    assert record.graph.edge_type.tolist() == [1]


def test_node_labels_do_not_hide_an_edge_type_attribute(directory):
    body = '<node id="a" labels=":Person"/>' + make_element("edge", 'source="a" target="a"', type="KNOWS")
    (record,) = read_records(
        directory, make_document(make_key("type", "edge"), body), edge_types="PAID,KNOWS"
    )
    assert record.graph.edge_type.tolist() == [1]


@pytest.mark.parametrize(
    ("markup", "cause"),
    [
        ('<node id="a"/>', "a node repeats the id 'a'"),
        ('<edge source="a" target="c"/>', "an edge's target is 'c'"),
        ('<edge source="a" target="a" directed="yes"/>', "directed is 'yes'"),
        (make_element("node", 'id="b"', age="old"), "'age' is 'old', not a 64-bit integer"),
        (make_element("node", 'id="b"', size=1), "key 'size' has no <key>"),
        ("<hyperedge/>", "<hyperedge> is unsupported"),
    ],
)
def test_an_invalid_element_is_reported_with_its_line_number(directory, markup, cause):
    with pytest.raises(gmv.Error, match=f"line 4: {cause}"):
        read_records(
            directory, make_document(make_key("age", value_type="int"), f'<node id="a"/>\n\n{markup}')
        )


def test_an_invalid_graph_fails_only_its_record(directory):
    first, second = read_records(directory, TWO_GRAPHS.replace(b'target="inner"', b'target="gone"'))
    assert first.error is None and "'gone'" in second.error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'<!DOCTYPE g [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><graphml>&b;</graphml>', "DOCTYPE"),
        (b"<graphml>" + b"<graph><node>" * 5000 + b"</node></graph>" * 5000 + b"</graphml>", "nest deeper"),
        (TWO_GRAPHS[:200], "line 5"),
        (b"<html/>", "no <graph>"),
    ],
    ids=["entities", "nesting", "cut", "other"],
)
def test_an_unsafe_or_malformed_file_is_refused(directory, content, cause):
    with pytest.raises(gmv.Error, match=cause):
        read_records(directory, content)


def test_corruption_gives_valid_graphs_or_a_gmv_error(directory, fuzz):
    fuzz(TWO_GRAPHS, lambda content: read_records(directory, content), 200)


def test_description_lists_ignored_attributes(tmp_path):
    graph = nx.DiGraph([("a", "a", {"weight": 2, "cost": 3})])
    graph.add_node("a", age=1, embedding="[1, 2]")
    nx.write_graphml(graph, tmp_path / "graph.xml")
    description = gmv.read(tmp_path / "graph.xml").describe()
    assert "ignored node data 'embedding'; ignored edge data 'cost'" in description
