"""From a study's settings to its cells, and to the distinct runs behind them."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from varkit.config.editions import TODAY, Edition
from varkit.config.env_kwargs import KEY, overridden
from varkit.config.settings import TrainConfig, train_config
from varkit.config.validation import checked, field_name, label, named_fields, nearest, read_toml
from varkit.core.errors import UsageError
from varkit.probes.catalog import probe_configs
from varkit.runs.folder import digest, run_name
from varkit.runs.unused import without_unused

MAX_CELLS = 50_000
MAIN = "grid"
"""The label along the `cell` dimension of the runs that set only the grid's keys."""
ARGUMENT = f"{KEY}."
"""Each of the environment's arguments is a key of its own in a study, with this before it."""


@dataclass(frozen=True)
class StudyProbe:
    """A measurement of each finished run."""

    kind: str
    config: Any
    at: tuple[int, ...]
    """The iterations to measure. If there are none, the last."""
    own_critic: bool
    """Whether it gets the run's critic, and does not fit one in its place."""

    def files(self, run: TrainConfig) -> dict[int, str]:
        """The name in the run's folder of each iteration's result."""
        stem = f"probes/{self.kind}-{digest(self.config)}{'-own' if self.own_critic else ''}"
        return {iteration: f"{stem}-{iteration:06}.nc" for iteration in self.at or [run.iterations]}


@dataclass(frozen=True)
class Study:
    cells: list[tuple[dict[str, Any], TrainConfig]]
    """Each cell's place along the dimensions, and its run."""
    probes: tuple[StudyProbe, ...]
    source: dict[str, Any]
    """The keys that all cells share, and the grid."""
    written: Mapping[str, Any]
    """All the settings as they were given."""
    edition: Edition
    asked: tuple[TrainConfig, ...]
    """Each cell's config with all its keys, also those that its run does not use."""

    @cached_property
    def runs(self) -> dict[str, TrainConfig]:
        """The distinct runs by folder name, seed by seed, so that a part of a study covers every cell."""
        distinct = dict.fromkeys(config for _, config in self.cells)
        return {run_name(x, self.edition): x for x in sorted(distinct, key=lambda config: config.seed)}

    @property
    def dims(self) -> dict[str, list[Any]]:
        return {key: list(dict.fromkeys(place[key] for place, _ in self.cells)) for key in self.cells[0][0]}


def read_study(source: str | Path | Mapping[str, Any] | Study, edition: Edition = TODAY) -> Study:
    """A TOML file, or a mapping like one: training keys, `grid`, `cells` and a table for each probe."""
    if isinstance(source, Study):
        return source
    values = dict(source) if isinstance(source, Mapping) else read_toml(Path(source))
    written = dict(values)
    sections: dict[str, Any] = {}
    known = ("grid", "cells", *probe_configs())
    for key in list(values):
        if key.lower() in known and key.lower() not in sections:
            sections[key.lower()] = values.pop(key)
        elif not _is_arguments(key) and (isinstance(values[key], Mapping) or _is_tables(values[key])):
            raise UsageError(f"unknown or repeated section {key!r}; {nearest(key, (*known, KEY))}")
    base, grid = _checked(values), _grid(sections.get("grid"))
    if not _is_tables(extras := sections.get("cells", [])) and extras != []:
        raise UsageError("cells must be a list of tables, each headed [[cells]]")
    if not grid and not extras:
        raise UsageError("the study has no grid: add a [grid] table of lists, such as folds = [1, 2, 4]")
    probes = tuple(_probe(kind, sections[kind], edition) for kind in probe_configs() if kind in sections)
    cells, asked = _cells(base, grid, extras, edition)
    if (streams := _common_streams(asked)) is not None:
        cells, asked = _cells({"streams": streams} | base, grid, extras, edition)
    shared = _gathered({key: value for key, value in base.items() if key not in grid})
    study = Study(cells, probes, shared | {"grid": grid}, written, edition, asked)
    _require_size(prod(map(len, study.dims.values())))
    for probe, config in product(probes, study.runs.values()):
        _require_measurable(probe, config)
    return study


def _common_streams(configs: Iterable[TrainConfig]) -> int | None:
    """What all cells get if one needs whole episodes or more streams, so that only the estimators differ."""
    free = [x for x in configs if x.preset == "default" and "streams" not in x.given]
    streams = [x.streams or 0 for x in free]
    if 0 in streams:
        return 0
    return max(streams) if free and max(x.folds for x in free) > min(streams) else None


def _is_tables(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, Mapping) for x in value)


def _is_arguments(key: str) -> bool:
    return key.partition(".")[0].lower().replace("-", "_") == KEY


def _named(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` under their fields' names, and each of the environment's arguments under its own."""
    named: dict[str, Any] = {}
    for key, value in values.items():
        argument = key.partition(".")[2]
        if _is_arguments(key) and (argument or isinstance(value, Mapping)):
            entries = {f"{ARGUMENT}{k}": x for k, x in ({argument: value} if argument else value).items()}
        else:
            entries = {field_name(TrainConfig, key): value}
        if twice := sorted(entries.keys() & named.keys()):
            raise UsageError(f"the key {twice[0]!r} is given twice")
        named |= entries
    return named


def _gathered(values: Mapping[str, Any]) -> dict[str, Any]:
    """As a config takes them, with the environment's arguments in one table."""
    arguments = {key.removeprefix(ARGUMENT): x for key, x in values.items() if key.startswith(ARGUMENT)}
    others = {key: x for key, x in values.items() if not key.startswith(ARGUMENT) and (x or key != KEY)}
    return overridden(others, {KEY: arguments} if arguments else {})


def _value(key: str, value: Any) -> Any:
    if not key.startswith(ARGUMENT):
        return checked(TrainConfig, key, value)
    argument = key.removeprefix(ARGUMENT)
    return checked(TrainConfig, KEY, {argument: value})[argument]


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _value(key, value) for key, value in _named(values).items()}


def _grid(table: Any) -> dict[str, list[Any]]:
    if table is None:
        return {}
    if not isinstance(table, Mapping) or not table:
        raise UsageError("the grid is empty: give it lists, such as folds = [1, 2, 4]")
    grid = {}
    for key, values in _named(table).items():
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not len(values):
            raise UsageError(f"the grid's {key} must be a list of one or more values, not {values!r}")
        _require_size(len(values))
        grid[key] = list({repr(x): x for x in (_value(key, value) for value in values)}.values())
    return grid


def _require_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise UsageError(f"the study has {cells:,} cells, above the limit of {MAX_CELLS:,}: split it")


def _cells(
    base: dict[str, Any], grid: dict[str, list[Any]], extras: list[Mapping[str, Any]], edition: Edition
) -> tuple[list[tuple[dict[str, Any], TrainConfig]], tuple[TrainConfig, ...]]:
    """An extra cell fixes the keys that it gives, and runs over the grid's other keys."""
    blocks = [(MAIN, grid)] if grid else []
    for extra in extras:
        names = [str(value) for key, value in extra.items() if key.lower() == "name"]
        values = _checked({key: value for key, value in extra.items() if key.lower() != "name"})
        others = ", ".join(f"{key}={_label(key, x)}" for key, x in values.items() if key not in grid)
        blocks.append((names[0] if names else others or MAIN, grid | {k: [v] for k, v in values.items()}))
    _require_size(sum(prod(map(len, lists.values())) for _, lists in blocks))
    named = any(name != MAIN for name, _ in blocks)
    cells: dict[tuple[Any, ...], TrainConfig] = {}
    asked = []
    for name, lists in blocks:
        for values in (dict(zip(lists, choice, strict=True)) for choice in product(*lists.values())):
            place = tuple(_coordinate(key, values[key]) for key in grid)
            if named:
                place += (name,)
            asked.append(edition.config(TrainConfig, overridden(_gathered(base), _gathered(values))))
            if cells.setdefault(place, config := _canonical(asked[-1], edition)) != config:
                raise UsageError(f"two different cells are named {name!r}")
    placed = [(dict(zip([*grid, "cell"], place, strict=False)), config) for place, config in cells.items()]
    return placed, tuple(asked)


def _label(key: str, value: Any) -> str:
    """An argument may hold anything, so it is written out in full."""
    if key == KEY:
        return ", ".join(f"{name}={x}" for name, x in (value or {}).items()) or "none"
    return str(value) if key.startswith(ARGUMENT) else label(value)


def _coordinate(key: str, value: Any) -> Any:
    return value if isinstance(value, int | float) else _label(key, value)


def _canonical(config: TrainConfig, edition: Edition) -> TrainConfig:
    """Cells that differ only in keys which they do not use are one run. One fold has nothing to average."""
    if not edition.original:
        config = without_unused(config, edition)
    # Every key is spelled out, so that the run is taken as it is, under any defaults.
    single = {"folds": 1, "average": "gradient"} if config.same_batch or config.folds == 1 else {}
    return train_config(asdict(config) | single | {"threads": 1})


def _probe(kind: str, table: Any, edition: Edition) -> StudyProbe:
    if not isinstance(table, Mapping):
        raise UsageError(f"{kind} must be a table, headed [{kind}]")
    at: Any = next((value for key, value in table.items() if key.lower() == "at"), [])
    if not isinstance(at, list | tuple) or not all(isinstance(x, int) and x >= 0 for x in at):
        raise UsageError(f"at = {at!r} in [{kind}] is not allowed: it should be a list of iterations")
    values = named_fields(
        probe_configs()[kind], {key: value for key, value in table.items() if key.lower() != "at"}
    )
    config = edition.config(probe_configs()[kind], values | {"threads": 1})
    return StudyProbe(kind, config, tuple(sorted(set(at))), edition.own_critic)


def _require_measurable(probe: StudyProbe, config: TrainConfig) -> None:
    if probe.kind in config.probes:
        raise UsageError(f"{probe.kind} is asked for both in training and in [{probe.kind}]: keep one")
    for iteration in probe.at:
        if iteration > config.iterations or (
            iteration % config.checkpoint_every and iteration != config.iterations
        ):
            raise UsageError(
                f"[{probe.kind}] is at iteration {iteration}, but the runs have a checkpoint every "
                f"{config.checkpoint_every} iterations up to {config.iterations}"
            )
