"""Bounded prefetch: keeps a limited number of tasks in flight, and yields them in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from gmv_graphdb.errors import Error


class TaskWindow[Item, Result]:
    """Yields each item with its future, in order, with at most `get_size()` futures pending.

    An `Error` from `items` is raised only after the items before it, so that their work is not lost.
    """

    def __init__(
        self, items: Iterable[Item], submit: Callable[[Item], Future[Result]], get_size: Callable[[], int]
    ) -> None:
        self._items = iter(items)
        self._submit = submit
        self._get_size = get_size
        self._pending: deque[tuple[Item, Future[Result]]] = deque()
        self._error: Error | None = None

    def fill(self) -> None:
        for _ in range(self._get_size() - len(self._pending)):
            try:
                item = next(self._items)
            except StopIteration:
                return
            except Error as error:
                self._error = error
                return
            self._pending.append((item, self._submit(item)))

    def has_pending(self) -> bool:
        return bool(self._pending)

    def __iter__(self) -> Iterator[tuple[Item, Future[Result]]]:
        self.fill()
        while self._pending:
            yield self._pending.popleft()
            self.fill()
        if self._error:
            raise self._error
