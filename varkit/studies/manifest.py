"""study.json: which run folder holds each cell of the study in a folder."""

import json
from pathlib import Path
from typing import Any

from varkit import store
from varkit.errors import UsageError
from varkit.progress import log
from varkit.run_folder import read_record
from varkit.studies.plan import Study

NAME = "study.json"


def run_folder(folder: Path, name: str) -> Path:
    return folder / "runs" / name


def failure_path(folder: Path, name: str) -> Path:
    """Holds the reason why the run's last try failed."""
    return folder / "failures" / f"{name}.txt"


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_record(folder / NAME, ("config", "dims", "cells"))


def write_manifest(folder: Path, study: Study) -> None:
    """A study may grow or shrink, but it never takes over a folder whose runs are all another's."""
    if (folder / "config.json").exists() or folder.is_file():
        raise UsageError(f"{folder} holds a single run, or is a file: choose another output folder")
    if (folder / NAME).exists():
        before = {cell["run"] for cell in read_manifest(folder)["cells"]}
        begun = {name for name in before if run_folder(folder, name).exists()}
        if begun and before.isdisjoint(study.runs):
            raise UsageError(
                f"{folder} holds another study, which shares no run with this one: choose another folder"
            )
        if left := begun - study.runs.keys():
            log.warning("%d earlier runs are not in this study; they stay in %s", len(left), folder / "runs")
    store.require_writable(folder / NAME, overwrite=True)
    names = {config: name for name, config in study.runs.items()}
    cells = [
        {"place": place, "run": names[config], "probes": {p.kind: p.files(config) for p in study.probes}}
        for place, config in study.cells
    ]
    content = {"format_version": store.FORMAT_VERSION, "config": study.source, "dims": study.dims}
    store.write_atomically(folder / NAME, json.dumps(content | {"cells": cells}).encode())
