"""What `index.report()` returns."""

from dataclasses import dataclass
from typing import Literal

from gmv_graphdb.sharing.report import Report


@dataclass(frozen=True)
class IndexReport(Report):
    """The report of shared execution, and how the index detects changes of the model."""

    change_detection_reason: str = ""  # why the guard does not suffice
    fallback_reason: str = ""  # the latest `answer.reason` that was not empty

    @property
    def change_detection(self) -> Literal["guard", "trace"]:
        """How changes of the model are detected: by a guard, or by a trace at each call."""
        return "trace" if self.change_detection_reason else "guard"

    def __str__(self) -> str:
        if self.change_detection_reason:
            method = f"a trace at each call, because {self.change_detection_reason}"
        else:
            method = "the guard, which covers all that the model's code can read"
        lines = [super().__str__(), f"Changes of the model are detected by {method}."]
        if self.fallback_reason:
            lines.append(f"Some rows had no certificate: {self.fallback_reason}.")
        return "\n".join(lines)
