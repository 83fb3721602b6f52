"""What sharing saved, and what stopped it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    """The states that one message-passing layer, or one block of dense layers, produced."""

    module: str
    rows: int
    distinct: int  # counted within each call
    computed: int  # the distinct ones that were not in the memo


@dataclass(frozen=True)
class Stop:
    operation: str
    module: str
    reason: str
    source_line: str = ""  # such as "net.py:12"

    @property
    def location(self) -> str:
        return f"{self.module} at {self.source_line}" if self.source_line else self.module


@dataclass(frozen=True)
class Report:
    """Totals over all calls. Work is counted in multiply-adds, with 40 for each element written."""

    calls: int
    shared_calls: int
    plain_work: int
    shared_work: int
    layers: tuple[Layer, ...]
    stops: tuple[Stop, ...]
    memo_bytes: int
    plain_reason: str = ""  # why the latest call that ran the eager model did so
    replayed_calls: int = 0  # the shared calls that did not run the model's Python

    @property
    def saved(self) -> float:
        """The fraction of the eager model's work that was not done."""
        return max(0.0, 1 - self.shared_work / self.plain_work) if self.plain_work else 0.0

    def __str__(self) -> str:
        lines = [
            f"{self.shared_calls:,} of {self.calls:,} calls shared, {self.saved:.1%} of the work saved, "
            f"{self.memo_bytes / 1e6:,.1f} MB in the memo"
        ]
        if self.plain_reason:
            lines.append(f"The eager model ran because {self.plain_reason}.")
        lines += [
            f"  {layer.module}: {layer.rows:,} rows, {layer.distinct:,} distinct, {layer.computed:,} computed"
            for layer in self.layers
        ]
        lines += [f"Stopped by {stop.operation} in {stop.location}: {stop.reason}." for stop in self.stops]
        return "\n".join(lines)
