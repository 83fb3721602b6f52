"""The server's Prometheus metrics."""

import collections
from collections.abc import Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from gmv_graphdb.service.rows import ResultRow

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1_000)


class Metrics:
    """One server's metrics, in a registry of their own. No label's value comes from a client."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("gmv_requests", "Requests to /predict, by status.", ["status"], registry=registry)
        self._get_request_counter = cache(requests.labels)
        self._rows = Counter("gmv_rows", "Rows answered, by route.", ["route"], registry=registry)
        self._request_seconds = Histogram(
            "gmv_request_seconds", "Latency of /predict.", buckets=_SECONDS_BUCKETS, registry=registry
        )
        self.batch_seconds = Histogram(
            "gmv_batch_seconds", "Time to answer a batch.", buckets=_SECONDS_BUCKETS, registry=registry
        )
        self.batch_rows = Histogram(
            "gmv_batch_rows", "Rows in a batch.", buckets=_ROW_BUCKETS, registry=registry
        )
        self.queued_rows = Gauge("gmv_queued_rows", "Rows that wait for a batch.", registry=registry)

    def record_request(self, status: int, seconds: float) -> None:
        self._get_request_counter(status).inc()
        self._request_seconds.observe(seconds)

    def count_rows(self, rows: Iterable[ResultRow]) -> None:
        for route, count in collections.Counter(row.route for row in rows).items():
            self._rows.labels(route).inc(count)
