"""Grids of runs: reading a study, running it, and gathering its results."""

from varkit.studies.plan import Study, read_study
from varkit.studies.results import load
from varkit.studies.running import jobs_of, sweep
from varkit.studies.summary import summarize
from varkit.studies.timing import expected_seconds

__all__ = ["Study", "expected_seconds", "jobs_of", "load", "read_study", "summarize", "sweep"]
