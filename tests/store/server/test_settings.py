import pytest

import gmv_graphdb as gmv
from gmv_graphdb.store.server.releases import RELEASES
from gmv_graphdb.store.server.settings import (
    BASE_JVM_OPTIONS,
    build_jvm_options,
    format_neo4j_conf,
    read_user_settings,
)


@pytest.fixture
def parse_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("GMV_NEO4J_HEAP", raising=False)

    def parse(text, encoding="utf-8"):
        path = tmp_path / "settings.conf"
        path.write_text(text, encoding=encoding)
        return read_user_settings(path)

    return parse


@pytest.mark.parametrize(
    ("text", "expected_options"),
    [
        ("", ["-Xmx2097152k"]),
        ("server.memory.heap.max_size = 1.5GiB", ["-Xmx1572864k"]),
        ("dbms.memory.heap.max_size=536870912", ["-Xmx524288k"]),
        ("server.memory.heap.initial_size=512M", ["-Xmx2097152k", "-Xms524288k"]),
        ("server.memory.heap.initial_size=4g", ["-Xmx4194304k", "-Xms4194304k"]),
        (r'server.jvm.additional=-Da=#1 "-Db=C:\my dir"', ["-Xmx2097152k", "-Da=#1", r"-Db=C:\my dir"]),
    ],
)
def test_jvm_settings_become_options(parse_settings, text, expected_options):
    assert build_jvm_options(parse_settings(text)) == [*BASE_JVM_OPTIONS, *expected_options]


def test_the_heap_variable_overrides_the_file(parse_settings, monkeypatch):
    settings = parse_settings("server.memory.heap.max_size=4g\nserver.jvm.additional=-Xmx8g")
    monkeypatch.setenv("GMV_NEO4J_HEAP", "1g")
    assert build_jvm_options(settings)[-1] == "-Xmx1048576k"


@pytest.mark.parametrize(
    "line",
    ["server.memory.heap.max_size=lots", "server.memory.heap.max_size=4", 'server.jvm.additional="-Da'],
)
def test_an_invalid_value_is_named_with_its_file(parse_settings, line):
    with pytest.raises(gmv.Error, match=rf"{line.partition('=')[0]} in .*settings\.conf"):
        parse_settings(line)


def test_another_encoding_is_refused(parse_settings):
    with pytest.raises(gmv.Error, match="UTF-8"):
        parse_settings("server.memory.heap.max_size=4g", encoding="utf-16")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.series)
def test_defaults_can_be_overridden_and_privacy_settings_cannot(parse_settings, release):
    settings = parse_settings("db.tx_log.preallocate=true\ndbms.usage_report.enabled=true")
    lines = format_neo4j_conf(release, 7687, settings).splitlines()
    assert {"db.tx_log.preallocate=true", "dbms.usage_report.enabled=false"} <= set(lines)
    assert "dbms.usage_report.enabled=true" not in lines
