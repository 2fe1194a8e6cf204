"""Gymnasium's MuJoCo tasks as array formulas, for any of their arguments and any model.

Sums keep Gymnasium's order and precision, so that the rewards agree to the last bit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mujoco
import numpy as np

from varkit.simulators.mujoco.task import Fields, MujocoTask, Scores, clip, normal, squares, uniform

Arguments = Mapping[str, Any]
"""Those of the class's constructor, with the values that an instance holds now. No others."""


class Setup(NamedTuple):
    """All of an instance that its class reads."""

    arguments: Arguments
    model: mujoco.MjModel
    frame_skip: int
    origin: tuple[np.ndarray, np.ndarray]


def _limited(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return np.minimum(np.maximum(values, limits[0]), limits[1])


def _inside(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return (limits[0] < values) & (values < limits[1])


def _flat(field: np.ndarray) -> np.ndarray:
    return field.reshape(len(field), -1)


def _root_x(data: Fields, model: mujoco.MjModel) -> np.ndarray:
    return data["qpos"][:, 0]


def _mass_centre_x(data: Fields, model: mujoco.MjModel) -> np.ndarray:
    return np.einsum("b,nbj->nj", model.body_mass, data["xipos"])[:, 0] / model.body_mass.sum()


def _task(setup: Setup, velocity_noise: Any = uniform, forward: Any = _root_x, **parts: Any) -> MujocoTask:
    scale = setup.arguments["reset_noise_scale"]
    return MujocoTask(
        build=lambda: setup.model,
        frame_skip=setup.frame_skip,
        origin=setup.origin,
        position_noise=uniform(scale),
        velocity_noise=velocity_noise(scale),
        forward=forward,
        **parts,
    )


def _observer(
    given: Arguments, root: int, rest: Callable[[Fields], list[np.ndarray]]
) -> Callable[[Fields], np.ndarray]:
    """qpos, perhaps without the `root` coordinates of the place on the ground, and then the `rest`."""
    skipped = root if given["exclude_current_positions_from_observation"] else 0
    return lambda data: np.concatenate((data["qpos"][:, skipped:], *rest(data)), axis=1)


@dataclass(frozen=True)
class _Score:
    """The reward for speed and for health, less the costs of control and of contact."""

    given: Arguments
    version: int
    healthy: Callable[[Fields], np.ndarray] | None = None
    contact_cost: Callable[[Fields], np.ndarray] | None = None
    precision: type = np.float32
    """Of the control cost."""

    def __call__(self, data: Fields, speeds: np.ndarray, actions: np.ndarray) -> Scores:
        given, terminated = self.given, np.zeros(len(speeds), bool)
        gains = given.get("forward_reward_weight", 1) * speeds
        costs = given["ctrl_cost_weight"] * squares(actions.astype(self.precision, copy=False))
        if self.healthy:
            paid = healthy = self.healthy(data)
            if given["terminate_when_unhealthy"]:
                terminated = ~healthy
                paid = healthy | (self.version == 4)  # v4 also pays for the step of the fall.
            gains = gains + paid * given["healthy_reward"]
        if self.contact_cost:
            costs = costs + self.contact_cost(data)
        return gains - costs, terminated


def _endless(root: int, velocity_noise: Any, version: int, setup: Setup) -> MujocoTask:
    observe = _observer(setup.arguments, root, lambda data: [data["qvel"]])
    return _task(setup, velocity_noise, observe=observe, score=_Score(setup.arguments, version))


def _planar(version: int, setup: Setup) -> MujocoTask:
    given = setup.arguments

    def healthy(data: Fields) -> np.ndarray:
        qpos = data["qpos"]
        well = _inside(qpos[:, 1], given["healthy_z_range"]) & _inside(
            qpos[:, 2], given["healthy_angle_range"]
        )
        if "healthy_state_range" in given:
            state = np.concatenate((qpos[:, 2:], data["qvel"]), axis=1)
            well &= np.logical_and.reduce(_inside(state, given["healthy_state_range"]), axis=1)
        return well

    observe = _observer(given, 1, lambda data: [clip(data["qvel"], 10.0)])
    return _task(setup, observe=observe, score=_Score(given, version, healthy))


def _ant(version: int, setup: Setup) -> MujocoTask:
    given = setup.arguments
    body, (low, high) = setup.model.body(given.get("main_body", "torso")).id, given["healthy_z_range"]
    shown = given["include_cfrc_ext_in_observation" if version == 5 else "use_contact_forces"]
    charged = version == 5 or bool(shown)
    first = 6 if version == 5 else 0  # v5 leaves out the world's entry.

    def forces(data: Fields) -> np.ndarray:
        return _limited(_flat(data["cfrc_ext"]), given["contact_force_range"])

    def healthy(data: Fields) -> np.ndarray:
        return (low <= data["qpos"][:, 2]) & (data["qpos"][:, 2] <= high)

    def contact_cost(data: Fields) -> np.ndarray:
        return given["contact_cost_weight"] * squares(forces(data))

    return _task(
        setup,
        normal,
        lambda data, model: data["xpos"][:, body, 0],
        observe=_observer(
            given, 2, lambda data: [data["qvel"], forces(data)[:, first:]] if shown else [data["qvel"]]
        ),
        score=_Score(given, version, healthy, contact_cost if charged else None),
        outputs=("xpos",),
        contact_forces=charged,
    )


def _humanoid(version: int, setup: Setup) -> MujocoTask:
    given = setup.arguments
    # v5 leaves out the entries of the world and of the free joint, and takes only True for yes.
    shown = {
        name: first if version == 5 else 0
        for name, first in {"cinert": 10, "cvel": 6, "qfrc_actuator": 6, "cfrc_ext": 6}.items()
        if given.get(f"include_{name}_in_observation", True) is True
    }

    def rest(data: Fields) -> list[np.ndarray]:
        return [data["qvel"], *(_flat(data[name])[:, first:] for name, first in shown.items())]

    def healthy(data: Fields) -> np.ndarray:
        return _inside(data["qpos"][:, 2], given["healthy_z_range"])

    def contact_cost(data: Fields) -> np.ndarray:
        cost = given["contact_cost_weight"] * squares(_flat(data["cfrc_ext"]))
        return _limited(cost, given["contact_cost_range"])

    return _task(
        setup,
        forward=_mass_centre_x,
        observe=_observer(given, 2, rest),
        score=_Score(given, version, healthy, contact_cost if version == 5 else None, np.float64),
        outputs=("xipos", "cinert", "cvel", "qfrc_actuator"),
        contact_forces=True,
    )


def _pendulum(version: int, setup: Setup) -> MujocoTask:
    def observe(data: Fields) -> np.ndarray:
        return np.concatenate((data["qpos"], data["qvel"]), axis=1)

    def score(data: Fields, speeds: np.ndarray, actions: np.ndarray) -> Scores:
        fallen = np.abs(observe(data)[:, 1]) > 0.2
        return 1.0 - fallen, fallen

    return _task(setup, observe=observe, score=score)


_FAMILIES: dict[str, Callable[[int, Setup], MujocoTask]] = {
    "hopper": _planar,
    "walker2d": _planar,
    "half_cheetah": partial(_endless, 1, normal),
    "swimmer": partial(_endless, 2, uniform),
    "ant": _ant,
    "humanoid": _humanoid,
    "inverted_pendulum": _pendulum,
}
CHECKSUMS = {
    "mujoco_env": 0xE92D8B3C,
    "hopper_v4": 0x2A9332DC,
    "hopper_v5": 0x56DE08A8,
    "walker2d_v4": 0x57F2CAE9,
    "walker2d_v5": 0xDFC15CB7,
    "half_cheetah_v4": 0xB0344982,
    "half_cheetah_v5": 0x46995A2A,
    "swimmer_v4": 0xBC21E0AC,
    "swimmer_v5": 0x9E4B57A3,
    "ant_v4": 0x97639D07,
    "ant_v5": 0x5D90C832,
    "humanoid_v4": 0x7122BB12,
    "humanoid_v5": 0x73B56C85,
    "inverted_pendulum_v5": 0x487255A5,
}
"""Of the code that the formulas follow, by module of `gymnasium.envs.mujoco`."""


def task_of(module: str, setup: Setup) -> MujocoTask:
    family, _, version = module.rpartition("_v")
    return _FAMILIES[family](int(version), setup)
