"""Dask workers. Nothing else in varkit knows Dask. It is slow to import, so that waits until it is used."""

from __future__ import annotations

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from tempfile import TemporaryDirectory
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle
import gymnasium
from gymnasium.envs import registration

from varkit.core.errors import RunError, UsageError
from varkit.core.exiting import exit_quickly
from varkit.core.importing import WorkingFolder
from varkit.core.threads import available_cores

if TYPE_CHECKING:
    import distributed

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
    # TLS does not cover Dask's HTTP servers, which would show logs and call stacks to any user.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # These monitors feed a dashboard that is not served, and take the GIL from the work all the time.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "500ms",
}
_CREDENTIALS: dict[str, distributed.Security] = {}
"""Those of this program's local clusters, by address, so that it may give one as `scheduler`."""


@dataclass(frozen=True)
class Workers:
    """A `Mapper` that runs on a cluster."""

    client: distributed.Client

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Results in order. Only a few are under way at once, so memory does not grow with their number."""
        task, waiting = _Task(cloudpickle.dumps(function), tuple(gymnasium.registry)), iter(items)
        running: deque[tuple[Any, distributed.Future]] = deque()
        while True:
            room = 3 * max(1, sum(self.client.nthreads().values())) - len(running)
            running.extend((item, self._submit(task, item)) for item in islice(waiting, max(room, 0)))
            if not running:
                return
            outcome = _outcome(running[0][1])
            if isinstance(outcome, _Wanted):
                # The others under way will want the same spec.
                task = task.with_spec(outcome.id)
                running = deque((item, self._submit(task, item)) for item, _ in running)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                running.popleft()
                yield outcome

    def outcomes(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each item's index, with its result or the exception that it raised, as it finishes."""
        task, suspects = _Task(cloudpickle.dumps(function), tuple(gymnasium.registry)), []
        for index, outcome in self._together(task, items, range(len(items))):
            if isinstance(outcome, _WorkerDied) and len(items) > 1:
                suspects.append(index)
            else:
                yield index, outcome
        # Dask blames every task that a dead worker held, begun or not. Alone, only the culprit fails again.
        for index in sorted(suspects):
            yield from self._together(task, items, [index])

    def _together(
        self, task: _Task, items: Sequence[Any], indices: Sequence[int]
    ) -> Iterator[tuple[int, Any]]:
        import distributed

        running = {self._submit(task, items[index], -index): (index, task) for index in indices}
        for future in (finished := distributed.as_completed(running, loop=self.client.loop)):
            (index, task), outcome = running.pop(future), _outcome(future)
            # Dask would compute a result that it still holds again if its worker died.
            future.release()
            if not isinstance(outcome, _Wanted):
                yield index, outcome
                continue
            try:
                task = task.with_spec(outcome.id)
            except UsageError as error:
                yield index, error
                continue
            running[again := self._submit(task, items[index], -index)] = index, task
            finished.add(again)

    def _submit(self, task: _Task, item: Any, priority: int = 0) -> distributed.Future:
        return self.client.submit(task, cloudpickle.dumps(item), pure=False, priority=priority)


@dataclass(frozen=True, eq=False)
class _Task:
    """A function that sees Gymnasium's registry as the user's program has it.

    Which ids a function makes cannot be told beforehand, and a worker's own spec of the same id may differ.
    So a task carries the ids alone. It stops where it first reads a spec, and is sent again with that one.

    The function and its item travel as bytes. Dask would open them before the working folder is searched, and
    a worker that cannot import one of the user's classes there dies without a word.
    """

    function: bytes
    ids: tuple[str, ...]
    specs: dict[str, bytes] = field(default_factory=dict)
    folder: WorkingFolder = field(default_factory=WorkingFolder.here)

    def with_spec(self, env_id: str) -> _Task:
        try:
            return replace(self, specs=self.specs | {env_id: cloudpickle.dumps(gymnasium.spec(env_id))})
        except Exception as error:
            raise UsageError(f"the registration of {env_id} cannot be sent to a worker: {error}") from error

    def __call__(self, item: bytes) -> Any:
        try:
            with self.folder.searched():
                specs = {env_id: cloudpickle.loads(spec) for env_id, spec in self.specs.items()}
                with _REGISTRY.showing(self.ids, specs):
                    return cloudpickle.loads(self.function)(cloudpickle.loads(item))
        except _Wanted as wanted:
            return _Wanted(wanted.id)
        except SystemExit as error:
            raise RunError(f"it called sys.exit({error.code!r})") from error


class _Wanted(BaseException):
    """A task needs the spec of this id. No `except Exception` on the way may take that for a fault."""

    def __init__(self, env_id: str) -> None:
        self.id = env_id


class _Unsent(registration.EnvSpec):
    """Stands in a worker's registry for a spec of which only the id has come."""

    def __init__(self, env_id: str) -> None:
        self.id = env_id
        self.namespace, self.name, self.version = registration.parse_env_id(env_id)

    def __getattribute__(self, name: str) -> Any:
        if name in registration.EnvSpec.__dataclass_fields__ and name not in (
            "id",
            "namespace",
            "name",
            "version",
        ):
            raise _Wanted(self.id)
        return super().__getattribute__(name)


class _Registry:
    """A worker's Gymnasium registry. Its threads share it, and get it back when the last task ends."""

    def __init__(self) -> None:
        self.lock, self.tasks = Lock(), 0
        self.own: dict[str, registration.EnvSpec] = {}

    @contextmanager
    def showing(self, ids: Sequence[str], specs: dict[str, registration.EnvSpec]) -> Iterator[None]:
        registry, unsent = gymnasium.registry, {env_id: _Unsent(env_id) for env_id in ids}
        with self.lock:
            if not self.tasks:
                self.own = dict(registry)
                registry.update(unsent)
            registry.update(unsent | registry | specs)
            self.tasks += 1
        # The user's module registers its ids again when a worker imports it.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        try:
            yield
        finally:
            with self.lock:
                self.tasks -= 1
                if not self.tasks:
                    registry.update(self.own)
                    for env_id in [key for key, spec in registry.items() if isinstance(spec, _Unsent)]:
                        del registry[env_id]


_REGISTRY = _Registry()


class _WorkerDied(RunError):
    """Dask gave up on a task because the workers that held it died."""


def _outcome(future: distributed.Future) -> Any:
    import distributed

    try:
        return future.result()
    except distributed.KilledWorker:
        return _WorkerDied(
            "its worker died each time that it was tried: "
            "the environment may have crashed it, or the machine may be short of memory"
        )
    except distributed.client.FutureCancelledError as error:
        raise RunError("the connection to the scheduler was lost") from error
    except Exception as error:
        return error


def require_choice(count: int | None, scheduler: str | None) -> None:
    if count is not None and scheduler is not None:
        raise UsageError("give a number of workers or `scheduler=`, not both")
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_WORKERS):
        raise UsageError(
            f"the number of workers must be a whole number from 1 to {MAX_WORKERS}, not {count!r}"
        )


@contextmanager
def workers(count: int | None = None, scheduler: str | None = None) -> Iterator[Workers]:
    """Single-threaded local workers, one for each core by default, or those of a running Dask scheduler.

    Only this program can join the local workers. Where work runs changes no number.

    Args:
        count: The number of local workers. Default: one for each core.
        scheduler: In place of `count`, the address of a running Dask scheduler.

    Yields:
        The `mapper` for `decompose`, `compare` or `report`. Local workers stop when the block ends.

    Raises:
        UsageError: If both arguments are given, or the scheduler cannot be joined.

    Examples:
        >>> with varkit.workers(4) as pool:  # doctest: +SKIP
        ...     terms = varkit.decompose("model.zip", "Hopper-v5", mapper=pool)
    """
    import distributed

    require_choice(count, scheduler)
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local_cluster(count or available_cores()))
        try:
            client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False, security=_CREDENTIALS.get(address)
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"cannot join a Dask scheduler at {scheduler}: {error}") from error
        stack.enter_context(client)
        if not scheduler:
            client.run(exit_quickly)
        yield Workers(client)


@contextmanager
def _local_cluster(count: int) -> Iterator[str]:
    """Its address."""
    import dask
    import distributed

    # A new worker would run the user's script again from the top. Without a main module it has none to run.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    environment = dict(os.environ)
    try:
        with (
            # Workers import from their scratch folder. Dask's own has a fixed name, which any user can take.
            TemporaryDirectory(prefix="varkit-", ignore_cleanup_errors=True) as scratch,
            dask.config.set(LOCAL_SETTINGS | {"temporary-directory": scratch}),
            # Dask's HTTP servers listen on every interface unless each is given an address.
            distributed.LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host=LOOPBACK,
                # Every user of the machine can reach a loopback port, and whoever joins can run code.
                security=distributed.Security.temporary(),
                dashboard_address=f"{LOOPBACK}:0",
                worker_dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=None,
                silence_logs=50,
            ) as cluster,
        ):
            _CREDENTIALS[address := cluster.scheduler_address] = cluster.security
            try:
                yield address
            finally:
                del _CREDENTIALS[address]
    finally:
        sys.modules["__main__"] = main
        # Dask sets its workers' variables in this process too.
        os.environ.clear()
        os.environ.update(environment)
