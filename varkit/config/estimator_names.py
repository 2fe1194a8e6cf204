"""An estimator's name: a comma-separated list of parts, each of which stands for some training keys."""

import re
from dataclasses import fields
from typing import Any, Literal, NamedTuple, get_args

from varkit.config.validation import field_name, from_text, nearest
from varkit.core.errors import UsageError

GroupName = Literal["rloo", "dr-grpo", "grpo"]
BaselineName = Literal[
    "none", "constant", "time", "leave-one-out", "linear", "mlp", "horizon", "optimal", "td", GroupName
]
GROUP_BASELINES: tuple[str, ...] = get_args(GroupName)
VALUE_FUNCTIONS = ("linear", "mlp", "horizon", "td")
"""The baselines that estimate V, and so can serve as GAE's critic."""
POOLED_FOLDS = 4
NETWORK_KEYS = (
    "baseline_sizes",
    "baseline_updates",
    "baseline_epochs",
    "baseline_minibatch",
    "baseline_rate",
)
KEYS = (
    "baseline",
    "folds",
    "same_batch",
    "pooled",
    "gae_lambda",
    "td_lambda",
    "group_size",
    "action_baseline",
    "trajectory_control",
    "capg",
    "standardize",
    "scale",
    "ipg",
    "linear_last_layer",
    *NETWORK_KEYS,
)
"""The training keys that describe an estimator."""
NAMED: dict[str, dict[str, Any]] = {name: {"baseline": name} for name in get_args(BaselineName)} | {
    "pooled": {"pooled": True},
    "capg": {"capg": True},
    "action": {"action_baseline": "full"},
    "q-prop": {"action_baseline": "q-prop"},
    "td-action": {"action_baseline": "td"},
    "trajectory": {"action_baseline": "td", "trajectory_control": True},
    "ipg": {"action_baseline": "q-prop", "standardize": True, "ipg": True},
    "ipg-unbiased": {"action_baseline": "q-prop", "standardize": True},
}
SCALING_KEYS = ("capg", "standardize", "scale")
"""What is done to any estimator's weights."""
SIGNAL_KEYS = ("gae_lambda", "action_baseline", "trajectory_control", "ipg", "group_size")
"""What an estimator of the user's own takes the place of. The other keys describe its critic."""
STANDARD = "standard"
"""The agent's own estimator."""
OF_AGENT = (STANDARD, "gae", "frozen")
"""The parts that only a comparison has, since they need an agent, or episodes to fit on beforehand."""


class Name(NamedTuple):
    keys: dict[str, Any]
    spelled: tuple[str, ...] = ()
    """The keys that were written out, as KEY=VALUE."""
    own: str | None = None
    """The user's own estimator, as module:Class."""
    of_agent: frozenset[str] = frozenset()

    def over(self, folds: int | None) -> dict[str, Any]:
        """Its keys, for settings that have chosen this K, or none. Pooling needs folds."""
        if self.keys.get("pooled") and folds is None:
            return {"folds": POOLED_FOLDS} | self.keys
        return dict(self.keys)


def read_name(name: str, config: type, strict: bool = True, agent: bool = False) -> Name:
    """`config` is the class of training keys. Unless `strict`, a later part may contradict an earlier one.

    >>> from varkit import TrainConfig
    >>> read_name("Horizon, capg,folds=8", TrainConfig).keys
    {'baseline': 'horizon', 'capg': True, 'folds': 8}
    """
    parts = name.replace(" ", "").split(",")
    own = parts.pop(0) if ":" in parts[0] else None
    changes: dict[str, Any] = {}
    spelled, of_agent = [], set()
    for part in map(str.lower, parts):
        key, is_pair, text = part.partition("=")
        if is_pair:
            key = _estimator_key(key, config)
            spelled.append(key)
            more = {key: layer_sizes(text) if key == "baseline_sizes" else from_text(text)}
        elif (key := key.replace("_", "-")) in NAMED:
            more = NAMED[key]
        elif key in OF_AGENT and agent:
            of_agent.add(key)
            continue
        else:
            raise UsageError(_unknown(key, config, agent))
        for key, value in more.items():
            # `ipg,standardize=false` adjusts what the name stands for.
            adjusts = is_pair and key in ("standardize", "ipg") and spelled.count(key) == 1
            if strict and not adjusts and changes.get(key, value) != value:
                raise UsageError(f"{name!r} sets {key} to both {changes[key]!r} and {value!r}")
        changes |= more
    if own:
        replaced = [key for key in changes if key in SIGNAL_KEYS] + sorted(of_agent - {"frozen"})
        if changes.get("baseline") in GROUP_BASELINES:
            replaced.append(changes["baseline"])
        if replaced:
            raise UsageError(f"in {name!r}, {replaced[0]} would have no effect: {own} takes its place")
    return Name(changes, tuple(spelled), own, frozenset(of_agent))


def _unknown(part: str, config: type, agent: bool) -> str:
    if part in OF_AGENT:
        return f"{part!r} needs an agent that stands still, so only a comparison takes it"
    if ":" in part:
        return f"an estimator of your own comes first in a name, and {part!r} does not"
    if (key := part.replace("-", "_")) in {x.name for x in fields(config)}:
        return f"{key} is a key: give it a value, as in {key}=true"
    hint = nearest(part, [*NAMED, *OF_AGENT] if agent else NAMED)
    if "." in part or "?" not in hint:
        hint += ", or give module:Class"
    return f"unknown estimator {part!r}; {hint}"


def _estimator_key(key: str, config: type) -> str:
    if (name := field_name(config, key)) not in KEYS:
        raise UsageError(f"{name} is a training key, but it does not change the estimator")
    return name


def layer_sizes(text: str) -> tuple[Any, ...]:
    """Commas part the keys, so layers are written as in a run's name: 8, 64-64 or none."""
    return () if text == "none" else tuple(map(from_text, re.split("[-x]", text)))
