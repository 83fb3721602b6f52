import threading
from contextlib import contextmanager
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from gmv_graphdb.command import main
from gmv_graphdb.errors import InvalidInput
from gmv_graphdb.inference import answer_repository
from gmv_graphdb.service import keys as key_handling
from gmv_graphdb.service import molecules
from gmv_graphdb.store import monitoring
from tests.faults.proxy import run_proxy
from tests.service import models
from tests.service.harness import MODELS, PYG_FEATURES, assert_close, run_on_molecule, run_server, wait_until

pytestmark = pytest.mark.usefixtures("neo4j_env")


@pytest.fixture
def index_name(db, index_name):
    yield index_name
    db.index(index_name).drop()


@pytest.fixture
def labels(db, index_name):
    """A chain of accounts 0 to 5, of which the last has no `size`, and the shops 0 and 9."""
    account, shop = f"Account_{index_name}", f"Shop_{index_name}"
    run = db.driver.execute_query
    for label in (account, shop):
        run(f"CREATE INDEX {label} FOR (n:{label}) ON (n.id)")
    nodes = [f"(:{account} {{id: {key}, size: {key if key < 5 else 'null'}}})" for key in range(6)]
    run(f"CREATE {'-[:PAID]->'.join(nodes)}, (:{shop} {{id: 0, size: 7}}), (:{shop} {{id: 9, size: 8}})")
    yield account, shop
    for label in (account, shop):
        run(f"MATCH (n:{label}) DETACH DELETE n")
        run(f"DROP INDEX {label}")


def declare_accounts(label, **options):
    return lambda db: db.graph([label], ["PAID"], key="id", features=["size"], **options)


def test_keys_are_answered_from_the_current_graph(db, labels):
    account, _ = labels
    keys = [3, 0, 99, "3", 5, 3, True, 2**70]
    with run_server("sage", open_graph=declare_accounts(account)) as client:
        for size in (2, 20):
            db.driver.execute_query(f"MATCH (n:{account} {{id: 2}}) SET n.size = {size}")
            data = declare_accounts(account, defaults={"size": 0})(db).to_data()
            expected = models.sage(data.x, data.edge_index).detach()
            rows = client.predict(keys=keys)
            assert_close([rows[index]["output"] for index in (0, 1, 5)], expected[[3, 0, 3]])
        assert client.predict(keys=3, label=account) == rows[:1]
        assert "Choose from" in client.predict(keys=3, label="Other")[0]["error"]
    assert (rows[0]["route"], rows[0]["depth"]) == ("fallback", -1)
    for index, message in {2: "key 99", 3: "key '3'", 4: "null", 6: "64-bit", 7: "64-bit"}.items():
        assert message in rows[index]["error"]


def test_an_error_that_concerns_every_key_is_not_bisected(labels, monkeypatch):
    select_nodes = Mock(wraps=key_handling.select_nodes)
    monkeypatch.setattr(key_handling, "select_nodes", select_nodes)
    with run_server("centring", open_graph=declare_accounts(labels[0])) as client:
        rows = client.predict(keys=[0, 1, 2, 3])
    assert all("null" in row["error"] for row in rows)
    assert select_nodes.call_count == 1


def test_a_key_of_several_labels_needs_its_label(labels):
    account, shop = labels

    def open_graph(db):
        features = dict.fromkeys(labels, ("size",))
        return db.graph(labels, key=dict.fromkeys(labels, "id"), features=features, defaults={"size": 0})

    with run_server("by_type", open_graph=open_graph) as client:
        ambiguous, in_accounts, in_shops = client.predict(keys=[0, 1, 9])
        labelled, missing = client.predict(keys=[0, 1], label=shop)
    assert "Give `label`" in ambiguous["error"]
    assert (in_accounts["output"], in_shops["output"]) == ([1 + len(account)], [8 + len(shop)])
    assert labelled["output"] == [7 + len(shop)]
    assert missing["error"] == f"No {shop} has the key 1."


def test_remembered_answers_are_served_without_the_model(index_name):
    with pytest.raises(InvalidInput, match="holds nothing"), run_server(index=index_name):
        pass
    with run_server("net", index=index_name, reading=PYG_FEATURES, remember=True) as client:
        assert [client.predict(smiles="CCO")[0]["route"] for _ in range(2)] == ["fallback", "view_exact"]
    with run_server(index=index_name, reading=PYG_FEATURES) as client:
        known, unknown = client.predict(smiles=["OCC", "CCN"])
        assert_close(known["output"], run_on_molecule(models.net, "CCO"))
        assert (known["route"], known["depth"]) == ("view_exact", 1)
        assert unknown == {"output": None, "route": "unknown", "depth": -1, "error": None}


def test_molecules_of_gmv_predict_are_answered_by_their_text(index_name, tmp_path, monkeypatch):
    (tmp_path / "molecules.smi").write_text("CCO\nCCCN\n")
    options = f"--model {MODELS}:net --features pyg --index {index_name} -j 1".split()
    assert CliRunner().invoke(main, ["predict", str(tmp_path / "molecules.smi"), *options]).exit_code == 0
    with run_server("net", index=index_name, reading=PYG_FEATURES) as client:
        monkeypatch.delattr(molecules.MoleculeHandler, "_featurise")
        rows = client.predict(smiles=["CCCN", "CCO"])
    for smiles, row in zip(["CCCN", "CCO"], rows, strict=True):
        assert_close(row["output"], run_on_molecule(models.net, smiles))
        assert (row["route"], row["depth"]) == ("view_exact", 1)


@contextmanager
def route_through_proxy(uri, monkeypatch, should_lose_reply):
    address = urlsplit(uri)
    with run_proxy((address.hostname, address.port), should_lose_reply) as port:
        monkeypatch.setenv("NEO4J_URI", f"bolt://127.0.0.1:{port}")
        yield


@pytest.mark.filterwarnings("ignore:The model answers until")
def test_the_model_answers_while_neo4j_is_down_or_hangs(neo4j_env, index_name, labels, monkeypatch):
    monkeypatch.setattr(monitoring, "PING_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(answer_repository, "_MIN_RETRY_DELAY", 0)
    is_down = threading.Event()
    is_responsive = threading.Event()
    is_down.set()
    is_responsive.set()
    graph = {"x": [[0.5]], "edge_index": [[0], [0]]}

    def should_lose_reply(_request):
        is_responsive.wait()
        return is_down.is_set()

    def assert_degraded():
        assert client.predict(graphs=graph | {"x": [[2.5]]})[0]["route"] == ["fallback"]
        assert client.post({"keys": 1})[0] == 503
        assert client.send_request("GET", "/health") == (200, {"status": "degraded", "neo4j": "down"})

    options = {"index": index_name, "remember": True, "open_graph": declare_accounts(labels[0])}
    with (
        route_through_proxy(neo4j_env["NEO4J_URI"], monkeypatch, should_lose_reply),
        run_server("sage", **options) as client,
    ):
        assert_degraded()
        is_down.clear()
        wait_until(lambda: client.predict(graphs=graph)[0]["route"] == ["view_exact"])
        assert client.predict(keys=1)[0]["error"] is None
        assert client.read_metric("gmv_neo4j_up") == 1
        try:
            is_responsive.clear()
            assert_degraded()
        finally:
            is_responsive.set()
        wait_until(lambda: client.post({"keys": 1})[0] == 200)
