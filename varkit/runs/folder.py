"""A run's folder: its name, what it holds, and the one process that may write it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import xarray as xr
from filelock import FileLock, Timeout

from varkit.agents.checkpoint import Checkpoint, checkpoint_path, list_checkpoints, read_checkpoint
from varkit.config.editions import EDITIONS, TODAY, Edition, identity, later_keys, stored_config
from varkit.config.settings import TrainConfig, as_json
from varkit.config.validation import label
from varkit.core.errors import UsageError
from varkit.core.sources import edited_files
from varkit.results import store
from varkit.results.store import FORMAT_VERSION, require_format, write_atomically

MAX_NAME = 60
"""Before the seed and the digest. A study's deepest file then leaves over 100 of Windows' 260 characters."""
ORIGINAL_MAX_NAME = 100


def run_name(config: TrainConfig, edition: Edition = TODAY) -> str:
    """A folder's name: the first keys that differ from the edition's defaults, and a digest of all.

    >>> run_name(TrainConfig(env="varkit/LQG-v0", max_kl=0.01))[:-9]
    'LQG-v0_trpo_K1_max_kl=0.01_seed0'
    """
    values, usual = as_json(config), as_json(edition.config(TrainConfig, {"preset": config.preset}))
    usual["preset"] = "default"
    usual |= {key: values[key] for key in ("env", "algo", "folds", "seed")}
    changed = [f"{key}={label(x)}" for key, x in (config.env_kwargs or {}).items()]
    if estimator := values.pop("estimator"):
        changed.append(estimator.replace(",", "-").replace(":", "-"))
    del values["env_kwargs"]
    if values["final_kl"] is None:  # It goes with a max_kl that was given.
        del values["final_kl"]
    changed += [f"{key}={label(x)}" for key, x in values.items() if x != usual[key]]
    parts = [re.split("[/:]", config.env)[-1], config.algo, f"K{config.folds}", *changed]
    parts = [re.sub(r"[^\w.=-]", "", part, flags=re.ASCII) for part in parts]
    if edition.original:
        readable = "_".join(parts)[:ORIGINAL_MAX_NAME]
    else:
        # A value that was cut short would read as another.
        starts = accumulate(parts, "{}_{}".format)
        readable = max((x for x in starts if len(x) <= MAX_NAME), key=len, default=parts[0][:MAX_NAME])
    return f"{readable}_seed{config.seed}_{digest(config)}"


def digest(config: Any) -> str:
    return hashlib.sha256(json.dumps(identity(config), sort_keys=True).encode()).hexdigest()[:8]


RESULTS = ("run.nc", "checkpoints", "probes", "study.json")
TASK = "task.json"


def stored_settings(folder: Path) -> dict[str, Any] | None:
    """The settings of the run in `folder`, or None if it holds none."""
    path = folder / "config.json"
    if not path.is_file():
        if others := [name for name in RESULTS if (folder / name).exists()]:
            raise UsageError(f"{folder} holds {others[0]} of another result: give another folder as `out=`")
        return None
    stored = dict(read_record(path, ("config",))["config"])
    # An estimator that was given as an object is recorded by its class, in the place of the keys for one.
    given = "estimator" in stored and "baseline" not in stored
    return stored if given else as_json(stored_config(stored, path))


def _readings(config: TrainConfig) -> Iterator[tuple[Edition, TrainConfig]]:
    """What the keys given to `config` have meant in each edition of the defaults, oldest first."""
    for edition in EDITIONS:
        with suppress(UsageError):
            yield edition, edition.config(TrainConfig, config.given)


def as_begun(
    folder: Path, config: TrainConfig, recorded: Callable[[TrainConfig], dict[str, Any]] = as_json
) -> TrainConfig:
    """`config` with the defaults that it had when it began the run in `folder`, if it did.

    `recorded` gives what a run stores of its config. If that leaves several editions, the latest is taken.
    """
    stored, readings = stored_settings(folder) or {}, [x for _, x in _readings(config)]
    return next((x for x in readings[::-1] if _with_later_keys(stored, recorded(x)) == recorded(x)), config)


def _with_later_keys(stored: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in later_keys(TrainConfig).items() if key in settings} | stored


def default_folder(parent: Path, config: TrainConfig) -> Path:
    """The folder in which the same keys have begun a run, or else a new one."""
    folders = (parent / run_name(x, edition) for edition, x in _readings(config))
    return next((x for x in folders if (x / "config.json").exists()), parent / run_name(config))


def read_record(path: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    """A JSON file of varkit's that holds `keys`."""
    try:
        stored = json.loads(path.read_bytes())
        require_format(stored.get("format_version"), path)
        return {key: stored[key] for key in keys}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, AttributeError) as error:
        raise store.Damaged(f"cannot read {path}: it is cut off, or is not varkit's") from error


def require_same_run(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether `folder` holds this run already. If it holds another, say how they differ."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file: give another folder as `out=`")
    stored = stored_settings(folder)
    if stored is None:
        return False
    stored = _with_later_keys(stored, settings)
    if stored == settings:
        return True
    keys = [key for key in stored | settings if stored.get(key) != settings.get(key)]
    changes = ", ".join(f"{key} is {stored.get(key)!r} there and {settings.get(key)!r} here" for key in keys)
    raise UsageError(f"{folder} holds another run ({changes}): give another folder as `out=`")


def record_task(folder: Path, record: dict[str, str]) -> None:
    """Keep the digests of the user's files that make the task. A run that holds no work yet starts afresh."""
    if not record or ((folder / TASK).exists() and _holds_work(folder)):
        return
    if not _holds_work(folder):
        checkpoint_path(folder, 0).unlink(missing_ok=True)
    content = json.dumps({"format_version": FORMAT_VERSION, "digests": record}, indent=1)
    write_atomically(folder / TASK, content.encode())


def require_same_task(folder: Path) -> None:
    """Before going on with a run, or taking it as done."""
    if not ((folder / TASK).exists() and _holds_work(folder)):
        return
    if edited := edited_files(read_record(folder / TASK, ("digests",))["digests"]):
        raise UsageError(
            f"{edited[0]} has changed since the run in {folder} began: undo that, or give another folder as "
            f"`out=`. If the edit leaves the task as it was, delete {TASK} in each run's folder"
        )


def _holds_work(folder: Path) -> bool:
    """Whether it has more than the untrained policy."""
    trained = any(int(path.stem) for path in list_checkpoints(folder))
    return trained or (folder / "run.nc").exists() or any(folder.glob("probes/*.nc"))


@contextmanager
def claim(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this run. The system frees the lock however the process ends."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"another process is writing the run in {folder}") from None
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}") from error
    try:
        if not require_same_run(folder, settings):
            content = json.dumps({"format_version": FORMAT_VERSION, "config": settings}, indent=1)
            write_atomically(folder / "config.json", content.encode())
        for leftover in folder.rglob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def is_finished(folder: Path, config: TrainConfig) -> bool:
    """Whether `folder` holds all of this run. A damaged result counts as none, since resuming rewrites it."""
    if (run := whole_result(folder / "run.nc")) is None or not run.attrs["complete"]:
        return False
    probed = (path for kind in config.probes for path in folder.glob(f"probes/{kind}-*.nc"))
    settings = later_keys(TrainConfig) | store.settings_of(run)
    return settings == as_json(config) and all(whole_result(path) is not None for path in probed)


def whole_result(path: Path) -> xr.Dataset | None:
    """None if the file is absent or cut off."""
    try:
        return store.read(path) if path.exists() else None
    except store.Damaged:
        return None


def probe_path(folder: Path, kind: str, iteration: int) -> Path:
    return folder / "probes" / f"{kind}-{iteration:06}.nc"


def last_checkpoint(folder: Path, config: TrainConfig) -> Checkpoint | None:
    if not (paths := list_checkpoints(folder)):
        return None
    try:
        saved = read_checkpoint(paths[-1])
    except UsageError as error:
        raise UsageError(f"{error}. Remove that file to resume from the checkpoint before it") from error
    if as_json(saved.config) != as_json(config):
        raise UsageError(f"{paths[-1]} belongs to another run")
    return replace(saved, config=config)
