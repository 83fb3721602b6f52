import pytest

from tests.inference.cases import NodeModel, make_eval_model


@pytest.fixture
def model():
    """Two rounds."""
    return make_eval_model(NodeModel)


@pytest.fixture
def index(db, index_name, model):
    return db.index(index_name, model)
