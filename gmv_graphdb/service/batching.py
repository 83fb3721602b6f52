"""Join concurrent requests into batches, which one thread answers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

from gmv_graphdb.service.limits import MAX_ROWS
from gmv_graphdb.service.metrics import Metrics
from gmv_graphdb.service.rows import ResultRow

type Handler = Callable[[Sequence[Any]], list[ResultRow]]

# A batch waits for the previous batch's clients for this fraction of that batch's duration, at most.
_LINGER_FRACTION = 0.5
_MAX_LINGER_SECONDS = 0.005


class QueueFull(Exception):
    """The request was not queued."""


class _Request(NamedTuple):
    kind: str
    items: Sequence[object]
    future: asyncio.Future[list[ResultRow]]


class Batcher:
    """Queues up to `queue_size` rows, and runs the handler of each kind of input on `executor`.

    All methods are called on the event loop.
    """

    def __init__(
        self, handlers: Mapping[str, Handler], executor: Executor, queue_size: int, metrics: Metrics
    ) -> None:
        self.handlers = handlers
        self._executor = executor
        self._queue_size = queue_size
        self._metrics = metrics
        self._queue: deque[_Request] = deque()
        self._queued_rows = 0
        self._awaited_count = 1  # `_ready` is set once the queue has this many requests.
        self._ready = asyncio.Event()
        metrics.queued_rows.set_function(lambda: self._queued_rows)

    @property
    def is_full(self) -> bool:
        return self._queued_rows >= self._queue_size

    def submit(self, kind: str, items: Sequence[object]) -> asyncio.Future[list[ResultRow]]:
        """Queue `items`, or raise `QueueFull`. An empty queue accepts a request of any size."""
        if self._queue and self._queued_rows + len(items) > self._queue_size:
            raise QueueFull
        future: asyncio.Future[list[ResultRow]] = asyncio.get_running_loop().create_future()
        self._queue.append(_Request(kind, items, future))
        self._queued_rows += len(items)
        if len(self._queue) >= self._awaited_count:
            self._ready.set()
        return future

    async def run_batches(self) -> None:
        """Answer queued requests until cancelled."""
        while True:
            await self._wait_for_requests(1)
            batch = self._take_batch()
            start = time.perf_counter()
            await self._answer_batch(batch)
            seconds = time.perf_counter() - start
            self._metrics.batch_seconds.observe(seconds)
            # Clients that were just answered often send again at once. Without this wait they would split
            # into two alternating batches, each with the full fixed cost. A lone client never waits.
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_MAX_LINGER_SECONDS, _LINGER_FRACTION * seconds)):
                    if self._queued_rows < MAX_ROWS:
                        await self._wait_for_requests(len(self._queue) + len(batch))

    async def _wait_for_requests(self, count: int) -> None:
        if len(self._queue) < count:
            self._awaited_count = count
            self._ready.clear()
            await self._ready.wait()

    def _take_batch(self) -> list[_Request]:
        """Remove the oldest request, and the next ones of its kind up to `MAX_ROWS` rows."""
        batch = [self._queue.popleft()]
        row_count = len(batch[0].items)
        remaining: deque[_Request] = deque()
        for request in self._queue:
            if request.kind == batch[0].kind and row_count + len(request.items) <= MAX_ROWS:
                batch.append(request)
                row_count += len(request.items)
            else:
                remaining.append(request)
        self._queue = remaining
        self._queued_rows -= row_count
        return batch

    async def _answer_batch(self, batch: list[_Request]) -> None:
        items = [item for request in batch for item in request.items]
        self._metrics.batch_rows.observe(len(items))
        loop = asyncio.get_running_loop()
        try:
            rows = await loop.run_in_executor(self._executor, self.handlers[batch[0].kind], items)
        except Exception as error:
            for request in batch:
                if not request.future.done():
                    request.future.set_exception(error)
            return
        self._metrics.count_rows(rows)
        start = 0
        for request in batch:
            stop = start + len(request.items)
            if not request.future.done():
                request.future.set_result(rows[start:stop])
            start = stop
