import pytest

from gmv_graphdb.store import batches
from gmv_graphdb.store.live import properties


@pytest.fixture(autouse=True)
def small_transactions(monkeypatch):
    """Small inputs then take many transactions, as large ones do."""
    monkeypatch.setattr(batches, "MAX_ROWS", 50)
    monkeypatch.setattr(properties, "BATCH_NODES", 20)
