"""`index.trim`: evicts the views with the lowest retention."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gmv_graphdb.inference.answer import VIEW_EXACT
from gmv_graphdb.inference.session import InferenceSession
from gmv_graphdb.inference.usage import USAGE, Use
from gmv_graphdb.ops.hashing import deduplicate_keys
from gmv_graphdb.store.connection import Connection
from gmv_graphdb.store.generations import Generation
from gmv_graphdb.store.keys import format_answer_keys
from gmv_graphdb.store.view_deleting import delete_abandoned_views, delete_pruning_records, delete_views
from gmv_graphdb.store.view_reading import list_view_ids, list_views, read_answer_keys, record_uses
from gmv_graphdb.views.algorithms.selection import compute_decay
from gmv_graphdb.views.inspection import list_model_generations
from gmv_graphdb.views.options import validate_integer


def trim_views(session: InferenceSession, max_views: int) -> int:
    """Evict all but `max_views` of the model's views, and return the number evicted."""
    max_views = validate_integer("max_views", max_views, 0)
    connection = session.connection
    generations = [generation.stored for generation in list_model_generations(session)]
    for generation in generations:
        delete_abandoned_views(connection, generation)
        if uses := USAGE.pop_uses(generation.id):
            record_uses(connection, generation, _aggregate_view_uses(connection, generation, uses))
    views = [
        (generation, view) for generation in generations for view in list_views(connection, generation.id)
    ]
    decay = compute_decay(np.array([view["idle"] for _, view in views]), [view["uses"] for _, view in views])
    order = np.lexsort(([-view["outputs"] for _, view in views], decay))
    evicted = [views[position] for position in order[max_views:][::-1].tolist()]
    for generation in generations:
        if evicted_views := [view for owner, view in evicted if owner is generation]:
            # The views that were pruned may have relied on these, so they no longer count as a saving.
            delete_pruning_records(connection, generation)
            delete_views(connection, generation, evicted_views)
    return len(evicted)


def _aggregate_view_uses(
    connection: Connection, generation: Generation, uses: Sequence[Use]
) -> dict[str, tuple[float, int]]:
    """Return each view's seconds since its last use in `uses`, and the number of rows that it answered.

    An exact answer is stored once, so its use counts for each view that references it.
    """
    counts: Counter[str] = Counter()  # by view id, and by answer key
    times: dict[str, float] = {}
    for use in uses:
        is_exact = use.route == VIEW_EXACT
        is_exact[[row for row, views in enumerate(use.views or ()) if views]] = False
        inverse, first_indices = deduplicate_keys(use.keys[is_exact])
        keys = format_answer_keys(generation.id, use.keys[is_exact][first_indices])
        use_counts = Counter(dict(zip(keys, np.bincount(inverse).tolist(), strict=True)))
        use_counts.update(view for views in use.views or () for view in views)
        counts.update(use_counts)
        times.update(dict.fromkeys(use_counts, use.time))
    ids = list_view_ids(connection, generation.id) if counts else []
    names_by_view = {
        view: names
        for view, keys in read_answer_keys(connection, ids)
        if (names := [name for name in (view, *keys) if name in times])
    }
    now = time.monotonic()
    return {
        view: (now - max(times[name] for name in names), sum(counts[name] for name in names))
        for view, names in names_by_view.items()
    }
