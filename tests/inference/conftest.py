from functools import partial

import pytest


@pytest.fixture
def open_index(db, index_name):
    """Return a function that opens the test's index with empty caches, as another process would."""
    return partial(db.index, index_name)
