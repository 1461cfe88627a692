"""An evaluation as files: results.json, one self-contained report.html, figures and tables."""

from oddlens.report.page import refuse_output, write_report
from oddlens.report.tables import main_table

__all__ = ["main_table", "refuse_output", "write_report"]
