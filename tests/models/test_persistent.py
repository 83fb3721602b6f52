import pytest
import torch

import gmv_graphdb as gmv
from gmv_graphdb.models import PersistentMessagePassing

CHAIN = torch.tensor([[0, 1], [1, 2]])
X = torch.eye(3)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return PersistentMessagePassing(3, 3, 2)


@pytest.fixture
def states(model):
    return model.start(X, CHAIN, torch.zeros(2).long(), torch.zeros(3).long(), rounds=2)


def make_mask(*values):
    return torch.tensor(values).bool()


@pytest.mark.parametrize(
    ("persistent", "inherited"),
    [((0, 1, 0), [[0, 3], [3, 2]]), ((0, 1, 1), [[0, 3], [3, 4]]), ((0, 0, 0), [])],
)
def test_copies_inherit_their_predecessors_edges_and_the_old_states_stay(
    model, states, persistent, inherited
):
    step = model(states, X, X, rounds=2, relevant=make_mask(1, 1, 1))
    next_states = model.persist(states, step, make_mask(*persistent))
    assert next_states.edge_index.T.tolist() == CHAIN.T.tolist() + inherited
    assert torch.equal(next_states.hidden, torch.cat([states.hidden, step.latents[make_mask(*persistent)]]))


def test_each_version_adds_at_most_one_state_per_entity(model, states):
    for _ in range(5):
        full_mask = torch.ones(len(states)).bool()
        states = model.persist(states, model(states, X, X, rounds=1, relevant=full_mask), full_mask)
    assert len(states) == 3 * 6


def test_an_empty_relevance_mask_is_valid(model, states):
    step = model(states, X, X, rounds=2, relevant=make_mask(0, 0, 0))
    assert step.output.isfinite().all()
    assert len(model.persist(states, step)) == 3


def test_a_future_version_is_refused(model, states):
    with pytest.raises(gmv.Error, match="Version 1 does not exist yet"):
        model(states, X, X, rounds=2, version=torch.tensor([1]))
