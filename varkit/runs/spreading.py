"""Sharing a run's streams among processes, for a task that threads cannot share."""

import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from varkit.core.errors import RunError
from varkit.core.progress import log
from varkit.core.seeding import named_rng
from varkit.core.threads import serial_blas
from varkit.episodes.playing import Play, Played, Player, Position
from varkit.episodes.rollout import collect
from varkit.policies import MLPPolicy
from varkit.probes.identity import Entry, TaskCode, WorkerCheck, with_entries
from varkit.probes.runner import MAX_PROCESSES, SPREAD_PARAMETERS
from varkit.simulators import EnvSpec, make_simulator
from varkit.simulators.make import kind_of

WORTH_SPREADING = 6
"""Seconds of sampling. Starting the processes and checking them takes one or two."""
IDLE_SECONDS = 10
"""A process ends after so long without work, as when the run is killed. Its successor replays its streams."""

_task: EnvSpec
"""In a worker, the run's."""


class Spreader:
    """A `Play` that starts here, and moves to a process for each thread once that is worth it."""

    def __init__(self, env: EnvSpec, threads: int, batches: int) -> None:
        self.env, self.threads, self.batches_left = env, min(threads, MAX_PROCESSES), batches
        self.workers: list[ProcessPoolExecutor] = []

    def around(self, player: Player) -> Play:
        self.player, self.undecided = player, kind_of(player.simulator) == "general"
        return self

    def __call__(self, position: Position, policy: MLPPolicy, noise: np.ndarray) -> Played:
        block, blocks = self.player.block, len(position.seeds) // self.player.block
        if self.workers:
            edges = np.arange(len(self.workers) + 1) * blocks // len(self.workers) * block
            shares = [(position.select(rows), noise[:, rows]) for rows in map(slice, edges, edges[1:])]
            return Played.join(list(self._map(partial(_play, block, policy), shares)))
        started, played = perf_counter(), self.player(position, policy, noise)
        self.batches_left -= 1
        if self.undecided and (perf_counter() - started) * self.batches_left > WORTH_SPREADING:
            self.undecided = False
            if min(self.threads, blocks) > 1 and len(policy.parameters) <= SPREAD_PARAMETERS:
                self._start(min(self.threads, blocks), policy)
        return played

    def _start(self, count: int, policy: MLPPolicy) -> None:
        """The streams stay here if another process would not run the same task."""
        task = TaskCode.of(self.env, self.player.simulator)
        setup = {"timeout": IDLE_SECONDS, "initializer": _set_up, "initargs": (task.entries, self.env)}
        self.workers = [ProcessPoolExecutor(1, **setup) for _ in range(count)]
        try:
            for worker in self.workers:  # They import side by side.
                worker.submit(int)
            difference = WorkerCheck(partial(_two_episodes, self.env, policy), task, ()).difference(self._map)
        except Exception as error:  # The environment's own code is pickled and run, and may raise anything.
            difference = str(error)
        if difference:
            log.info("this runs on one core, since other processes differ: %s", difference)
            self.close()

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Each item always goes to the same process, which holds its streams."""
        try:
            futures = [worker.submit(function, x) for worker, x in zip(self.workers, items, strict=False)]
            return iter([future.result() for future in futures])
        except BrokenProcessPool as error:
            raise RunError(f"a process that runs {self.player.simulator.name} has died") from error

    def close(self) -> None:
        while self.workers:
            self.workers.pop().shutdown(kill_workers=True)


def _two_episodes(env: EnvSpec, policy: MLPPolicy) -> bytes:
    with serial_blas(), closing(make_simulator(env)) as simulator:
        data = collect(simulator, policy, 2, named_rng(0, "processes"))
    return data.observations.tobytes() + data.rewards.tobytes()


def _set_up(entries: Sequence[Entry], env: EnvSpec) -> None:
    global _task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then ends its workers.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    _task = with_entries(entries, lambda same: same, env)


@cache
def _player(block: int) -> Player:
    simulator = make_simulator(_task)
    serial_blas()  # For the rest of this process.
    return Player(simulator, block)


def _play(block: int, policy: MLPPolicy, share: tuple[Position, np.ndarray]) -> Played:
    return _player(block)(share[0], policy, share[1])
