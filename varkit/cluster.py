"""Dask workers. Nothing else in varkit knows Dask."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

import dask
import distributed
import gymnasium
from gymnasium.envs.registration import EnvSpec

from varkit.errors import RunError, UsageError
from varkit.threads import available_cores

LOOPBACK = "127.0.0.1"
MAX_WORKERS = 1024
CONNECT_SECONDS = 10
LOCAL_SETTINGS = {
    # Dask's own, less MALLOC_TRIM_THRESHOLD_, under which a worker spends half its time in page faults.
    "distributed.nanny.pre-spawn-environ": {
        "OMP_NUM_THREADS": 1,
        "MKL_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
    },
    # These monitors feed a dashboard that is not served, and take the GIL from the work all the time.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "500ms",
}


@dataclass(frozen=True)
class Workers:
    """A `Mapper` that runs on a cluster."""

    client: distributed.Client

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Results in order. Only a few are under way at once, so memory does not grow with their number."""
        task, waiting = _Task.of(function), iter(items)
        running: deque[distributed.Future] = deque()
        while True:
            room = 3 * max(1, sum(self.client.nthreads().values())) - len(running)
            running.extend(self._submit(task, item) for item in islice(waiting, max(room, 0)))
            if not running:
                return
            if isinstance(outcome := _outcome(running.popleft()), Exception):
                raise outcome
            yield outcome

    def outcomes(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each item's index, with its result or the exception that it raised, as it finishes."""
        task = _Task.of(function)
        indices = {self._submit(task, item, priority=-index): index for index, item in enumerate(items)}
        for future in distributed.as_completed(indices, loop=self.client.loop):
            yield indices[future], _outcome(future)

    def _submit(self, task: "_Task", item: Any, priority: int = 0) -> distributed.Future:
        return self.client.submit(task, _Sealed(item), pure=False, priority=priority)


class _Sealed:
    """Keeps Dask from looking for its own tasks inside an argument."""

    def __init__(self, item: Any) -> None:
        self.item = item


@dataclass(frozen=True, eq=False)
class _Task:
    """A function, with Gymnasium's registry, to which the user's program may have added."""

    function: Callable[[Any], Any]
    specs: dict[str, EnvSpec]

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> "_Task":
        return cls(function, dict(gymnasium.registry))

    def __call__(self, sealed: _Sealed) -> Any:
        gymnasium.registry.update(self.specs)
        return self.function(sealed.item)


def _outcome(future: distributed.Future) -> Any:
    try:
        return future.result()
    except distributed.KilledWorker:
        return RunError("its worker died each time that it was tried; the machine may be short of memory")
    except distributed.client.FutureCancelledError as error:
        raise RunError("the connection to the scheduler was lost") from error
    except Exception as error:
        return error


def require_choice(count: int | None, scheduler: str | None) -> None:
    if count is not None and scheduler is not None:
        raise UsageError("give workers or scheduler, not both")
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_WORKERS):
        raise UsageError(f"workers must be a whole number from 1 to {MAX_WORKERS}, not {count!r}")


@contextmanager
def workers(count: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """Single-threaded local workers, one for each core by default, or those of a running Dask scheduler.

    Pass the result as the `mapper` of `decompose`, `compare` or `report`.
    """
    require_choice(count, scheduler)
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local_cluster(count or available_cores()))
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"cannot join a Dask scheduler at {scheduler}: {error}") from error
        yield Workers(stack.enter_context(client))


@contextmanager
def _local_cluster(count: int) -> Iterator[distributed.LocalCluster]:
    # A new worker would run the user's script again from the top. Without a main module it has none to run.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    environment = dict(os.environ)
    try:
        with (
            dask.config.set(LOCAL_SETTINGS),
            # Dask's HTTP servers listen on every interface unless each is given an address.
            distributed.LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host=LOOPBACK,
                dashboard_address=f"{LOOPBACK}:0",
                worker_dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=None,
                silence_logs=50,
            ) as cluster,
        ):
            yield cluster
    finally:
        sys.modules["__main__"] = main
        # Dask sets its workers' variables in this process too.
        os.environ.clear()
        os.environ.update(environment)
