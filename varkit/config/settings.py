"""The settings of a training run, and the kinds of value that all settings take."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from varkit.config.env_kwargs import KEY, as_stored, storable
from varkit.config.estimator_names import VALUE_FUNCTIONS, BaselineName, read_name
from varkit.config.validation import KnowsGiven, checked, named_fields, stored_name, validate
from varkit.core.errors import UsageError

MAX_BATCH_STEPS = 10_000_000
MAX_FIT_STEPS = 500_000
MAX_HORIZON = 100_000
MAX_BUDGET = 100_000_000_000
MIN_UNITS = 30
"""The fewest episodes or replicate batches from which an interval is given."""
MIN_SEEDS = 6
"""The fewest seeds on which a trial confirms a change."""
MAX_STREAMS = 128
"""The most by default. Each of varkit's simulators has room for them."""
FOLLOWS = {
    "final_kl": {"max_kl"},
    "fit_critic": {"estimator"},
    "streams": {"baseline", "gae_lambda", "estimator", "batch_steps", "folds"},
}
"""The defaults that a copy of a config works out again, when one of these keys changes."""
FACTORY = "<function>"
"""A run's `env` where a function made the environment."""

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Threads = Annotated[int, Field(ge=1, le=1024)]
Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON)]
BatchSteps = Annotated[int, Field(ge=1, le=MAX_BATCH_STEPS)]
Budget = Annotated[int, Field(ge=1, le=MAX_BUDGET)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
CountOrZero = Annotated[int, Field(ge=0, le=1_000_000)]
Replicates = Annotated[int, Field(ge=MIN_UNITS, le=10_000_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Sizes = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=16)]
Folds = Annotated[tuple[Count, ...], Field(max_length=32)]
ProbeName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
EnvKwargs = Annotated[dict[str, Any] | None, BeforeValidator(storable)]
Term = Literal["trajectory", "action", "state"]


class _Origin(NamedTuple):
    """The config that `dataclasses.replace` began from."""

    given: dict[str, Any]
    values: dict[str, Any]


@dataclass(frozen=True)
class TrainConfig(KnowsGiven):
    """Train a policy by TRPO, TNPG, PPO or A2C with a K-fold baseline.

    Examples:
        >>> TrainConfig(preset="paper", folds=4).batch_steps
        5000
    """

    env: str = "Hopper-v5"
    """A Gymnasium id, or module:id to import a module of the working folder first."""
    algo: Literal["trpo", "tnpg", "ppo", "a2c"] = "trpo"
    """TRPO backtracks; TNPG tries only the full step; PPO takes clipped Adam steps; A2C takes one step."""
    folds: Count = 1
    """K. With 1, the baseline is the one fitted on the previous batch."""
    same_batch: bool = False
    """Fit the baseline on the very batch that it is used on, in place of the folds. This is biased."""
    average: Literal["gradient", "parameter", "parameter-scaled"] = "gradient"
    """How the folds combine. parameter-scaled multiplies each fold's KL limit by K."""
    iterations: Count = 250
    """Policy updates."""
    batch_steps: BatchSteps = 4000
    """Steps in a batch. With whole episodes this is their mean, since their number is fixed beforehand."""
    max_kl: Positive | None = None
    """The limit on one update's mean KL divergence. Default: 0.2 at the first, falling to 0.003."""
    gamma: Fraction = 0.995
    """The discount."""
    gae_lambda: Fraction | None = None
    """GAE's lambda. Default: 0.8 for td (0.92 on whole episodes), 0.95 for another critic, else 1."""
    horizon: Horizon | None = None
    """The most steps in an episode. Default: the environment's time limit."""

    baseline: BaselineName = "td"
    """The state baseline; or rloo, dr-grpo or grpo, which compare episodes that share a start state."""
    action_baseline: Literal["none", "full", "q-prop", "td"] = "none"
    """Adds phi(s, a): full is reparameterised, q-prop linearised, and td fitted to TD errors."""
    standardize: bool = True
    """Centre the advantages, and divide them by their standard deviation in the batch."""
    scale: Positive = 1.0
    """A fixed factor on the advantages: IPG's scale."""
    ipg: bool = False
    """Leave the action baseline's correction out of the scaling, as IPG does. This is biased."""
    baseline_sizes: Sizes = (64, 64)
    """Hidden layers of a neural baseline."""
    baseline_updates: Count | None = None
    """Adam steps in each fit of a neural baseline. Default: one for 50 steps of a batch, from 10 to 400."""
    baseline_epochs: Count | None = None
    """Passes over the data in each fit. Takes the place of baseline_updates."""
    baseline_minibatch: Count = 256
    """Samples in each Adam step."""
    baseline_rate: Positive = 0.002
    """Adam's learning rate."""

    policy_sizes: Sizes = (64, 64)
    """Hidden layers of the policy."""
    linear_last_layer: bool = False
    """No tanh after the last hidden layer of the policy and of the baseline."""
    family: Literal["gaussian", "state-dependent", "correlated", "tanh", "beta"] = "gaussian"
    """The distribution of continuous actions. tanh and beta stay within the bounds; the rest are clipped."""
    initial_std: Positive | None = None
    """A Gaussian's first standard deviation. Default: 0.85, or initial_noise / sqrt(n) for n > 3 actions."""
    normalize_observations: bool = True
    """Standardise the policy's inputs by the statistics of earlier batches."""
    cg_steps: Count = 10
    """Conjugate-gradient steps."""
    cg_damping: NotNegative = 1.0
    """Added to the diagonal of the Fisher matrix."""
    backtracks: Count = 15
    """TRPO's line-search tries, each 0.8 of the last."""
    learning_rate: Positive | None = None
    """The step size of PPO and A2C. Default: 0.0003 for PPO, 0.001 for A2C."""
    n_epochs: Count = 10
    """PPO's passes over a batch."""
    minibatch: BatchSteps = 128
    """The most steps in one of PPO's minibatches."""
    clip_range: Positive = 0.2
    """How far from 1 PPO lets a step's probability ratio gain."""
    ent_coef: NotNegative = 0.0
    """The entropy bonus of PPO and A2C."""
    max_grad_norm: Positive = 0.5
    """PPO and A2C shorten a longer gradient to this."""

    probe_every: CountOrZero = 0
    """Probe the first policy, each Nth and the last. Training stays bit-identical."""
    probes: tuple[ProbeName, ...] = ()
    """Such as decompose and compare. With probe_every the default is the first; without, they run last."""
    probe_budget: Budget = 1_000_000
    """Simulator steps for each decomposition."""
    probe_replicates: Replicates = 50
    """Replicate batches for each comparison."""
    probe_folds: Folds = (1, 2, 4)
    """The values of K in each comparison."""
    probe_step_gain: bool = False
    """Each comparison also measures the step gain of each K and each GAE lambda."""
    checkpoint_every: Count = 25
    """Iterations between checkpoints."""
    preset: Literal["default", "paper"] = "default"
    """paper starts from the K-fold paper's settings."""
    seed: Seed = 0
    """Fixes every number in the run."""
    threads: Threads | None = None
    """Default: all cores. It does not change the numbers."""
    env_kwargs: EnvKwargs = field(default=None, hash=False)
    """The environment's arguments, as for gymnasium.make. They are stored with the run."""

    _: KW_ONLY
    estimator: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    """A name such as pooled,capg, which stands for some of these keys; or module:Class, for your own."""
    pooled: bool = False
    """Fit each fold's baselines on the previous batch as well."""
    capg: bool | None = None
    """Score the clipped action. Default: yes, unless `estimator` is given or the family is correlated."""
    trajectory_control: bool = False
    """The trajectory-wise control variate: subtract the later steps' phi too. It needs action_baseline td."""
    td_lambda: Fraction = 0.9
    """The lambda of the returns that the td baseline is fitted to."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 4
    """The episodes that share a start state, for rloo, dr-grpo and grpo."""
    final_kl: Positive | None = None
    """The KL limit moves evenly from max_kl to this over the run. A max_kl without it is constant."""
    take_every_step: bool = False
    """TNPG takes its step even where that passes the KL limit or gains nothing."""
    fisher_steps: BatchSteps | None = 10_000
    """TRPO and TNPG form the Fisher matrix from at most this many of a batch's steps."""
    fit_critic: bool | None = None
    """Give your own estimator the baseline as its critic, and apply standardize and scale. Default: yes."""
    streams: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Environments that go on from batch to batch; 0 is whole episodes. Default: 16, with a critic."""
    initial_noise: Positive = 0.85
    """With over 3 actions and no initial_std, the root of the sum of the first variances."""

    _origin: InitVar[_Origin | None] = None
    """`dataclasses.replace` passes every field, so this is how a copy tells what was really given."""

    def __post_init__(self, origin: _Origin | None) -> None:
        """The keys that were not given come from the preset, then the estimator's name, then other keys."""
        for key, value in PRESETS[checked(TrainConfig, "preset", self.preset)].items():
            if key not in self.given:
                self._set(key, value)
        validate(self)
        if origin and origin.values["preset"] != self.preset:
            raise UsageError("replace cannot apply another preset: give it to a new TrainConfig")
        named = self._apply_name(origin)
        self._apply_dependent_defaults(origin)
        self._require_consistent()

        values = {field.name: getattr(self, field.name) for field in fields(self)}
        keys = {*origin.given, *self._changed(origin)} if origin else {*self.given, *named}
        self._set("given", {key: value for key, value in values.items() if key in keys})
        if self.probe_every and not self.probes:
            self._set("probes", ("decompose",))
        self._set("_origin", _Origin(self.given, values))

    def _set(self, key: str, value: Any) -> None:
        object.__setattr__(self, key, value)

    def _changed(self, origin: _Origin) -> set[str]:
        return {key for key, value in origin.values.items() if getattr(self, key) != value}

    def _apply_name(self, origin: _Origin | None) -> list[str]:
        """Set the keys that the estimator's name stands for, and return them."""
        if self.estimator is None:
            return []
        # A new name may override what the old config held, but no key that comes with it.
        fixed = set(self.given)
        if origin and "estimator" in self._changed(origin):
            fixed = self._changed(origin)
        folds = self.folds if "folds" in fixed or self.folds > 1 else None
        keys = read_name(self.estimator, TrainConfig).over(folds)
        for key, value in keys.items():
            value = checked(TrainConfig, key, value)
            if key in fixed and getattr(self, key) != value:
                raise UsageError(
                    f"the estimator {self.estimator!r} has {key} = {value!r}, but {key} is "
                    f"{getattr(self, key)!r}: leave one of them out"
                )
            self._set(key, value)
        return list(keys)

    def _apply_dependent_defaults(self, origin: _Origin | None) -> None:
        """Fill in the keys that are None, so that a stored config holds what was done."""
        if origin:
            changed = self._changed(origin)
            for key, leaders in FOLLOWS.items():
                if changed & leaders and key not in changed and key not in origin.given:
                    self._set(key, None)
        defaults: dict[str, Any] = {
            "capg": self.estimator is None and self.family != "correlated",
            "baseline_updates": usual_updates(self.batch_steps),
            "streams": self.usual_streams,
            "fit_critic": self.own_estimator is not None,
        }
        if self.max_kl is None:
            defaults |= {"max_kl": 0.2, "final_kl": 0.003}
        for key, value in defaults.items():
            if getattr(self, key) is None:
                self._set(key, value)

    def _require_consistent(self) -> None:
        if self.ipg and self.action_baseline == "none":
            raise UsageError("ipg needs a correction term to leave unscaled: set action_baseline as well")
        if self.trajectory_control and self.action_baseline != "td":
            raise UsageError(
                "trajectory_control needs a phi whose mean is 0: set action_baseline = td as well"
            )

    @property
    def usual_streams(self) -> int:
        """0 for plain returns, and for the user's own estimator, which may take episodes to be whole."""
        if self.baseline not in VALUE_FUNCTIONS or self.gae_lambda == 1 or self.own_estimator:
            return 0
        streams = max(min(max(16, self.batch_steps // 250), MAX_STREAMS, self.batch_steps), self.folds)
        return streams if streams <= MAX_STREAMS else 0

    @property
    def own_estimator(self) -> str | None:
        """module:Class, if `estimator` is the user's own."""
        return read_name(self.estimator, TrainConfig).own if self.estimator else None


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "env": "varkit/RllabHopper-v0",
        "iterations": 500,
        "batch_steps": 5000,
        "max_kl": 0.08,
        "gamma": 0.99,
        "gae_lambda": 1.0,
        "baseline": "mlp",
        "baseline_sizes": (32, 32),
        "baseline_updates": 10,
        "baseline_minibatch": 50,
        "baseline_rate": 0.001,
        "policy_sizes": (100, 50, 25),
        "linear_last_layer": True,
        "initial_std": 1.0,
        "normalize_observations": False,
        "cg_damping": 1e-5,
        "take_every_step": True,
        "capg": False,
        "cg_steps": 10,
        "fisher_steps": None,
        "streams": 0,
        "td_lambda": 0.8,
        "initial_noise": 1.2,
    },
}


def usual_updates(batch_steps: int, steps_for_each: int = 50) -> int:
    return min(max(batch_steps // steps_for_each, 10), 400)


def kl_limit(max_kl: float, final_kl: float | None, iterations: int, done: Any) -> Any:
    """Of the update that follows `done` others.

    >>> [kl_limit(0.3, 0.1, 3, done) for done in (0, 1, 2)], kl_limit(0.3, None, 3, 2)
    ([0.3, 0.2, 0.1], 0.3)
    """
    share = done / max(iterations - 1, 1)
    return max_kl + 0 * share if final_kl is None else max_kl * (1 - share) + final_kl * share


def train_config(values: Mapping[str, Any]) -> TrainConfig:
    """The preset that `values` names, overridden by the rest of `values`.

    >>> train_config({"preset": "Paper", "batch-steps": 5e4}).batch_steps
    50000
    """
    return TrainConfig(**named_fields(TrainConfig, values))


def as_json(config: Any) -> dict[str, Any]:
    """A config as JSON holds it, less the thread count, which changes no number."""
    values = {stored_name(x): getattr(config, x.name) for x in fields(config) if x.name != "threads"}
    return dict(json.loads(json.dumps({k: as_stored(x) if k == KEY else x for k, x in values.items()})))
