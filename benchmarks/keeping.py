"""Results kept one to a file, so that several processes can share a folder without repeating work."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Job(NamedTuple):
    path: Path
    work: Callable[[], dict[str, Any]]

    def read(self) -> dict[str, Any] | None:
        return json.loads(self.path.read_text()) if self.path.exists() else None

    def result(self, wait: bool = True) -> dict[str, Any]:
        """The kept result, made first if need be. Without `wait`, raises Timeout if another is making it."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), blocking=wait):
                if not self.path.exists():
                    scratch = self.path.with_suffix(".part")
                    scratch.write_text(json.dumps(self.work()))
                    scratch.replace(self.path)
        return self.read()


def finish(jobs: Iterable[Job]) -> list[dict[str, Any]]:
    """Every job's result. Those that another process has begun are left till last."""
    jobs = list(jobs)
    for job in jobs:
        with suppress(Timeout):
            job.result(wait=False)
    return [job.result() for job in jobs]
