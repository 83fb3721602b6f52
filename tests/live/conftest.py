import pytest

from tests.live.helpers import Sandbox


@pytest.fixture(scope="session")
def session_sandbox(db):
    sandbox = Sandbox(db)
    sandbox.create_index(sandbox.account)
    sandbox.create_index(sandbox.shop, "code")
    yield sandbox
    sandbox.drop_indexes()


@pytest.fixture
def sandbox(session_sandbox):
    yield session_sandbox
    session_sandbox.delete_nodes()


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("gmv_graphdb.store.live.pages.PAGE_NODES", 4)
    monkeypatch.setattr("gmv_graphdb.store.live.pages.PAGE_EDGES", 5)
    monkeypatch.setattr("gmv_graphdb.store.live.properties.BATCH_NODES", 3)
