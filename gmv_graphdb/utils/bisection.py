"""Isolate the items that make a batch fail."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from gmv_graphdb.errors import Error, QueryFailed, ServerUnavailable


def bisect_failures[Result](
    run: Callable[[NDArray[np.int64]], Result], count: int
) -> Iterator[tuple[NDArray[np.int64], Result | Error]]:
    """Call `run` on the indices of `count` items, and on each half of any part that raises an `Error`.

    Yields each part's indices with its result, in order. An error is yielded for a single index only.
    A failure of Neo4j is not caused by an item, so it is raised.
    """
    pending = [np.arange(count)] if count else []
    while pending:
        indices = pending.pop()
        try:
            result = run(indices)
        except (QueryFailed, ServerUnavailable):
            raise
        except Error as error:
            if len(indices) == 1:
                yield indices, error
            else:
                pending += reversed(np.array_split(indices, 2))
        else:
            yield indices, result
