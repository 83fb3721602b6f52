import warnings

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import gmv_graphdb as gmv
from gmv_graphdb.inference.answer_cache import AnswerCache
from gmv_graphdb.ops.hashing import hash_rows
from gmv_graphdb.store.server.local import LocalServer
from tests.inference.cases import (
    NodeModel,
    assert_close,
    get_routes,
    make_eval_model,
    make_graphs,
    run_per_graph,
)

OUTPUT_GROUP = ("node", None)


def make_rows(numbers):
    numbers = np.array(numbers, np.int64).reshape(-1, 1)
    return hash_rows(numbers), numbers.view(np.uint8)


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 500), min_size=1, max_size=60)), max_size=30
    )
)
@example([("a", [0] * 60), ("a", list(range(60))), ("a", [0] * 60), ("a", [0] * 61), ("b", [0])])
def test_the_cache_respects_its_budget_and_returns_only_added_rows(batches):
    cache, added = AnswerCache(budget=8000), {"a": set(), "b": set()}
    for model, numbers in batches:
        cache.add_rows(model, OUTPUT_GROUP, *make_rows(numbers), 1)
        added[model].update(numbers)
        values, found = cache.find_rows(model, OUTPUT_GROUP, make_rows(range(501))[0])
        assert set(numbers) <= set(np.flatnonzero(found)) <= added[model] and cache.size <= 8000
        assert (values[found > 0] == make_rows(np.flatnonzero(found))[1]).all()


def test_the_cache_retains_recently_used_rows():
    cache = AnswerCache(budget=8000)
    for number in range(1000):
        cache.add_rows("a", OUTPUT_GROUP, *make_rows([number]), 1)
        assert cache.find_rows("a", OUTPUT_GROUP, make_rows([0])[0])[1].all()


def test_during_an_outage_the_model_answers_with_one_warning_and_writes_fail(own_home):
    model = make_eval_model(NodeModel)
    with gmv.connect(home=own_home) as db:
        db.index("alerts", model).predict(make_graphs(), remember=True)
        index = db.index("alerts", model)

        def stream_graphs():
            yield from make_graphs(2)
            LocalServer(own_home).stop()
            yield from make_graphs()[2:]

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            answers = [index.predict(stream_graphs()), index.predict(make_graphs(seed=1))]
        assert len([warning for warning in caught if "Neo4j is back" in str(warning.message)]) == 1
        for seed, answer in enumerate(answers):
            assert get_routes(answer) == {"fallback"}
            assert_close(answer.output, run_per_graph(model, make_graphs(seed=seed)))
        with pytest.raises(gmv.ServerUnavailable):
            index.predict(make_graphs(), remember=True)
        with pytest.raises(gmv.ServerUnavailable):
            db.index("alerts").predict(make_graphs())
