"""A separate value network as a critic."""

from dataclasses import dataclass
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch
from gymnasium import spaces

from varkit.core.errors import UsageError
from varkit.core.importing import fault_of
from varkit.core.threads import chunks
from varkit.policies.copies import Copy
from varkit.policies.inputs import Form, forms, require_one_reading
from varkit.policies.returned import close, described

ROWS = 1024


@dataclass(frozen=True, eq=False)
class ModuleCritic:
    """A private copy, in evaluation mode, of a module or function from observations to their values."""

    copy: Copy
    form: Form

    @classmethod
    def wrap(
        cls, source: Any, observations: np.ndarray, space: spaces.Space | None, seen: tuple[Any, ...]
    ) -> "ModuleCritic":
        """Check it on observations (n, size), which it gets in the shape of `space`, or flat without one."""
        try:
            copy = Copy.of(source, {})
        except UsageError as error:
            raise UsageError(
                f"varkit uses a copy of `critic=`, but it cannot be copied ({error.__cause__}). Give a "
                "function that names only its network"
            ) from error
        for module in copy.modules:
            module.eval()
        runs, errors = [], []
        with catch_warnings(action="ignore"):
            for real in (torch.float32, torch.float64):
                for form in forms(space, real, "shaped", seen):
                    try:
                        runs.append((form, torch.tensor(cls(copy, form)(observations))))
                    except Exception as error:  # The user's own code, on a form that it may not take.
                        errors.append(error)
        if not runs:
            raise UsageError(
                f"`critic=` fails on {len(observations)} observations as the policy gets them, in torch "
                f"tensors ({fault_of(errors[0])}). A function for NumPy arrays takes (observations, times)"
            ) from errors[0]
        require_one_reading(runs, "`critic=`")
        critic, values = cls(copy, runs[0][0]), runs[0][1]
        half = len(values) // 2
        again = np.concatenate([critic(observations[half:]), critic(observations[:half])])
        if not close(torch.tensor(again), values.roll(-half)):
            raise UsageError(
                "`critic=` depends on more than the observation, even in eval mode: freeze its statistics, "
                "and remove any memory or noise"
            )
        return critic

    def __call__(self, observations: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        values = np.empty(len(observations))
        for rows in chunks(len(observations), ROWS):
            x = torch.from_numpy(np.array(observations[rows], np.float32))
            with torch.no_grad(), self.copy.running(), torch.random.fork_rng(devices=[]):
                result = self.copy.function(self.form(x))
            if not isinstance(result, torch.Tensor | np.ndarray) or np.prod(result.shape) != len(x):
                raise UsageError(f"it returns {described([result])}, not one value for each")
            values[rows] = torch.as_tensor(result).detach().reshape(-1).double().numpy()
        return values
