import gzip
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gmv_graphdb as gmv
from gmv_graphdb.files.graphs.aiger import KINDS

# A latch that holds `a and not itself`, and an output of its inverse.
TOGGLE = b"aag 3 1 1 1 1\n2\n4 6 1\n5\n6 5 2\ni0 enable\no0 not q\nc\nmade by hand\n"


def read_record(directory, content, name="circuit.aag", **options):
    (directory / name).write_bytes(content)
    (record,) = gmv.read(directory / name, **options).records()
    return record


def list_edges(record):
    ids = record.nodes["node"].to_pylist()
    rows = zip(*record.graph.edge_index.tolist(), record.graph.edge_attr[:, 0].tolist(), strict=True)
    return sorted((ids[source], ids[target], int(inverted)) for source, target, inverted in rows)


@st.composite
def generate_circuits(draw):
    """One circuit as text and as binary, and its edges."""
    inputs, latches = draw(st.sampled_from([1, 3, 70, 9000])), draw(st.integers(0, 3))
    first = inputs + latches + 1
    gates = [
        (2 * variable, *sorted(draw(st.tuples(*[st.integers(0, 2 * variable - 1)] * 2)), reverse=True))
        for variable in range(first, first + draw(st.integers(0, 12)))
    ]
    max_variable = first - 1 + len(gates)
    signal = st.integers(0, 2 * max_variable + 1)
    states, outputs = [draw(signal) for _ in range(latches)], draw(st.lists(signal, max_size=3))
    counts = f"{max_variable} {inputs} {latches} {len(outputs)} {len(gates)}"
    text = [f"aag {counts}", *(2 * n + 2 for n in range(inputs))]
    text += [f"{2 * (inputs + n + 1)} {state}" for n, state in enumerate(states)]
    text += [*outputs, *("{} {} {}".format(*gate) for gate in draw(st.permutations(gates)))]
    binary = bytearray("".join(f"{line}\n" for line in [f"aig {counts}", *states, *outputs]).encode())
    for literal, left, right in gates:
        for delta in (literal - left, left - right):
            while delta >= 128:
                binary.append(delta & 127 | 128)
                delta >>= 7
            binary.append(delta)
    names = ["0", *(f"i{n}" for n in range(inputs)), *(f"l{n}" for n in range(latches))]
    names += [str(gate[0]) for gate in gates]
    consumers = [(f"l{n}", state) for n, state in enumerate(states)]
    consumers += [(f"o{n}", output) for n, output in enumerate(outputs)]
    consumers += [(str(gate), literal) for gate, *pair in gates for literal in pair]
    expected = sorted((names[literal // 2], consumer, literal % 2) for consumer, literal in consumers)
    return "".join(f"{line}\n" for line in text).encode(), bytes(binary), expected


@given(generate_circuits())
def test_text_and_binary_files_give_the_circuits_edges(directory, circuit):
    text, binary, expected = circuit
    assert list_edges(read_record(directory, text)) == expected
    assert list_edges(read_record(directory, binary, "circuit.aig")) == expected


def test_nodes_have_their_symbols_kinds_and_inverted_inputs(directory):
    record = read_record(directory, TOGGLE)
    assert record.nodes["node"].to_pylist() == ["enable", "l0", "6", "not q"]
    assert [KINDS[kind] for kind in record.graph.x[:, :5].argmax(1)] == ["input", "latch", "and", "output"]
    assert record.graph.x[:, 5:].argmax(1).tolist() == [0, 0, 1, 1]
    assert list_edges(record) == [("6", "l0", 0), ("enable", "6", 0), ("l0", "6", 1), ("l0", "not q", 1)]


def test_properties_are_outputs(directory):
    record = read_record(directory, b"aag 1 1 0 0 0 1 1 1 1\n2\n3\n2\n2\n2\n3\n1\nb0 never\nc0 assumed\n")
    assert record.nodes["node"].to_pylist() == ["0", "i0", "never", "assumed", "j0.0", "j0.1", "f0"]
    assert record.graph.edge_attr[:, 0].tolist() == [1, 0, 0, 1, 1]


def test_variables_may_be_sparse(directory):
    assert list_edges(read_record(directory, b"aag 99999999999 1 0 1 0\n199999999998\n199999999999\n")) == [
        ("i0", "o0", 1)
    ]


@pytest.mark.parametrize(
    "content",
    [TOGGLE.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + TOGGLE, TOGGLE.replace(b"\n", b" \n\n"), TOGGLE[:-16]],
)
def test_an_edited_text_file_reads_like_the_clean_one(directory, content):
    assert list_edges(read_record(directory, content)) == list_edges(read_record(directory, TOGGLE))


def test_options_add_reverse_edges_and_drop_edge_features(directory):
    graph = read_record(directory, gzip.compress(TOGGLE), "c.aag.gz", undirected=True, edge_columns=[]).graph
    assert graph.is_undirected() and graph.num_edges == 8 and graph.edge_attr is None
    with pytest.raises(gmv.Error, match="--hetero does not apply"):
        read_record(directory, TOGGLE, hetero=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"module top;", "AIGER header"),
        (b"aig 3 2 0 1 1\n6\n\x02", "truncated at gate 1 of 1"),
        (b"aig 3 2 0 1 1\n6\n\x07\x00", "gate 1 is corrupt"),
        (b"aig 3 2 0 1 1\n6\n" + b"\xff" * 20, "five bytes"),
        (b"aag 3 2 0 1 1\n2\n4\n6\n6 2 x\n", "gate 1 of 1 is '6 2 x'"),
        (b"aag 4 2 0 1 1\n2\n4\n6\n6 2 8\n", "literal 8, which it never defines"),
        (b"aag 3 2 0 1 1\n2\n2\n6\n6 2 2\n", "literal 2 twice"),
        (b"aag 3 2 0 1 0\n2\n4\n2\n6 2 4\n", "follows its last gate"),
    ],
)
def test_a_corrupt_file_is_refused_with_its_name_and_the_cause(directory, content, cause):
    with pytest.raises(gmv.Error, match=rf"circuit\.aag.*{cause}"):
        read_record(directory, content)


@pytest.mark.parametrize(
    "content",
    [
        b"aig 4000000000 0 0 0 4000000000\n",
        b"aig 90000000 0 0 0 90000000\n",
        b"aig 90000000 90000000 0 0 0\n",
        b"aag 1 1 0 0 0 0 0 1\n2\n99999999999\n",
    ],
)
def test_a_header_that_claims_too_much_allocates_nothing(directory, content):
    read_record(directory, TOGGLE)
    tracemalloc.start()
    try:
        with pytest.raises(gmv.Error, match=r"limit|truncated"):
            read_record(directory, content)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("original", [TOGGLE, b"aig 4 1 1 1 2 1\n6 0\n9\n3\n\x01\x03\x02\x04i0 a\n"])
def test_corruption_gives_valid_graphs_or_a_gmv_error(directory, fuzz, original):
    fuzz(original, lambda content: [read_record(directory, content)], 150)


def test_a_real_adder_adds(shared_data):
    (record,) = gmv.read(shared_data / "circuits" / "adder.aig").records()
    graph, ids = record.graph, record.nodes["node"].to_pylist()
    a, b = 3**80, 7**45
    values = {
        f"{name}[{bit}]": number >> bit & 1 for name, number in (("a", a), ("b", b)) for bit in range(128)
    }
    for source, target, inverted in torch.cat([graph.edge_index, graph.edge_attr.T.long()]).T.tolist():
        values[ids[target]] = values.get(ids[target], 1) & (values[ids[source]] ^ inverted)
    assert sum(values[f"f[{bit}]"] << bit for bit in range(128)) + (values["cOut"] << 128) == a + b
