"""The two probes, for a policy in any form that users have."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from varkit import probes, store
from varkit.agents import Agent, find_checkpoints, is_series, load_agent
from varkit.baselines import ActionBaseline, Baseline
from varkit.config import CompareConfig, DecomposeConfig, ProbeConfig
from varkit.errors import UsageError
from varkit.estimators import Estimator
from varkit.policies import Policy
from varkit.progress import Mapper, Progress, silent
from varkit.returns import Critic
from varkit.simulators import EnvSource, make_simulator
from varkit.validation import named_fields

C = TypeVar("C", bound=ProbeConfig)


def decompose(
    policy: Any,
    env: EnvSource | None = None,
    *,
    config: DecomposeConfig | None = None,
    critic: Critic | None = None,
    state_baseline: Baseline | None = None,
    action_baseline: ActionBaseline | None = None,
    extend: xr.Dataset | str | Path | None = None,
    progress: Progress = silent,
    mapper: Mapper = map,
    **options: Any,
) -> xr.Dataset:
    """Split the variance of one step's gradient into its trajectory, action and state terms.

    Args:
        policy: An `Agent`, anything that `load_agent` reads, or a torch module that maps a float32 batch
            of flattened observations to a `Categorical`, a `Normal` or an `Independent(Normal)`.
            A list of these, or a folder of checkpoints, gives results along a `checkpoint` dimension.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        critic: (observations, times) -> values, in the place of the agent's own critic.
        state_baseline: Fitted and measured in the place of the learned state baseline.
        action_baseline: Likewise, for what the learned action baseline adds to the state baseline.
        extend: An earlier result for the same agent. Its settings are kept, and the budget is added to it.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        options: Keys of `DecomposeConfig`, such as gamma, horizon, budget, precision and seed.
    """
    if extend is not None:
        extend = store.read(extend) if isinstance(extend, str | Path) else extend
        config = config or probes.extension_config(extend)
    measure = partial(
        probes.decompose,
        config=(config := _configured(config or DecomposeConfig(), options)),
        fit=partial(probes.fit_models, state_baseline=state_baseline, action_baseline=action_baseline),
        extend=extend,
        mapper=mapper,
    )
    return _each(measure, _agents(policy, env, config.horizon, critic), progress)


def compare(
    policy: Any,
    env: EnvSource | None = None,
    *,
    config: CompareConfig | None = None,
    critic: Critic | None = None,
    progress: Progress = silent,
    mapper: Mapper = map,
    **options: Any,
) -> xr.Dataset:
    """Measure the variance and bias of whole batch gradients, refitting the baselines in each batch.

    The arguments are as in `decompose`. `options` are keys of `CompareConfig`, such as gamma, folds,
    episodes, replicates and seed. `estimators` is a list of names, or a mapping from labels to `Estimator`s.
    """
    own: Mapping[str, Estimator] = (
        options.pop("estimators") if isinstance(options.get("estimators"), Mapping) else {}
    )
    config = _configured(config or CompareConfig(), options)
    measure = partial(probes.compare, config=config, estimators=own, mapper=mapper)
    return _each(measure, _agents(policy, env, config.horizon, critic), progress)


def _agents(policy: Any, env: EnvSource | None, horizon: int | None, critic: Critic | None) -> list[Agent]:
    if is_series(policy):
        policy = find_checkpoints(policy)
    sources = policy if isinstance(policy, list | tuple) else [policy]
    if not sources:
        raise UsageError("the list of agents is empty")
    agents = [as_agent(source, env, horizon, critic) for source in sources]
    # Results line up only if all have the same rows, and a run's first checkpoint has no critic yet.
    return agents if all(a.critic for a in agents) else [replace(a, critic=None) for a in agents]


def _each(measure: Callable[..., xr.Dataset], agents: list[Agent], progress: Progress) -> xr.Dataset:
    """One agent's result, or several agents' along `checkpoint`."""
    if len(agents) == 1:
        return measure(agents[0], progress=progress)
    results = {}
    for index, agent in enumerate(agents):
        progress("checkpoints", index, len(agents))
        results[index] = measure(agent, progress=progress)
    progress("checkpoints", len(agents), len(agents))
    return store.series(results)


def _configured(config: C, options: Mapping[str, Any]) -> C:
    return replace(config, **named_fields(type(config), options))


def as_agent(
    policy: Any, env: EnvSource | None, horizon: int | None = None, critic: Critic | None = None
) -> Agent:
    if isinstance(policy, Agent):
        # A function makes the whole environment, its time feature included.
        time_feature = policy.time_feature and not callable(env)
        agent = replace(policy, env=env or policy.env, time_feature=time_feature)
    elif isinstance(policy, Policy):
        agent = Agent(policy, type(policy).__name__, env)
    elif hasattr(policy, "named_parameters"):
        agent = Agent(_module_policy(policy, env, horizon), type(policy).__name__, env)
    else:
        agent = load_agent(policy, env=env)
    return agent if critic is None else replace(agent, critic=critic, bootstrap=False)


def _module_policy(module: Any, env: EnvSource | None, horizon: int | None) -> Policy:
    from varkit.policies.module import ModulePolicy  # Only this path needs torch, which is slow to import.

    if env is None:
        raise UsageError("a torch module names no environment: pass one as the second argument")
    with closing(make_simulator(env, horizon=horizon)) as simulator:
        return ModulePolicy.wrap(module, simulator.reset(np.arange(4)))
