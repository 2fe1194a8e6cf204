from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from varkit.agents.given import GivenCritic
from varkit.api.arguments import AgentSource, AgentSources, C
from varkit.baselines import ActionBaseline, Baseline
from varkit.config.probes import AssessConfig, CompareConfig, DecomposeConfig, ReportConfig, TrialConfig
from varkit.config.settings import TrainConfig
from varkit.core.progress import Mapper, Progress
from varkit.estimators import Estimator
from varkit.probes.protocol import Probe
from varkit.reports import Report
from varkit.simulators import EnvSource

# ruff: noqa: E501
# fmt: off
# `make stub` writes all that follows, from the functions and the configs.

def assess(
    agent: AgentSources,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    config: AssessConfig | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    n_steps: float | None = None,
    n_envs: int | None = None,
    normalize_advantage: bool | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    estimators: Sequence[str | Estimator] | Mapping[str, str | Estimator] = (),
    budget: float = 6000000,
    steps: float | None = None,
    seeds: int | None = None,
    reference: str = 'standard',
    labels: Mapping[str, str] | Sequence[str] = (),
) -> xr.Dataset:
    """Tell whether estimators beat an agent's own: in bias, in variance, in learning and in time.

    `estimators` may hold `Estimator`s of your own beside names, and may be a mapping from labels to either.

    Args:
        agent: Any agent that a trial can fork. A list, or a folder of checkpoints, gives results along
            `checkpoint`, with their `train_steps`.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        config: The options as one value. Those given by name override it.
        out: A .nc file for the result. The same call then resumes, unless it has estimator objects.
        overwrite: Whether `out` may be replaced.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        gamma: The discount. Default: the agent's, or 0.99.
        gae_lambda: GAE's lambda. Default: the agent's, or 0.95.
        horizon: The most steps in an episode. Default: the agent's, or the environment's time limit.
        seed: Fixes every number in the result.
        threads: Default: all cores. It does not change the numbers.
        n_steps: Steps that each stream adds to one of the agent's batches. Default: the agent's.
        n_envs: Streams in one of the agent's batches. Default: the agent's, or 1.
        normalize_advantage: Whether the agent centres a batch's advantages. Default: as it does; if
            that is unknown, yes.
        settings: The settings that the agent's file lacks, as KEY=VALUE in its library's names. They
            also override.
        estimators: Changes of the agent's own estimator, such as capg or gae_lambda=0.8; or
            module:Class, for your own.
        budget: Simulator steps to spend on each agent, all counted.
        steps: The steps for which each fork trains. Default: by the budget, up to 50,000 or 12 batches.
        seeds: The forks of each estimator. Default: as many as the budget allows.
        reference: The row that the ratios and the gains are against. The agent's own is called
            standard.
        labels: What to call rows in the table and the figure, as NAME=LABEL.

    Returns:
        Estimates along `estimator` and `stat`, such as `variance_ratio` and `return_gain`. `verdict` holds a
        sentence for each row. The seed fixes all but the timings, `cost` and `seconds`.
    """

def compare(
    policy: AgentSources,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    config: CompareConfig | None = None,
    critic: GivenCritic | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    n_steps: float | None = None,
    n_envs: int | None = None,
    normalize_advantage: bool | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    folds: Sequence[int] = (1, 2, 4),
    same_batch: bool = True,
    episodes: int = 16,
    replicates: int = 200,
    baseline: Literal['none', 'constant', 'time', 'leave-one-out', 'linear', 'mlp', 'horizon', 'optimal', 'td', 'rloo', 'dr-grpo', 'grpo'] | None = None,
    estimators: Sequence[str] | Mapping[str, Estimator] = (),
    gae_lambdas: Sequence[float] | np.ndarray = (0.0, 0.5, 0.8, 0.9, 0.95, 0.98, 1.0),
    batch_steps: float | None = None,
    fold_cosine: bool = True,
    fit_steps: int | None = None,
    changes: Sequence[str] = (),
    step_gain: bool = False,
    ipg_scales: Sequence[float] | np.ndarray = (),
) -> xr.Dataset:
    """Measure the variance and bias of whole batch gradients, refitting the baselines in each batch.

    `estimators` may also be a mapping from labels to `Estimator`s of your own.

    Args:
        policy: An `Agent`, a `Policy`, anything that `load_agent` reads, a torch module that maps a
            batch of observations to a distribution, a live CleanRL agent, or a `TorchPolicy`. A list of
            these, or a folder of checkpoints, gives results along a `checkpoint` dimension.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        config: The options as one value. Those given by name override it.
        critic: In the place of the agent's own: a torch module or function of the observations, as the
            policy gets them; or (observations, times) -> values, in NumPy arrays.
        out: A .nc file for the result. The same call then resumes, unless it has estimators of your
            own.
        overwrite: Whether `out` may be replaced.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        gamma: The discount. Default: the agent's, or 0.99.
        gae_lambda: GAE's lambda. Default: the agent's, or 0.95.
        horizon: The most steps in an episode. Default: the agent's, or the environment's time limit.
        seed: Fixes every number in the result.
        threads: Default: all cores. It does not change the numbers.
        n_steps: Steps that each stream adds to one of the agent's batches. Default: the agent's.
        n_envs: Streams in one of the agent's batches. Default: the agent's, or 1.
        normalize_advantage: Whether the agent centres a batch's advantages. Default: as it does; if
            that is unknown, yes.
        settings: The settings that the agent's file lacks, as KEY=VALUE in its library's names. They
            also override.
        folds: The values of K.
        same_batch: Include the row whose baseline is fitted on the very batch.
        episodes: Episodes in a batch.
        replicates: Independent batches.
        baseline: The baseline that is refitted. Default: a varkit run's own, carried on from its last
            fit, or linear.
        estimators: More rows: names such as standard, pooled,capg or mlp,folds=8; or module:Class, for
            your own.
        gae_lambdas: The grid of GAE's lambda. `gae_lambda` is added, unless the grid is empty.
        batch_steps: A batch size to add to the grid of sizes. Default: the agent's.
        fold_cosine: Measure the Fisher cosine between the folds' steps, in one replicate of each group.
        fit_steps: Steps on which the td and frozen baselines are first fitted. Default: a tenth of
            those measured.
        changes: Changes of the agent's own estimator whose step gain to measure: capg, folds=4 or
            module:Class.
        step_gain: Measure the step gain of each of `folds`, `gae_lambdas` and `ipg_scales` too.
        ipg_scales: The values of IPG's scale, for the step gain of a varkit run.

    Returns:
        Estimates along `stat`, such as `variance` by estimator.

    Examples:
        >>> import varkit
        >>> problem = varkit.problems.tabular()
        >>> table = varkit.compare(problem.policy, problem.make_env, folds=[1, 4], episodes=8, replicates=30)
        >>> table["estimator"].values.tolist()
        ['none', 'same-batch', 'K=1', 'K=4']
    """

def decompose(
    policy: AgentSources,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    config: DecomposeConfig | None = None,
    critic: GivenCritic | None = None,
    state_baseline: Baseline | None = None,
    action_baseline: ActionBaseline | None = None,
    extend: xr.Dataset | str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    budget: float = 2000000,
    baseline: Literal['horizon', 'mlp'] = 'horizon',
    scales: Sequence[float] | np.ndarray = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0),
    time_bins: int = 5,
    precision: float | None = None,
    precision_terms: Sequence[Literal['trajectory', 'action', 'state']] = ('trajectory', 'action', 'state'),
    precision_signal: Literal['return', 'gae'] = 'return',
    action_fit: Literal['td', 'signal'] = 'td',
) -> xr.Dataset:
    """Split the variance of one step's gradient into its trajectory, action and state terms.

    Args:
        policy: An `Agent`, a `Policy`, anything that `load_agent` reads, a torch module that maps a
            batch of observations to a distribution, a live CleanRL agent, or a `TorchPolicy`. A list of
            these, or a folder of checkpoints, gives results along a `checkpoint` dimension.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        config: The options as one value. Those given by name override it.
        critic: In the place of the agent's own: a torch module or function of the observations, as the
            policy gets them; or (observations, times) -> values, in NumPy arrays.
        state_baseline: Fitted and measured in the place of the learned state baseline.
        action_baseline: Likewise, for what the learned action baseline adds to the state baseline.
        extend: An earlier result for the same agent. Its settings and plain `env_kwargs` are kept, and
            the budget is added to it.
        out: A .nc file for the result. The same call then resumes, unless it has baselines of your own.
        overwrite: Whether `out` may be replaced.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        gamma: The discount. Default: the agent's, or 0.99.
        gae_lambda: GAE's lambda. Default: the agent's, or 0.95.
        horizon: The most steps in an episode. Default: the agent's, or the environment's time limit.
        seed: Fixes every number in the result.
        threads: Default: all cores. It does not change the numbers.
        budget: Simulator steps to spend, all counted.
        baseline: The learned value function: horizon-aware, or a plain MLP of the observation.
        scales: The values of IPG's scale.
        time_bins: Spans of time into which the terms are also split.
        precision: Stop once the chosen terms' standard errors are this fraction of their values.
        precision_terms: The terms that the precision is for, under the ideal state baseline.
        precision_signal: The signal that the precision is for.
        action_fit: What the action baseline is fitted to: TD errors, or what the state baseline leaves
            of the signal.

    Returns:
        Estimates along `stat`, such as `variance` by signal, baseline and term.

    Examples:
        >>> import varkit
        >>> problem = varkit.problems.tabular()
        >>> terms = varkit.decompose(problem.policy, problem.make_env, gamma=problem.gamma, budget=2e4)
        >>> action = terms["variance"].sel(signal="return", baseline="none", term="action")
        >>> bool(action.sel(stat="low") < problem.terms().action < action.sel(stat="high"))
        True
    """

def report(
    agent: AgentSource,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    out: str | Path = 'report.html',
    overwrite: bool = False,
    config: ReportConfig | None = None,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    n_steps: float | None = None,
    n_envs: int | None = None,
    normalize_advantage: bool | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    afresh: bool | None = None,
    max_cost: float = 1.5,
    budget: float | None = None,
    batch_steps: float | None = None,
) -> Report:
    """Write one self-contained page that says which change makes an agent learn faster, and why.

    Args:
        agent: One agent, in any form that `decompose` takes. A folder of checkpoints means its last.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        out: The page. Its datasets are written beside it, and the same call resumes if it was killed.
        overwrite: Whether `out` may be replaced.
        config: The options as one value. Those given by name override it.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        gamma: The discount. Default: the agent's, or 0.99.
        gae_lambda: GAE's lambda. Default: the agent's, or 0.95.
        horizon: The most steps in an episode. Default: the agent's, or the environment's time limit.
        seed: Fixes every number in the result.
        threads: Default: all cores. It does not change the numbers.
        n_steps: Steps that each stream adds to one of the agent's batches. Default: the agent's.
        n_envs: Streams in one of the agent's batches. Default: the agent's, or 1.
        normalize_advantage: Whether the agent centres a batch's advantages. Default: as it does; if
            that is unknown, yes.
        settings: The settings that the agent's file lacks, as KEY=VALUE in its library's names. They
            also override.
        afresh: Start each fork from new networks, and not from the checkpoint. Default: only for
            CleanRL.
        max_cost: A change that takes over this many times as long for each step must also win at equal
            time.
        budget: Simulator steps for the three probes together. Default: 4.5 million, or what its batches
            need.
        batch_steps: The agent's batch size. Default: the one in its file, or 2,048.

    Returns:
        The recommendation, the answers and their datasets. In a notebook it shows the page.

    Examples:
        >>> import tempfile, varkit
        >>> problem = varkit.problems.tabular()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     page = varkit.report(problem.policy, problem.make_env, budget=3e4, out=f"{folder}/page.html")
        >>> [path.name for path in page.paths]
        ['page.html', 'page-decompose.nc', 'page-compare.nc']
    """

def run_probe(
    probe: Probe[C] | str,
    policy: AgentSources,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    config: C | None = None,
    critic: GivenCritic | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    **options: Any,
) -> xr.Dataset:
    """Run any probe, such as your own.

    Args:
        probe: A `Probe`, or the name of a built-in or registered one.
        policy: An `Agent`, a `Policy`, anything that `load_agent` reads, a torch module that maps a
            batch of observations to a distribution, a live CleanRL agent, or a `TorchPolicy`. A list of
            these, or a folder of checkpoints, gives results along a `checkpoint` dimension.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        config: The options as one value. Those given by name override it.
        critic: In the place of the agent's own: a torch module or function of the observations, as the
            policy gets them; or (observations, times) -> values, in NumPy arrays.
        out: A .nc file for the result. The same call then resumes if it was killed.
        overwrite: Whether `out` may be replaced.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        **options: The fields of the probe's config.

    Returns:
        The probe's estimates.

    Examples:
        >>> import varkit
        >>> problem = varkit.problems.tabular()
        >>> varkit.run_probe("decompose", problem.policy, problem.make_env, budget=2e4).attrs["kind"]
        'decompose'
    """

def train(
    config: TrainConfig | None = None,
    *,
    out: str | Path | None = None,
    estimator: Estimator | str | None = None,
    progress: bool | Progress = False,
    env: EnvSource = 'Hopper-v5',
    algo: Literal['trpo', 'tnpg', 'ppo', 'a2c'] = 'trpo',
    folds: int = 1,
    same_batch: bool = False,
    average: Literal['gradient', 'parameter', 'parameter-scaled'] = 'gradient',
    iterations: int = 250,
    batch_steps: float = 4000,
    max_kl: float | None = None,
    gamma: float = 0.995,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    baseline: Literal['none', 'constant', 'time', 'leave-one-out', 'linear', 'mlp', 'horizon', 'optimal', 'td', 'rloo', 'dr-grpo', 'grpo'] = 'td',
    action_baseline: Literal['none', 'full', 'q-prop', 'td'] = 'none',
    standardize: bool = True,
    scale: float = 1.0,
    ipg: bool = False,
    baseline_sizes: Sequence[int] = (64, 64),
    baseline_updates: int | None = None,
    baseline_epochs: int | None = None,
    baseline_minibatch: int = 256,
    baseline_rate: float = 0.002,
    policy_sizes: Sequence[int] = (64, 64),
    linear_last_layer: bool = False,
    family: Literal['gaussian', 'state-dependent', 'correlated', 'tanh', 'beta'] = 'gaussian',
    initial_std: float | None = None,
    normalize_observations: bool = True,
    cg_steps: int = 10,
    cg_damping: float = 1.0,
    backtracks: int = 15,
    learning_rate: float | None = None,
    n_epochs: int = 10,
    minibatch: float = 128,
    clip_range: float = 0.2,
    ent_coef: float = 0.0,
    max_grad_norm: float = 0.5,
    probe_every: int = 0,
    probes: Sequence[str] = (),
    probe_budget: float = 1000000,
    probe_replicates: int = 50,
    probe_folds: Sequence[int] = (1, 2, 4),
    probe_step_gain: bool = False,
    checkpoint_every: int = 25,
    preset: Literal['default', 'paper'] = 'default',
    seed: int = 0,
    threads: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    pooled: bool = False,
    capg: bool | None = None,
    trajectory_control: bool = False,
    td_lambda: float = 0.9,
    group_size: int = 4,
    final_kl: float | None = None,
    take_every_step: bool = False,
    fisher_steps: float | None = 10000,
    fit_critic: bool | None = None,
    streams: int | None = None,
    initial_noise: float = 0.85,
) -> xr.Dataset:
    """Train a policy by TRPO, TNPG, PPO or A2C with a K-fold baseline.

    `env` may also be a function that makes an environment. An option that the run would not use is refused.

    Args:
        config: The options as one value. Those given by name override it.
        out: A folder for the checkpoints and `run.nc`. The same call then resumes the run, with the
            defaults that it began with. A run with an environment function cannot be resumed, since
            nothing shows that it is unchanged.
        estimator: A name such as "pooled,capg", which stands for some of the options; or, in the place
            of those, "module:Class" or an `Estimator`.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        env: A Gymnasium id, or module:id to import a module of the working folder first.
        algo: TRPO backtracks; TNPG tries only the full step; PPO takes clipped Adam steps; A2C takes
            one step.
        folds: K. With 1, the baseline is the one fitted on the previous batch.
        same_batch: Fit the baseline on the very batch that it is used on, in place of the folds. This
            is biased.
        average: How the folds combine. parameter-scaled multiplies each fold's KL limit by K.
        iterations: Policy updates.
        batch_steps: Steps in a batch. With whole episodes this is their mean, since their number is
            fixed beforehand.
        max_kl: The limit on one update's mean KL divergence. Default: 0.2 at the first, falling to
            0.003.
        gamma: The discount.
        gae_lambda: GAE's lambda. Default: 0.8 for td (0.92 on whole episodes), 0.95 for another critic,
            else 1.
        horizon: The most steps in an episode. Default: the environment's time limit.
        baseline: The state baseline; or rloo, dr-grpo or grpo, which compare episodes that share a
            start state.
        action_baseline: Adds phi(s, a): full is reparameterised, q-prop linearised, and td fitted to TD
            errors.
        standardize: Centre the advantages, and divide them by their standard deviation in the batch.
        scale: A fixed factor on the advantages: IPG's scale.
        ipg: Leave the action baseline's correction out of the scaling, as IPG does. This is biased.
        baseline_sizes: Hidden layers of a neural baseline.
        baseline_updates: Adam steps in each fit of a neural baseline. Default: one for 50 steps of a
            batch, from 10 to 400.
        baseline_epochs: Passes over the data in each fit. Takes the place of baseline_updates.
        baseline_minibatch: Samples in each Adam step.
        baseline_rate: Adam's learning rate.
        policy_sizes: Hidden layers of the policy.
        linear_last_layer: No tanh after the last hidden layer of the policy and of the baseline.
        family: The distribution of continuous actions. tanh and beta stay within the bounds; the rest
            are clipped.
        initial_std: A Gaussian's first standard deviation. Default: 0.85, or initial_noise / sqrt(n)
            for n > 3 actions.
        normalize_observations: Standardise the policy's inputs by the statistics of earlier batches.
        cg_steps: Conjugate-gradient steps.
        cg_damping: Added to the diagonal of the Fisher matrix.
        backtracks: TRPO's line-search tries, each 0.8 of the last.
        learning_rate: The step size of PPO and A2C. Default: 0.0003 for PPO, 0.001 for A2C.
        n_epochs: PPO's passes over a batch.
        minibatch: The most steps in one of PPO's minibatches.
        clip_range: How far from 1 PPO lets a step's probability ratio gain.
        ent_coef: The entropy bonus of PPO and A2C.
        max_grad_norm: PPO and A2C shorten a longer gradient to this.
        probe_every: Probe the first policy, each Nth and the last. Training stays bit-identical.
        probes: Such as decompose and compare. With probe_every the default is the first; without, they
            run last.
        probe_budget: Simulator steps for each decomposition.
        probe_replicates: Replicate batches for each comparison.
        probe_folds: The values of K in each comparison.
        probe_step_gain: Each comparison also measures the step gain of each K and each GAE lambda.
        checkpoint_every: Iterations between checkpoints.
        preset: paper starts from the K-fold paper's settings.
        seed: Fixes every number in the run.
        threads: Default: all cores. It does not change the numbers.
        env_kwargs: The environment's arguments, as for gymnasium.make. They are stored with the run.
        pooled: Fit each fold's baselines on the previous batch as well.
        capg: Score the clipped action. Default: yes, unless `estimator` is given or the family is
            correlated.
        trajectory_control: The trajectory-wise control variate: subtract the later steps' phi too. It
            needs action_baseline td.
        td_lambda: The lambda of the returns that the td baseline is fitted to.
        group_size: The episodes that share a start state, for rloo, dr-grpo and grpo.
        final_kl: The KL limit moves evenly from max_kl to this over the run. A max_kl without it is
            constant.
        take_every_step: TNPG takes its step even where that passes the KL limit or gains nothing.
        fisher_steps: TRPO and TNPG form the Fisher matrix from at most this many of a batch's steps.
        fit_critic: Give your own estimator the baseline as its critic, and apply standardize and scale.
            Default: yes.
        streams: Environments that go on from batch to batch; 0 is whole episodes. Default: 16, with a
            critic.
        initial_noise: With over 3 actions and no initial_std, the root of the sum of the first
            variances.

    Returns:
        The record of the run along `iteration`, with the results of its probes.

    Examples:
        >>> import varkit
        >>> run = varkit.train(env="varkit/LQG-v0", folds=2, iterations=3, batch_steps=200)
        >>> run["episode_return"].sizes["iteration"]
        3
    """

def trial(
    agent: AgentSources,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    config: TrialConfig | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
    mapper: Mapper = map,
    gamma: float | None = None,
    gae_lambda: float | None = None,
    horizon: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    n_steps: float | None = None,
    n_envs: int | None = None,
    normalize_advantage: bool | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    afresh: bool | None = None,
    max_cost: float = 1.5,
    candidates: Sequence[str | Mapping[str, Any]] = (),
    budget: float = 3000000,
    steps: float | None = None,
    seeds: int | None = None,
) -> xr.Dataset:
    """Fork an agent, train the forks under changed settings, and confirm the best change on fresh seeds.

    Args:
        agent: A Stable-Baselines3 model, or anything else that `load_agent` reads. It is left as it is.
        env: A Gymnasium id, or a function that makes an environment. Default: the agent's.
        env_kwargs: The environment's arguments, for `gymnasium.make` or the function. Each takes the
            place of the agent's own with the same key.
        config: The options as one value. Those given by name override it.
        out: A .nc file for the result. The same call then resumes if it was killed.
        overwrite: Whether `out` may be replaced.
        progress: True shows progress bars and notes, in a terminal or a notebook. A function is called
            with a task's name, how much of it is done, and its total.
        mapper: Where the pieces run; see `varkit.workers`. It does not change the numbers.
        gamma: The discount. Default: the agent's, or 0.99.
        gae_lambda: GAE's lambda. Default: the agent's, or 0.95.
        horizon: The most steps in an episode. Default: the agent's, or the environment's time limit.
        seed: Fixes every number in the result.
        threads: Default: all cores. It does not change the numbers.
        n_steps: Steps that each stream adds to one of the agent's batches. Default: the agent's.
        n_envs: Streams in one of the agent's batches. Default: the agent's, or 1.
        normalize_advantage: Whether the agent centres a batch's advantages. Default: as it does; if
            that is unknown, yes.
        settings: The settings that the agent's file lacks, as KEY=VALUE in its library's names. They
            also override.
        afresh: Start each fork from new networks, and not from the checkpoint. Default: only for
            CleanRL.
        max_cost: A change that takes over this many times as long for each step must also win at equal
            time.
        candidates: The changes to try, each as KEY=VALUE,KEY=VALUE in the agent's library's names.
            Default: a search.
        budget: Simulator steps to spend, all counted.
        steps: The steps that each fork trains; in a search, a quarter. Default: as many as the budget
            allows.
        seeds: The fresh seeds on which the best change is confirmed. Default: by the budget.

    Returns:
        Estimates along `stat`, such as `gain` by candidate. The attribute `advice` is the verdict in words,
        and `recommendation` is the confirmed change as JSON.

    Examples:
        >>> import tempfile, varkit
        >>> with tempfile.TemporaryDirectory() as run:
        ...     _ = varkit.train(env="CartPole-v1", iterations=1, batch_steps=500, max_kl=1e-6, out=run)
        ...     result = varkit.trial(run, candidates=[{"max_kl": 0.02}], steps=3000, seeds=6)
        >>> result.attrs["recommendation"]
        '{"max_kl": 0.02}'
    """
