"""report.html: one page with its data, styles and scripts inside, made from what run directories hold."""

from hpo.tracking.report.page import write_report
from hpo.tracking.report.runs import find_runs

__all__ = ["find_runs", "write_report"]
