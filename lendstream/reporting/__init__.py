"""Self-contained HTML reports: no script, no network, and all text escaped."""

from lendstream.reporting import charts, tables
from lendstream.reporting.page import Section, bullets, figures, render_report, warning, write_report

__all__ = ["Section", "bullets", "charts", "figures", "render_report", "tables", "warning", "write_report"]
