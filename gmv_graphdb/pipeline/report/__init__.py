"""One self-contained HTML page about a run."""

from gmv_graphdb.pipeline.report.page import write_report as write_report
