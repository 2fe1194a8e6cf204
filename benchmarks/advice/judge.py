"""Stable-Baselines3 trains each agent, continues it under a change, and scores what it learned."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.advice.cases import Case
from benchmarks.keeping import Job, digest
from benchmarks.peer import APART, Settings, lean, save

SPANS = 4
"""The judge trains for this many times the trial's length."""
EPISODES = 20


class Gain(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, differences: np.ndarray) -> "Gain":
        """The mean of one difference a seed, with a 95% t interval. A run that diverged is a sure loss."""
        mean = float(differences.mean())
        if not np.isfinite(mean):
            return cls(mean, mean, mean)
        reach = float(stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences))
        return cls(mean, mean - reach, mean + reach)


@dataclass(frozen=True)
class Trainee:
    """A case, and the folder of its agent and its results."""

    case: Case
    folder: Path

    @property
    def agent(self) -> Job:
        return Job(self.folder / "agent.json", self._train)

    def check(self) -> None:
        if (kept := self.agent.read()) and kept["case"] != json.loads(json.dumps(self.case[2:])):
            raise SystemExit(f"{self.folder} holds another definition of {self.case.name}; remove it")

    def run(self, changes: Settings, steps: int, seed: int) -> Job:
        """One continuation. Arms that come to the same settings share it."""
        changes = {key: x for key, x in changes.items() if x != self.case.settings.get(key)}
        path = self.folder / "runs" / f"{digest(changes)}-{steps}-{seed}.json"
        return Job(path, partial(self._continue, changes, steps, seed))

    def arm(self, changes: Settings, fork_steps: int, seeds: int) -> list[Job]:
        return [self.run(changes, SPANS * fork_steps, APART * (1 + i)) for i in range(seeds)]

    def returns(self, changes: Settings, fork_steps: int, seeds: int) -> np.ndarray | None:
        """None until every seed is run."""
        kept = [job.read() for job in self.arm(changes, fork_steps, seeds)]
        return np.array([x["return"] for x in kept]) if all(kept) else None

    def gain(self, changes: Settings, fork_steps: int, seeds: int) -> Gain | None:
        if not changes:
            return Gain(0.0, 0.0, 0.0)
        changed, unchanged = (self.returns(x, fork_steps, seeds) for x in (changes, {}))
        return None if changed is None or unchanged is None else Gain.of(changed - unchanged)

    def _train(self) -> dict[str, Any]:
        case = self.case
        with lean():
            model = (case.base if case.healthy_steps else case.base._replace(settings=case.settings)).new()
            if case.healthy_steps:
                save(model.learn(case.healthy_steps), self.folder)
                model = case.base.load(self.folder, case.fault, APART // 4)
            if case.faulty_steps:
                save(model.learn(case.faulty_steps, reset_num_timesteps=False), self.folder)
            return {"case": case[2:], "return": case.base.evaluate(model, EPISODES, APART // 2)}

    def _continue(self, changes: Settings, steps: int, seed: int) -> dict[str, Any]:
        base, started = self.case.base, process_time()
        with lean():
            model = base.load(self.folder, changes, seed)
            try:
                score = base.evaluate(model.learn(steps), EPISODES, seed + APART // 2)
            except RuntimeError:
                if _finite(model):
                    raise
        score = score if _finite(model) and np.isfinite(score) else -np.inf
        return {"changes": changes, "return": score, "seconds": process_time() - started}


def _finite(model: Any) -> bool:
    return bool(np.isfinite(model.policy.parameters_to_vector()).all())
