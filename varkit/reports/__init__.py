"""One page that says where an agent's gradient noise comes from, and what to change."""

from varkit.reports.page import Report, report

__all__ = ["Report", "report"]
