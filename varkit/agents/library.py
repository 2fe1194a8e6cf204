"""A private copy of a live Stable-Baselines3 model, which the library itself runs in new environments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import ismodule
from math import ceil
from typing import Any

import gymnasium
import joblib
import numpy as np

from varkit.core.copying import Pickled, pickled
from varkit.core.errors import UsageError
from varkit.core.seeding import draw_seeds
from varkit.episodes.trajectories import Trajectories
from varkit.policies import Family
from varkit.simulators import EnvSpec, Simulator, traits_of
from varkit.simulators.general.audit import IDLE_RESETS
from varkit.simulators.general.contents import contents
from varkit.simulators.general.generators import generators_in, reseed, seeded_globals
from varkit.simulators.make import remembers
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.simulators.wrappers import Masked

MOST_COPIES, EPISODES_EACH = 8, 4
"""Fresh episodes run in a copy of the environment for every few of them."""


def chain(outer: Any, link: str) -> Iterator[Any]:
    """A wrapper, and all that lies inside it."""
    yield outer
    if link in vars(outer):
        yield from chain(vars(outer)[link], link)


def _pickled_on_cpu(value: Any, *dropped: Any) -> Pickled:
    """With None for the `dropped` objects. Equal values give equal bytes, and so a trial can resume.

    For that, tensors and strings lie beside the pickle, which would hold addresses and shared references.
    """
    import torch

    others: dict[int, Any] = {id(x): ... for x in dropped if x is not None}
    seen = []

    def substitute(x: Any) -> Any:
        if torch.is_tensor(x) and id(x) not in others:
            own = x.detach().to("cpu", copy=True).requires_grad_(x.requires_grad)
            is_parameter = isinstance(x, torch.nn.Parameter)
            others[id(x)] = torch.nn.Parameter(own, x.requires_grad) if is_parameter else own
            seen.append(x)  # No other object may come to have its id.
        if isinstance(x, torch.device):
            return torch.device("cpu")
        return x if type(x) is str else others.get(id(x))

    return pickled(value, substitute)


def _loaded(saved: Pickled) -> Any:
    memo: dict[int, Any] = {}
    return saved.load(lambda x: None if x is ... else x if ismodule(x) else deepcopy(x, memo))


def _wrappers(links: list[Any]) -> Iterator[Any]:
    """Outermost first: its `VecNormalize`, and functions that make its stack and its transposition."""
    for wrapper in links:
        kind: Any = type(wrapper)
        if kind.__name__ == "VecFrameStack":
            stack, orders = wrapper.stacked_obs, {}
            for key, entry in getattr(stack, "sub_stacked_observations", {None: stack}).items():
                orders[key] = "first" if entry.channels_first else "last"
            yield partial(kind, n_stack=stack.n_stack, channels_order=orders.get(None, orders))
        elif kind.__name__ == "VecTransposeImage":
            yield partial(kind, skip=wrapper.skip)
        elif "ret_rms" in vars(wrapper):
            yield wrapper


@dataclass(frozen=True, eq=False)
class Library:
    """A model as it was when it was read, with its class, its optimiser and its vector wrappers."""

    saved: Pickled = field(repr=False)
    wrappers: Pickled = field(repr=False)
    kind: type

    @classmethod
    def of(cls, model: Any) -> "Library":
        links = list(chain(model.env, "venv")) if model.env else []
        try:
            copy = _loaded(_pickled_on_cpu(model, vars(model).get("_logger"), *links))
            # The last batch is large, and the clock would keep a trial from resuming.
            copy.rollout_buffer.buffer_size = 1
            copy.rollout_buffer.reset()
            copy.start_time, copy.ep_info_buffer, copy.verbose = 0, None, 0
            return cls(_pickled_on_cpu(copy), _pickled_on_cpu(list(_wrappers(links))), type(model))
        except Exception as error:  # The user's own objects are pickled here.
            raise UsageError(f"it holds something that cannot be copied ({error}): take that off") from error

    def load(self) -> Any:
        """A new model, without an environment."""
        return _loaded(self.saved)

    @cached_property
    def products(self) -> int:
        """The multiplications in one sample's forward pass. A convolution uses each weight many times."""
        from torch.utils.flop_counter import FlopCounterMode

        policy = self.load().policy
        with seeded_globals(0), FlopCounterMode(display=False) as counter:
            policy.predict(policy.observation_space.sample(), deterministic=True)
        return max(counter.get_total_flops() // 2, sum(x.numel() for x in policy.parameters()))

    def digest(self) -> str:
        """Of all but the code of its classes."""
        import torch

        held = (*self.saved.beside, *self.wrappers.beside)
        beside = [(x.numpy(force=True), x.requires_grad) if torch.is_tensor(x) else repr(x) for x in held]
        return joblib.hash([self.saved.content, self.wrappers.content, beside])

    @contextmanager
    def running(
        self, spec: EnvSpec, simulator: Simulator, seed: int, copies: int | None = None
    ) -> Iterator[tuple[Any, list[Any]]]:
        """A new model on new copies of the task, and each copy's `Monitor`. `seed` decides all their noise.

        Their steps are added to the simulator's.
        """
        from stable_baselines3.common.logger import Logger
        from stable_baselines3.common.vec_env import DummyVecEnv

        with seeded_globals(seed), ExitStack() as opened:
            model = self.load()
            model.n_envs = copies or model.n_envs
            envs = [opened.enter_context(_monitored(spec, simulator.horizon)) for _ in range(model.n_envs)]
            for index, env in enumerate(envs):
                reseed(generators_in(contents(env)), seed + index)
            venv: Any = DummyVecEnv([partial(envs.__getitem__, index) for index in range(len(envs))])
            venv.seed(seed % 2**31)
            try:
                for wrapper in reversed(_loaded(self.wrappers)):
                    if not isinstance(wrapper, partial):
                        wrapper.set_venv(venv)
                        venv = wrapper
                    elif spec.frame_stack or "n_stack" not in wrapper.keywords:
                        venv = wrapper(venv)
                model.set_env(venv)
            except (AssertionError, ValueError) as error:
                raise UsageError(
                    f"the model does not fit {simulator.name}: {error}. Give it its own vector wrappers, and "
                    "with `env=` the environment that lies inside them"
                ) from error
            model.set_logger(Logger(None, []))
            try:
                yield model, envs
            finally:
                simulator.steps += sum(env.get_total_steps() for env in envs)


def _monitored(spec: EnvSpec, horizon: int) -> Any:
    from stable_baselines3.common.monitor import Monitor

    with seeded_globals(0), quiet_loading():
        env = EnvSpec.of(spec, horizon)()
    if not isinstance(env, gymnasium.Env):
        raise UsageError("Stable-Baselines3 cannot run a Simulator: give a Gymnasium environment with `env=`")
    env = gymnasium.wrappers.TimeLimit(env.env if isinstance(env, Masked) else env, horizon)
    if spec.time_feature:
        from sb3_contrib.common.wrappers import TimeFeatureWrapper

        env = TimeFeatureWrapper(env, horizon)
    return Monitor(env)


def resize_buffer(model: Any) -> None:
    """For its present `n_steps` and `n_envs`. Each rollout begins by making the arrays anew."""
    buffer = model.rollout_buffer
    buffer.buffer_size, buffer.n_envs = model.n_steps, model.n_envs
    if hasattr(buffer, "hidden_state_shape"):
        _, layers, _, size = buffer.hidden_state_shape
        buffer.hidden_state_shape = (model.n_steps, layers, model.n_envs, size)
        zeros = model._last_lstm_states.pi[0].new_zeros(layers, model.n_envs, size)
        model._last_lstm_states = type(model._last_lstm_states)((zeros, zeros), (zeros, zeros))


@dataclass(frozen=True, eq=False)
class LibraryPolicy:
    """Stands for a policy that only its library can run. It gives returns, and no gradient."""

    library: Library
    spec: EnvSpec
    family: Family
    parameters: np.ndarray
    refusal: str
    """Why there is no gradient."""
    spread: float = np.nan
    """Of a trained fork, on its last batch: a standard deviation, or the entropy of choices."""

    def play_episodes(self, simulator: Simulator, episodes: int, rng: np.random.Generator) -> Trajectories:
        """By the model's own rollouts, with nothing learning. Only their returns and lengths are kept."""
        copies = min(ceil(episodes / EPISODES_EACH), MOST_COPIES)
        quotas = [len(part) for part in np.array_split(range(episodes), copies)]
        with self.library.running(self.spec, simulator, int(draw_seeds(rng, 1)[0]), copies) as (model, envs):
            if remembers(simulator):  # Otherwise only its first few days would ever be tested.
                for env, count in zip(envs, rng.integers(IDLE_RESETS, size=copies), strict=True):
                    for _ in range(count):
                        env.reset()
            if normalizer := model.get_vec_normalize_env():
                normalizer.training = False
            resize_buffer(model)
            model.train = lambda: None
            wanted = list(zip(envs, quotas, strict=True))

            def is_unfinished(*_: Any) -> bool:
                return any(len(env.episode_lengths) < quota for env, quota in wanted)

            model.learn(quotas[0] * copies * simulator.horizon, callback=is_unfinished)
        returns = np.concatenate([env.episode_returns[:quota] for env, quota in wanted])
        lengths = np.concatenate([env.episode_lengths[:quota] for env, quota in wanted])
        if traits_of(simulator).open_ended and lengths.max() >= simulator.horizon:
            raise UsageError(f"{simulator.name} has no time limit, and does not end: give `horizon=`")
        rewards, unseen = np.repeat(returns / lengths, lengths), np.empty((lengths.sum(), 0))
        terminated, seeds = lengths < simulator.horizon, np.zeros(episodes, int)
        return Trajectories(unseen, unseen, rewards, lengths, terminated, unseen[:episodes], seeds)
