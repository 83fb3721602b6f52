import subprocess
import sys
import traceback

import neo4j
import pytest

import gmv_graphdb as gmv
from gmv_graphdb.database import connect_in_background
from gmv_graphdb.store.address import resolve_address


def test_environment_variables_name_the_server(neo4j_env):
    with gmv.connect() as db:
        assert neo4j_env["NEO4J_URI"] in repr(db)
        assert db.driver.execute_query("RETURN 1 AS one").records[0]["one"] == 1


def test_the_password_in_the_environment_is_not_sent_to_another_server(neo4j_env):
    assert resolve_address(neo4j_env["NEO4J_URI"], None, None).auth[1] == neo4j_env["NEO4J_PASSWORD"]
    assert resolve_address("bolt://127.0.0.1:1", None, None).auth is None


def test_the_callers_driver_is_used_and_left_open(connection):
    with neo4j.GraphDatabase.driver(connection.address.uri, auth=connection.address.auth) as driver:
        with gmv.connect(driver=driver) as db:
            assert db.driver is driver
        assert driver.execute_query("RETURN 1 AS one").records[0]["one"] == 1


def test_a_closed_database_raises_an_error(neo4j_env):
    with gmv.connect() as db:
        pass
    db.close()
    with pytest.raises(gmv.Error, match="has been closed"):
        db.indexes()


def test_a_wrong_password_is_named_but_not_shown(connection):
    auth = ("neo4j", "hunter2-hunter2")
    with pytest.raises(gmv.Error, match="refused the user name or password") as raised:
        gmv.connect(connection.address.uri, auth)
    assert auth[1] not in "".join(traceback.format_exception(raised.value))


def test_an_unknown_database_is_named(neo4j_env, monkeypatch):
    monkeypatch.setenv("NEO4J_DATABASE", "nowhere")
    with pytest.raises(gmv.Error, match=r"nowhere.*NEO4J_DATABASE"):
        gmv.connect()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"uri": "127.0.0.1:1"}, "not a Neo4j URI"),
        ({"uri": "http://127.0.0.1:1"}, "not a Neo4j URI"),
        ({"uri": "bolt://127.0.0.1:port"}, "not a Neo4j URI"),
        ({"uri": "bolt://neo4j:hunter2@127.0.0.1:1"}, "must not hold a user name or password"),
        ({"uri": "bolt://127.0.0.1:1", "auth": "neo4j/hunter2"}, r"auth must be \(user, password\)"),
        ({"uri": "bolt://127.0.0.1:1", "home": "here"}, "uri and home each name a server"),
        ({"auth": ("neo4j", "hunter2")}, "auth goes with uri"),
        ({"driver": "hunter2"}, "driver must come from"),
        ({"database": "other"}, "use another home"),
        ({"home": 3}, "path of a directory"),
    ],
)
def test_bad_arguments_are_refused_without_showing_a_password(arguments, message):
    with pytest.raises(gmv.Error, match=message) as raised:
        gmv.connect(**arguments)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_connecting_in_the_background_gives_the_database_or_its_error(neo4j_env):
    with connect_in_background().result() as db:
        assert db.connection.version >= (5, 26)
    with pytest.raises(gmv.Error, match="not a Neo4j URI"):
        connect_in_background("nonsense").result()


def test_connecting_does_not_import_torch(neo4j_env):
    code = "import sys, gmv_graphdb as gmv; gmv.connect().close(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
