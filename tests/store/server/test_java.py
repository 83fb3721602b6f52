import os

import pytest

import gmv_graphdb as gmv
from gmv_graphdb.store.server.java import find_java
from gmv_graphdb.store.server.local import LocalServer
from gmv_graphdb.store.server.releases import get_release

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the fake Java executables are shell scripts")


@pytest.fixture
def install_java(monkeypatch, tmp_path):
    """Hides the real runtimes. Installs fakes of the given versions in JAVA_HOME, PATH and the system."""
    monkeypatch.delenv("GMV_NEO4J_SERIES", raising=False)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path / "java_home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr("gmv_graphdb.store.server.java._SYSTEM_JAVA_HOMES", str(tmp_path / "system*"))

    def install(**versions):
        for location, version in versions.items():
            executable = tmp_path / location / "bin" / "java"
            executable.parent.mkdir(parents=True, exist_ok=True)
            executable.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\" 2025-04-15' >&2\n")
            executable.chmod(0o755)

    return install


def test_without_java_the_error_says_how_to_install_it(install_java, own_home):
    with pytest.raises(gmv.Error, match=r"needs Java 17 or later.*conda install"):
        gmv.connect(home=own_home)


def test_an_old_java_is_named(install_java, own_home):
    install_java(path="1.8.0_402")
    with pytest.raises(gmv.Error, match="is Java 8"):
        gmv.connect(home=own_home)


@pytest.mark.parametrize(
    ("series", "versions", "expected_location"),
    [
        ("5.26", {"java_home": "17.0.15", "path": "21"}, "java_home"),
        ("2026", {"java_home": "17.0.15", "path": "25"}, "path"),
        ("5.26", {"java_home": "25", "path": "25", "system": "17"}, "system"),
        ("5.26", {"java_home": "27", "path": "25", "system": "11"}, "path"),
        ("2026", {"java_home": "26"}, "java_home"),
    ],
)
def test_java_is_chosen_to_suit_the_series(install_java, tmp_path, series, versions, expected_location):
    install_java(**versions)
    assert find_java(get_release(series)).executable == str(tmp_path / expected_location / "bin" / "java")


@pytest.mark.parametrize(("version", "expected_series"), [("17", "5.26"), ("21", "2026"), ("27", "2026")])
def test_a_new_home_gets_the_latest_series_that_java_allows(install_java, own_home, version, expected_series):
    install_java(path=version)
    assert LocalServer(own_home).process.select_release().series == expected_series


def test_an_existing_home_keeps_its_series(install_java, own_home, monkeypatch):
    install_java(path="25")
    process = LocalServer(own_home).process
    (process.data_directory / "databases").mkdir(parents=True)
    assert process.select_release().series == "5.26"
    process.write_series(get_release("5.26"))
    assert process.select_release().series == "5.26"

    install_java(path="17")
    process.write_series(get_release("2026"))
    with pytest.raises(gmv.Error, match="2026 needs Java 21"):
        gmv.connect(home=own_home)
    monkeypatch.setenv("GMV_NEO4J_SERIES", "5.26")
    with pytest.raises(gmv.Error, match="holds data of Neo4j 2026"):
        process.select_release()
