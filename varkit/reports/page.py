"""Measure, answer the six questions, and write the page."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import xarray as xr
from jinja2 import Environment, PackageLoader, StrictUndefined

from varkit import __version__
from varkit.agents.record import Agent
from varkit.config.settings import ReportConfig
from varkit.core.errors import UsageError
from varkit.drawing.style import rendered, styled
from varkit.probes.journal import journals_beside
from varkit.probes.runner import Site
from varkit.reports import answers, options
from varkit.reports.evidence import Evidence, gather
from varkit.results import store
from varkit.results.delivery import deliver
from varkit.results.formatting import show

QUESTIONS = (
    answers.sources,
    answers.critic,
    answers.action_baseline,
    answers.best_lambda,
    answers.batch_size,
    options.what_to_change,
)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `report` found. In a notebook it shows its page."""

    answers: list[answers.Answer]
    """Each has a `question`, and the `sentence` that answers it."""
    episode_return: str
    """The measured return, with its interval."""
    terms: xr.Dataset | None
    """From `decompose`; None where the environment cannot be restored."""
    batches: xr.Dataset
    """From `compare`."""
    paths: list[Path]
    """The page, then its datasets."""
    html: str
    """The page itself."""

    def __repr__(self) -> str:
        place = f"in {self.paths[0]}" if self.paths else "not saved"
        return f"<Report {place}: return {self.episode_return}, {len(self.answers)} answers>"

    def _repr_html_(self) -> str:
        # In a frame, a bare #anchor would be looked for at the notebook's address.
        page = escape(self.html.replace('<a href="#', '<a href="about:srcdoc#'))
        style = "width: 100%; height: 800px; border: 0; resize: vertical"
        return f'<iframe sandbox title="varkit report" style="{style}" srcdoc="{page}"></iframe>'


def make_report(
    agent: Agent,
    config: ReportConfig,
    page: Path,
    overwrite: bool,
    site: Site,
    wording: Callable[[str], str] = str,
) -> Report:
    """`wording` rewrites the page's text, as the command line does to name flags."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} is not the name of a page: it must end in .html")
    for path in files_of(page):
        store.require_writable(path, overwrite)
    with journals_beside(page) as journals:
        evidence = gather(agent, config, replace(site, journals=journals))
        return _write(evidence, page, overwrite, wording)


def files_of(page: Path) -> list[Path]:
    """The page, then the names of its two datasets."""
    return [page, *(page.with_name(f"{page.stem}-{kind}.nc") for kind in ("decompose", "compare"))]


def _write(evidence: Evidence, page: Path, overwrite: bool, wording: Callable[[str], str]) -> Report:
    given = [question(evidence) for question in QUESTIONS]
    measured = show(evidence.batches["episode_return"], may_be_zero=True)
    own_variance = show(evidence.batches["own_variance"]) if "own_variance" in evidence.batches else ""
    with styled():
        images = [[_image(draw()) for draw in answer.figures] for answer in given]
    templates = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda x: wording(str(x)),
    )
    contents = [None if x is None else store.as_netcdf(x) for x in (evidence.terms, evidence.batches)]

    def datasets(name: Path) -> dict[Path, bytes | memoryview]:
        return {path: x for path, x in zip(files_of(name)[1:], contents, strict=True) if x is not None}

    @cache
    def html(name: Path) -> str:
        return templates.get_template("page.html").render(
            sections=list(zip(given, images, strict=True)),
            settings=evidence.settings,
            episode_return=measured,
            episode_length=show(evidence.batches["episode_length"]),
            steps=evidence.steps,
            notes=evidence.notes,
            batches=own_variance and evidence.batches.attrs["batches"],
            own_variance=own_variance,
            datasets=[path.name for path in datasets(name)],
            version=__version__,
        )

    def files(name: Path) -> dict[Path, bytes | memoryview]:
        return {name: html(name).encode(errors="replace"), **datasets(name)}

    unsaved = Report(given, measured, evidence.terms, evidence.batches, [], html(page))
    name = deliver(files, page, overwrite, unsaved)
    return replace(unsaved, paths=list(files(name)), html=html(name))


def _image(figure: Any) -> dict[str, Any]:
    return {"data": b64encode(rendered(figure, "png")).decode(), "width": round(116 * figure.get_figwidth())}
