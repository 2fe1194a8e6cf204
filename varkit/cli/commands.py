"""The commands for runs, studies and stored results, each called with the flags that were given."""

import re
from pathlib import Path
from typing import Any

import xarray as xr

import varkit
from varkit.api.results import tables_of
from varkit.cli.display import say, show_paths, show_progress, show_tables
from varkit.config.env_kwargs import overridden
from varkit.config.settings import TrainConfig, train_config
from varkit.config.validation import named_fields, read_toml
from varkit.core.errors import UsageError
from varkit.core.threads import available_cores
from varkit.results import store
from varkit.results.export import SUFFIXES
from varkit.results.formatting import duration
from varkit.results.tables import Table
from varkit.runs.folder import default_folder
from varkit.summaries.grid import compared_key

DEMO_RUN = TrainConfig(
    env="HalfCheetah-v5", folds=4, iterations=40, batch_steps=4000, horizon=200, gamma=0.97
)
DEMO_BUDGET = 2_000_000
AS_PDF = "      and each figure as PDF"
FILE_SUFFIXES = (*SUFFIXES, ".nc", ".npz", ".html", ".png", ".pdf", ".svg")


def demo(out: Path = Path("varkit-demo")) -> None:
    _require_folder(out)
    with show_progress() as progress:
        run = varkit.train(DEMO_RUN, out=out, progress=progress)
        terms = varkit.decompose(
            out, budget=DEMO_BUDGET, out=out / "terms.nc", overwrite=True, progress=progress
        )
        figures = [path for result in (run, terms) for path in varkit.plot(result, out / "figures")]
    show_tables([*tables_of(run), *tables_of(terms)])
    show_paths([out / "run.nc", out / "terms.nc", *(path for path in figures if path.suffix == ".png")])
    say(AS_PDF)


def train(file: Path | None = None, out: Path | None = None, **flags: Any) -> None:
    config = train_config(overridden(named_fields(TrainConfig, read_toml(file) if file else {}), flags))
    out = out or default_folder(Path("runs"), config)
    _require_folder(out)
    with show_progress() as progress:
        run = varkit.train(config, out=out, progress=progress)
    show_tables(tables_of(run))
    show_paths([out / "run.nc", out / "checkpoints"])


def sweep(
    file: Path,
    out: Path | None = None,
    shard: str | None = None,
    dry_run: bool = False,
    by: str | None = None,
    **cluster: Any,
) -> int:
    from varkit import studies

    if out:
        _require_folder(out)
    out, part = out or Path("runs") / file.stem, None if shard is None else _shard(shard)
    study = studies.read_study(file)
    compared_key([key for key, values in study.dims.items() if key != "seed" and len(values) > 1], by)
    if dry_run:
        return _dry_run(study, out, shard=part, **cluster)
    with show_progress() as progress:
        result = varkit.sweep(study, out, shard=part, progress=progress, **cluster)
    paths, shown = [out / f"summary.{suffix}" for suffix in ("csv", "md", "tex")], _shown(result, by)
    for path in paths:
        varkit.export(shown, path)
    _show(result, shown)
    try:
        with show_progress():
            paths += [path for path in varkit.plot(result, out / "figures", by) if path.suffix == ".png"]
    except UsageError as error:  # The runs and their tables stand.
        say(f"\nNo figures: {error}")
    show_paths([out / "runs", *paths])
    if paths[-1].suffix == ".png":
        say(AS_PDF)
    own = studies.jobs_of(studies.study_as_begun(out, study), out, part)
    return int(bool(((result["status"] == "failed") & result["run"].isin(list(own))).any()))


def _dry_run(study: Any, out: Path, **options: Any) -> int:
    """Exits as the sweep would."""
    from varkit import studies

    with show_progress():
        study, jobs = studies.prepare(study, out, **options)
    times = studies.expected_seconds(jobs)
    seconds = {name: x for name, x in times.items() if not isinstance(x, Exception)}
    rows = [
        [name, "fails" if isinstance(x, Exception) else duration(x) if x else "done"]
        for name, x in times.items()
    ]
    show_tables([Table(f"{len(jobs)} runs for {len(study.cells)} cells", ["run", "time on one core"], rows)])
    workers, total = options.get("workers") or available_cores(), sum(seconds.values())
    wall = max([total / workers, *seconds.values()])
    say(f"\nExpected time: {duration(total)} on one core, or {duration(wall)} with {workers} workers.")
    for name, error in times.items():
        if name not in seconds:
            say(f"\nWould fail: {name}: {error}")
    return int(len(seconds) < len(times))


def _require_folder(out: Path) -> None:
    if out.is_file() or (out.suffix.lower() in FILE_SUFFIXES and not out.is_dir()):
        raise UsageError(f"--out {out} names a file, but this command writes several: name a folder")


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise UsageError(f"--shard {text} is not allowed: write I/N, such as 0/4")
    return int(match[1]), int(match[2])


def _shown(result: xr.Dataset, by: str | None) -> xr.Dataset:
    """What a result's tables show: for a study, its summary."""
    return varkit.summarize(result, by) if result.attrs["kind"] == "study" or by else result


def _show(result: xr.Dataset, shown: xr.Dataset) -> None:
    show_tables(tables_of(shown))
    if "status" in result:
        failed = result["status"].values == "failed"
        for name, error in dict(
            zip(result["run"].values[failed], result["error"].values[failed], strict=True)
        ).items():
            say(f"\nFailed: {name}: {error}")


def summary(result: Path, out: Path | None = None, overwrite: bool = False, by: str | None = None) -> None:
    if out:
        store.require_writable(out, overwrite)
    with show_progress():
        loaded = varkit.load(result)
    shown = _shown(loaded, by)
    if out:
        varkit.export(shown, out)
    _show(loaded, shown)
    if out:
        show_paths([out])


def plot(result: Path, out: Path | None = None, by: str | None = None) -> None:
    out = out or (result / "figures" if result.is_dir() else result.with_name(f"{result.stem}-figures"))
    _require_folder(out)
    with show_progress():
        loaded = varkit.load(result)
    store.require_writable(out / "figure.png", overwrite=True)
    with show_progress():
        paths = varkit.plot(loaded, out, by)
    show_paths(paths)
