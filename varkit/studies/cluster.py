"""Dask workers. Nothing else in varkit knows Dask. It is slow to import, so that waits until it is used."""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle

from varkit.core.errors import RunError, UsageError
from varkit.core.importing import WorkingFolder
from varkit.core.threads import available_cores

if TYPE_CHECKING:
    import distributed


class Cluster(Protocol):
    """Any of Dask's. It brings its own TLS keys."""

    @property
    def scheduler_address(self) -> str: ...


Scheduler = str | Cluster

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
HOST = """
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from varkit.studies.cluster import host_cluster
host_cluster()
"""
"""The program that holds a local cluster. It and its workers leave Ctrl-C to the user's program."""
_CREDENTIALS: dict[Scheduler, distributed.Security] = {}
"""Those of this program's local clusters, by address, so that it may give one as `scheduler`."""


@dataclass(frozen=True)
class Workers:
    """A `Mapper` that runs on a cluster."""

    client: distributed.Client

    def __call__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Results in order. Only a few are under way at once, so memory does not grow with their number."""
        task, waiting = _Task(_pickled(function)), iter(items)
        running: deque[distributed.Future] = deque()
        while True:
            room = 3 * max(1, sum(self.client.nthreads().values())) - len(running)
            running.extend(self._submit(task, item) for item in islice(waiting, max(room, 0)))
            if not running:
                return
            outcome = _outcome(running.popleft())
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def outcomes(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each item's index, with its result or the exception that it raised, as it finishes."""
        task, suspects = _Task(_pickled(function)), []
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

        running = {self._submit(task, items[index], -index): index for index in indices}
        for future in distributed.as_completed(running, loop=self.client.loop):
            index, outcome = running.pop(future), _outcome(future)
            # Dask would compute a result that it still holds again if its worker died.
            future.release()
            yield index, outcome

    def _submit(self, task: _Task, item: Any, priority: int = 0) -> distributed.Future:
        return self.client.submit(task, _pickled(item), pure=False, priority=priority)


def _pickled(work: Any) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:  # Pickling runs the user's code.
        raise UsageError(
            f"the environment, its registration or an estimator cannot be sent to a worker: {error}"
        ) from error


@dataclass(frozen=True, eq=False)
class _Task:
    """A function that finds the modules in the user's working folder.

    The function and its item travel as bytes. Dask would open them before that folder is searched, and a
    worker that cannot import one of the user's classes there dies without a word.
    """

    function: bytes
    folder: WorkingFolder = field(default_factory=WorkingFolder.here)

    def __call__(self, item: bytes) -> Any:
        # The user's module registers its ids again when a worker imports it.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        try:
            with self.folder.searched():
                return cloudpickle.loads(self.function)(cloudpickle.loads(item))
        except SystemExit as error:
            raise RunError(f"it called sys.exit({error.code!r})") from error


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


def require_choice(count: int | None, scheduler: Scheduler | None) -> None:
    if count is not None and scheduler is not None:
        raise UsageError("give a number of workers or `scheduler=`, not both")
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_WORKERS):
        raise UsageError(
            f"the number of workers must be a whole number from 1 to {MAX_WORKERS}, not {count!r}"
        )


@contextmanager
def workers(count: int | None = None, scheduler: Scheduler | None = None) -> Iterator[Workers]:
    """Single-threaded local workers, one for each core by default, or those of a running Dask scheduler.

    Only this program can join the local workers. Where work runs changes no number.

    Args:
        count: The number of local workers. Default: one for each core.
        scheduler: In place of `count`, a Dask cluster such as a `SLURMCluster`, or its scheduler's address.

    Yields:
        The `mapper` for `decompose`, `compare` or `report`. Local workers stop when the block ends.

    Raises:
        UsageError: If both arguments are given, or the scheduler cannot be joined.

    Examples:
        >>> with varkit.workers(4) as pool:  # doctest: +SKIP
        ...     terms = varkit.decompose("model.zip", "Hopper-v5", mapper=pool)
    """
    require_choice(count, scheduler)
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_local_cluster(count or available_cores()))
        yield Workers(stack.enter_context(_client(address)))


def _client(address: Scheduler) -> distributed.Client:
    import distributed

    try:
        return distributed.Client(
            address, timeout=CONNECT_SECONDS, set_as_default=False, security=_CREDENTIALS.get(address)
        )
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = str(error)
    # A client that failed closes when it is collected. If another is starting just then, Dask deadlocks.
    gc.collect()
    raise UsageError(f"cannot join a Dask scheduler at {address}: {reason}")


@contextmanager
def _local_cluster(count: int) -> Iterator[str]:
    """Its address.

    A process of its own holds it. In the user's, Dask would set environment variables and its own settings,
    and each worker would run the user's script again from the top.
    """
    # The host is ended abruptly, so its workers must not hold back output, and it leaves semaphores.
    command = [sys.executable, "-P", "-W", "ignore:resource_tracker", "-c", HOST]
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    # Otherwise a worker's main thread sizes each heartbeat with draws from `random`, which the task may be
    # using. Dask reads this as it is imported, so it cannot be among the settings.
    variables["DASK_DISTRIBUTED__COMM__OFFLOAD"] = "False"
    with (
        # Workers import from their scratch folder. Dask's own has a fixed name, which any user can take.
        TemporaryDirectory(prefix="varkit-", ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=variables) as host,
    ):
        try:
            _tell(host, sys.path)
            import dask  # While the host imports it too.
            import distributed

            # Every user of the machine can reach a loopback port, and whoever joins can run code.
            security = distributed.Security.temporary()
            _tell(host, (count, scratch, security, dask.config.config))
            while not (announcement := Path(scratch, "address")).exists():
                if host.poll() is not None:
                    raise RunError("the local workers could not be started")
                time.sleep(0.02)
            _CREDENTIALS[address := announcement.read_text()] = security
            try:
                yield address
            finally:
                del _CREDENTIALS[address]
        finally:
            host.kill()  # A worker ends with the process that started it.


def _tell(host: subprocess.Popen[bytes], message: object) -> None:
    assert host.stdin
    with suppress(BrokenPipeError):
        pickle.dump(message, host.stdin)


def host_cluster() -> None:
    """Hold a local cluster until the program that asked for it ends, or ends this one."""
    import dask
    import distributed

    count, scratch, security, settings = pickle.load(sys.stdin.buffer)
    dask.config.update(dask.config.config, settings)
    dask.config.set(LOCAL_SETTINGS | {"temporary-directory": scratch})
    # Dask's HTTP servers listen on every interface unless each is given an address.
    cluster = distributed.LocalCluster(
        n_workers=count,
        threads_per_worker=1,
        host=LOOPBACK,
        security=security,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=None,
        silence_logs=50,
    )
    Path(scratch, "draft").write_text(cluster.scheduler_address)
    Path(scratch, "draft").rename(Path(scratch, "address"))
    sys.stdin.buffer.read()
    os._exit(0)
