"""What a session measures about one query."""

import time
from typing import NamedTuple

from gmv_graphdb.inference.answer import ResultBuffer
from gmv_graphdb.sharing.report import Report


class StageTimer:
    """Accumulates the seconds that a query spends in each stage."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("colour", "lookup", "model", "write"), 0.0)
        self._start_time = time.perf_counter()

    def end_stage(self, stage: str) -> None:
        """Add the time since the previous call to `stage`."""
        now = time.perf_counter()
        self.seconds[stage] += now - self._start_time
        self._start_time = now


class QueryTrace(NamedTuple):
    """A query's rows and timings, with the sharing reports from before and after it."""

    buffers: list[ResultBuffer]
    variant: str | None  # None for an exact query without a view matcher
    seconds: dict[str, float]  # by stage
    report_before: Report | None  # of shared execution
    report_after: Report | None
