import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import gmv_graphdb as gmv
from gmv_graphdb.command import main
from gmv_graphdb.models.range_minimum import SegmentTree, SubtreeMinimum, tree_graph
from gmv_graphdb.models.range_minimum.solver import Solver
from gmv_graphdb.models.range_minimum.training import evaluate_solver, sample_test_episodes, train_solver


@given(st.lists(st.integers(0, 20), min_size=1, max_size=11), st.data())
def test_the_tree_agrees_with_brute_force_on_every_range_of_every_version(values, data):
    tree, arrays = SegmentTree(values), [values]
    updates = st.tuples(st.integers(0, len(values) - 1), st.integers(0, 20))
    for position, value in data.draw(st.lists(updates, max_size=5)):
        assert tree.update(position, value) == len(arrays)
        arrays.append([*arrays[-1][:position], value, *arrays[-1][position + 1 :]])
        copied = [state for state in tree.iterate_states() if state.created_at == tree.version]
        assert copied == [state for state in tree.iterate_states() if state.start <= position < state.stop]
    for version, array in enumerate(arrays):
        for stop in range(1, len(array) + 1):
            for start in range(stop):
                assert tree.minimum(start, stop, version) == min(array[start:stop])


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ((0, 2, 1), "Version 1 is in the future"),
        ((0, 2, -1), "negative"),
        ((1, 1), "empty"),
        ((0, 4), "outside"),
    ],
)
def test_an_invalid_query_names_the_cause(query, cause):
    with pytest.raises(gmv.Error, match=cause):
        SegmentTree([5, 3, 8]).minimum(*query)


@pytest.mark.parametrize(("size", "states"), [(5, 26), (10, 63)])
def test_teacher_forcing_creates_exactly_the_states_of_the_tree(size, states):
    episodes = sample_test_episodes(size, array_count=50)
    created_count = sum(
        int((created_at == version).sum()) for version, created_at in enumerate(episodes.created_at)
    )
    assert (
        Solver("pmp").train()(episodes).states_per_array == created_count / 50 == pytest.approx(states, abs=1)
    )


def test_a_short_training_generalises_to_earlier_versions_of_larger_arrays():
    episodes = sample_test_episodes(10, array_count=100)
    result = evaluate_solver(train_solver("pmp", steps=120, seed=0), episodes)
    assert result.accuracy > 0.8 > (episodes.answers == episodes.latest_answers).float().mean()
    assert result.accuracy_where_changed > 0.7


def test_the_command_reports_every_model_in_and_out_of_distribution():
    result = CliRunner().invoke(main, ["persistent", "--steps", "2", "--seeds", "2", "--arrays", "5"])
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(("pmp", "mpnn", "oracle"))]
    assert [row[0] for row in rows] == ["pmp", "mpnn", "oracle"] * 2
    assert [float(row[-1]) for row in rows if row[0] != "pmp"] == [9, 9 * 6, 19, 19 * 11]


def test_a_history_stores_only_the_changed_path_and_answers_as_of_any_version(db, index_name):
    array = [9, 4, 7, 12, 6, 15, 3, 8, 11, 5]
    tree = SegmentTree(array)
    history = db.index(index_name, SubtreeMinimum(tree.height).eval()).history("tree")
    commits, arrays = [history.commit(tree_graph(tree))], [array]
    for position, value in [(6, 10), (1, 13), (9, 0)]:
        tree.update(position, value)
        arrays.append([*arrays[-1][:position], value, *arrays[-1][position + 1 :]])
        commits.append(history.commit(tree_graph(tree)))
    stored = [version.added + version.changed + version.removed for version in history.versions()]
    assert stored == [
        sum(state.created_at == version for state in tree.iterate_states(version)) for version in range(4)
    ]
    assert stored == [19, 5, 5, 4]
    for commit, array in zip(commits, arrays, strict=True):
        for start, stop in [(0, 10), (1, 7), (5, 9)]:
            nodes = [state.name for state in tree.cover(start, stop)]
            assert torch.min(history.predict(nodes, as_of=commit).output) == min(array[start:stop])
