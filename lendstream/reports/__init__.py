"""Self-contained HTML reports: they need no network, run only their own scripts, and have all text escaped."""

from lendstream.reports import charts, tables
from lendstream.reports.page import Section, bullets, figures, render_report, warning, write_report

__all__ = ["Section", "bullets", "charts", "figures", "render_report", "tables", "warning", "write_report"]
