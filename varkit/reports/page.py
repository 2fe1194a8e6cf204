"""`report`: measure, answer the six questions, and write the page."""

from base64 import b64encode
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xarray as xr
from jinja2 import Environment, PackageLoader, StrictUndefined

from varkit import __version__, store
from varkit.config import ReportConfig
from varkit.errors import UsageError
from varkit.formatting import show
from varkit.measure import as_agent
from varkit.plots.style import rendered, styled
from varkit.progress import Mapper, Progress, silent
from varkit.reports import answers, options
from varkit.reports.evidence import Evidence, gather
from varkit.simulators import EnvSource
from varkit.validation import named_fields

QUESTIONS = (
    answers.sources,
    answers.critic,
    answers.action_baseline,
    answers.best_lambda,
    answers.batch_size,
    options.what_to_change,
)


@dataclass(frozen=True, eq=False)
class Report:
    answers: list[answers.Answer]
    episode_return: str
    terms: xr.Dataset | None
    """From `decompose`; None where the environment cannot be restored."""
    batches: xr.Dataset
    """From `compare`."""
    paths: list[Path]
    """The page, then its datasets."""


def report(
    agent: Any,
    env: EnvSource | None = None,
    *,
    out: str | Path = "report.html",
    overwrite: bool = False,
    config: ReportConfig | None = None,
    progress: Progress = silent,
    mapper: Mapper = map,
    **options: Any,
) -> Report:
    """Write one self-contained page about an agent's gradient, with its datasets beside it.

    The arguments are as in `decompose`. `options` are keys of `ReportConfig`, such as budget and seed.
    """
    config = replace(config or ReportConfig(), **named_fields(ReportConfig, options))
    page = Path(out)
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} is not the name of a page: it must end in .html")
    paths = [page, *(page.with_name(f"{page.stem}-{kind}.nc") for kind in ("decompose", "compare"))]
    for path in paths:
        store.require_writable(path, overwrite)
    evidence = gather(as_agent(agent, env, config.horizon), config, progress, mapper)
    written = {
        path: x
        for path, x in zip(paths[1:], (evidence.terms, evidence.batches), strict=True)
        if x is not None
    }
    for path, result in written.items():
        store.save(result, path)
    return write_page(evidence, page, list(written))


def write_page(evidence: Evidence, page: Path, datasets: list[Path]) -> Report:
    given = [question(evidence) for question in QUESTIONS]
    measured = show(evidence.batches["episode_return"], may_be_zero=True)
    with styled():
        images = [[_image(draw()) for draw in answer.figures] for answer in given]
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    html = templates.get_template("page.html").render(
        sections=list(zip(given, images, strict=True)),
        settings=evidence.settings,
        episode_return=measured,
        episode_length=show(evidence.batches["episode_length"]),
        steps=evidence.steps,
        notes=[*evidence.agent.notes, *evidence.assumptions],
        datasets=[path.name for path in datasets],
        version=__version__,
    )
    store.write_atomically(page, html.encode(errors="replace"))
    return Report(given, measured, evidence.terms, evidence.batches, [page, *datasets])


def _image(figure: Any) -> dict[str, Any]:
    return {"data": b64encode(rendered(figure, "png")).decode(), "width": round(116 * figure.get_figwidth())}
