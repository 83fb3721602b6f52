import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gmv_graphdb as gmv


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory that all the examples of a property test can write to."""
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="session")
def corrupt():
    """Return a strategy for `content` with one to three deletions, replacements or insertions."""

    @st.composite
    def corrupt_bytes(draw, content):
        content = bytearray(content)
        insertions = st.sampled_from(
            [b"", b"\n", b"0", b"-1", b"9" * 11, b"9" * 30, b"\xff", b'"', b",", b" ", b"<"]
        )
        for _ in range(draw(st.integers(1, 3))):
            start = draw(st.integers(0, len(content)))
            length = draw(st.sampled_from([0, 1, 1, 1, 4, len(content)]))
            content[start : start + length] = draw(insertions | st.binary(min_size=1, max_size=1))
        return bytes(content)

    return corrupt_bytes


@pytest.fixture(scope="session")
def fuzz(corrupt):
    """Return a function that passes corrupted copies of `content` to `read_records`.

    Each must give valid graphs or a `gmv.Error`, and both outcomes must occur.
    """

    def fuzz_reader(content, read_records, max_examples=100):
        outcomes = set()

        @settings(max_examples=max_examples)
        @example(content + b"\n")
        @given(corrupt(content).filter(lambda corrupted: corrupted != content))
        def check_example(corrupted):
            try:
                records = read_records(corrupted)
            except gmv.Error:
                outcomes.add("refused")
                return
            for record in records:
                outcomes.add("refused" if record.error else "read")
                if not record.error:
                    assert record.graph.validate()
                    assert record.nodes is None or len(record.nodes) == record.graph.num_nodes

        check_example()
        assert outcomes == {"read", "refused"}

    return fuzz_reader
