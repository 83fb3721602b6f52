"""Fixtures for all tests. Every test that needs Neo4j gets a real one."""

import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gmv_graphdb as gmv
from gmv_graphdb.store.server.local import LocalServer
from gmv_graphdb.store.server.releases import RELEASES, get_release
from gmv_graphdb.store.server.settings import TELEMETRY_SETTINGS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--neo4j",
        choices=["local", "container"],
        default="local",
        help="run Neo4j as the local server, or in Docker through testcontainers",
    )
    parser.addoption("--neo4j-home", metavar="DIR", help="use the local server of this home, not a new one")


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NEO4J_")]:
            patch.delenv(name)
        patch.setenv("GMV_STRICT", "1")
        patch.setenv("GMV_HOME", str(tmp_path_factory.mktemp("home")))
        # The tests' servers live too briefly for Java's optimising compiler to repay its CPU time.
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1", prepend=" ")
        yield


@pytest.fixture(scope="session")
def db(request):
    """One database for the whole run. Tests are isolated by unique names."""
    if request.config.getoption("--neo4j") == "container":
        from testcontainers.community.neo4j import Neo4jContainer

        release = get_release(os.environ.get("GMV_NEO4J_SERIES") or RELEASES[-1].series)
        container = Neo4jContainer(f"neo4j:{release.version}", password=uuid.uuid4().hex)
        for name, value in (release.default_settings | TELEMETRY_SETTINGS | release.privacy_settings).items():
            # The image's spelling of a setting as a variable.
            container.with_env("NEO4J_" + name.replace("_", "__").replace(".", "_"), value)
        with (
            container,
            gmv.connect(container.get_connection_url(), (container.username, container.password)) as database,
        ):
            yield database
    else:
        with gmv.connect(home=request.config.getoption("--neo4j-home")) as database:
            yield database


@pytest.fixture(scope="session")
def connection(db):
    return db.connection


@pytest.fixture
def index_name():
    return f"test_{uuid.uuid4().hex}"


@pytest.fixture
def neo4j_env(connection, monkeypatch):
    """Points `gmv.connect()`, the command and subprocesses at the tests' server."""
    user, password = connection.address.auth
    variables = {"NEO4J_URI": connection.address.uri, "NEO4J_USERNAME": user, "NEO4J_PASSWORD": password}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def own_home(tmp_path):
    """A home for a server that only this test uses. The server is stopped afterwards."""
    home = tmp_path / "own home"
    yield home
    LocalServer(home).stop()


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return directory
