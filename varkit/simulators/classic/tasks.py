"""The equations of motion. Sums and products keep Gymnasium's order, since it decides the last bit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import pi, tau
from typing import Any

import numpy as np

from varkit.simulators.classic.arithmetic import Arithmetic

GRAVITY = 9.8
CART_MASS, POLE_MASS, POLE_REACH, CART_TICK = 1.0, 0.1, 0.5, 0.02
MASS, POLE_MOMENT = CART_MASS + POLE_MASS, POLE_MASS * POLE_REACH
TRACK_END, FALLEN = 2.4, 12 * tau / 360
ARM_TICK, SHOULDER_SPEED, ELBOW_SPEED = 0.2, 4 * pi, 9 * pi


@dataclass(frozen=True)
class ClassicTask:
    entry_point: str
    checksum: int
    """The CRC-32 of the source of the Gymnasium module that the formulas were compared with."""
    constants: Mapping[str, Any]
    """The attributes of the environment that the formulas take for granted."""
    functions: tuple[str, ...]
    """The module's functions and the class's methods that they stand for, besides the usual three."""
    state_size: int
    start: Callable[[np.random.Generator], Sequence[Any]]
    """The first state, followed by its observation."""
    drive: Callable[[np.ndarray], np.ndarray]
    """From the policy's actions to the (n, k) inputs of `advance`."""
    advance: Callable[..., tuple[Any, ...]]
    """From an `Arithmetic`, the state and the inputs to (*state, *observation, reward, terminated)."""


def _choice(*forces: float) -> Callable[[np.ndarray], np.ndarray]:
    table = np.array(forces)[:, None]
    return lambda actions: table.take(np.asarray(actions, np.intp).ravel(), axis=0)


def _cart_start(rng: np.random.Generator) -> list[float]:
    return 2 * rng.uniform(-0.05, 0.05, 4).tolist()


def _cart(ops: Arithmetic, place: Any, speed: Any, tilt: Any, spin: Any, force: Any) -> tuple[Any, ...]:
    """A uniform rod hinged on a cart, without friction, by one explicit Euler step."""
    upright, lean = ops.cos(tilt), ops.sin(tilt)
    push = (force + POLE_MOMENT * (spin * spin) * lean) / MASS
    length = POLE_REACH * (4 / 3 - POLE_MASS * (upright * upright) / MASS)
    toppling = (GRAVITY * lean - upright * push) / length
    rolling = push - POLE_MOMENT * toppling * upright / MASS
    place, tilt = place + CART_TICK * speed, tilt + CART_TICK * spin
    state = (place, speed + CART_TICK * rolling, tilt, spin + CART_TICK * toppling)
    return (*state, *state, 1.0, (abs(place) > TRACK_END) | (abs(tilt) > FALLEN))


def _pendulum_start(rng: np.random.Generator) -> tuple[float, ...]:
    angle, spin = rng.uniform(-pi, pi), rng.uniform(-1, 1)
    return angle, spin, np.cos(angle), np.sin(angle), spin


def _pendulum_drive(actions: np.ndarray) -> np.ndarray:
    """The torque's acceleration and cost, both in float32. An array's square would round differently."""
    torques = np.minimum(np.maximum(np.asarray(actions, np.float32).ravel(), -2), 2)
    inputs = np.empty((len(torques), 2), np.float32)
    inputs[:, 0], inputs[:, 1] = torques, [torque**2 for torque in torques]
    return inputs * _PER_TORQUE


_PER_TORQUE = np.array([3, 0.001], np.float32)


def _pendulum(ops: Arithmetic, angle: Any, spin: Any, push: Any, effort: Any) -> tuple[Any, ...]:
    """A rod of unit mass and length under a gravity of 10, by one semi-implicit Euler step."""
    cost = ops.power((angle + pi) % tau - pi, 2.0) + 0.1 * ops.power(spin, 2.0) + effort
    spin = ops.clip(spin + (15.0 * ops.sin(angle) + push) * 0.05, -8.0, 8.0)
    angle = angle + spin * 0.05
    return angle, spin, ops.cos(angle), ops.sin(angle), spin, -cost, False


def _arm_start(rng: np.random.Generator) -> tuple[Any, ...]:
    """Only here are the state and its sines float32."""
    state = rng.uniform(-0.1, 0.1, 4).astype(np.float32)
    cosines, sines = np.cos(state), np.sin(state)
    return (*state, cosines[0], sines[0], cosines[1], sines[1], *state[2:])


def _arm_rates(ops: Arithmetic, torque: Any, shoulder: Any, elbow: Any, swing: Any, bend: Any) -> Any:
    """The state's derivative for two links of unit mass, length and inertia, driven at the elbow."""
    cos, sin, power = ops[:3]
    straight, crooked = cos(elbow), sin(elbow)
    inertia, coupling = 1.25 + straight + 0.25 + 1.0 + 1.0, 0.25 + 0.5 * straight + 1.0
    lower_weight = 0.5 * GRAVITY * cos(shoulder + elbow - pi / 2)
    coriolis = -0.5 * power(bend, 2.0) * crooked - bend * swing * crooked
    load = coriolis + 1.5 * GRAVITY * cos(shoulder - pi / 2) + lower_weight
    net = torque + coupling / inertia * load - 0.5 * power(swing, 2.0) * crooked - lower_weight
    bending = net / (1.25 - power(coupling, 2.0) / inertia)
    return swing, bend, -(coupling * bending + load) / inertia, bending


def _within_half_a_turn(ops: Arithmetic, angle: Any) -> Any:
    """A turn at a time: a remainder would round differently."""
    while ops.some(abs(angle) > pi):
        angle = angle - tau * (angle > pi) + tau * (angle < -pi)
    return angle


def _arm(ops: Arithmetic, shoulder: Any, elbow: Any, swing: Any, bend: Any, torque: Any) -> tuple[Any, ...]:
    """One classical Runge-Kutta step."""
    slopes = [_arm_rates(ops, torque, shoulder, elbow, swing, bend)]
    for span in (ARM_TICK / 2, ARM_TICK / 2, ARM_TICK):
        a, b, c, d = slopes[-1]
        ahead = (shoulder + span * a, elbow + span * b, swing + span * c, bend + span * d)
        slopes.append(_arm_rates(ops, torque, *ahead))
    shoulder, elbow, swing, bend = [
        value + ARM_TICK / 6 * (a + 2.0 * b + 2.0 * c + d)
        for value, a, b, c, d in zip((shoulder, elbow, swing, bend), *slopes, strict=True)
    ]
    shoulder, elbow = _within_half_a_turn(ops, shoulder), _within_half_a_turn(ops, elbow)
    speeds = ops.clip(swing, -SHOULDER_SPEED, SHOULDER_SPEED), ops.clip(bend, -ELBOW_SPEED, ELBOW_SPEED)
    drop = ops.cos(shoulder)
    raised = drop + ops.cos(shoulder + elbow) < -1.0
    seen = (drop, ops.sin(shoulder), ops.cos(elbow), ops.sin(elbow), *speeds)
    return (shoulder, elbow, *speeds, *seen, raised - 1.0, raised)


def _car_start(rng: np.random.Generator) -> list[float]:
    return 2 * [rng.uniform(-0.6, -0.4), 0.0]


def _car(ops: Arithmetic, place: Any, speed: Any, force: Any) -> tuple[Any, ...]:
    """A point in a valley of the shape sin(3x), with a wall on the left that stops it dead."""
    speed = ops.clip(speed + (force - 0.0025 * ops.cos(3.0 * place)), -0.07, 0.07)
    place = ops.clip(place + speed, -1.2, 0.6)
    speed = ops.where((place == -1.2) & (speed < 0.0), 0.0, speed)
    return place, speed, place, speed, -1.0, (place >= 0.5) & (speed >= 0.0)


_CART = ClassicTask(
    entry_point="gymnasium.envs.classic_control.cartpole:CartPoleEnv",
    checksum=0x9965D05C,
    constants={
        "gravity": GRAVITY,
        "masspole": POLE_MASS,
        "total_mass": MASS,
        "length": POLE_REACH,
        "polemass_length": POLE_MOMENT,
        "force_mag": 10,
        "tau": CART_TICK,
        "kinematics_integrator": "euler",
        "theta_threshold_radians": FALLEN,
        "x_threshold": TRACK_END,
        "_sutton_barto_reward": False,
    },
    functions=(),
    state_size=4,
    start=_cart_start,
    drive=_choice(-10.0, 10.0),
    advance=_cart,
)
TASKS = {
    "CartPole-v0": _CART,
    "CartPole-v1": _CART,
    "Pendulum-v1": ClassicTask(
        entry_point="gymnasium.envs.classic_control.pendulum:PendulumEnv",
        checksum=0xF5278683,
        constants={"max_speed": 8, "max_torque": 2, "dt": 0.05, "g": 10, "m": 1, "l": 1},
        functions=("_get_obs", "angle_normalize"),
        state_size=2,
        start=_pendulum_start,
        drive=_pendulum_drive,
        advance=_pendulum,
    ),
    "Acrobot-v1": ClassicTask(
        entry_point="gymnasium.envs.classic_control.acrobot:AcrobotEnv",
        checksum=0x6A84E0F7,
        constants={
            **dict.fromkeys(("LINK_LENGTH_1", "LINK_MASS_1", "LINK_MASS_2", "LINK_MOI"), 1),
            **dict.fromkeys(("LINK_COM_POS_1", "LINK_COM_POS_2"), 0.5),
            "dt": ARM_TICK,
            "MAX_VEL_1": SHOULDER_SPEED,
            "MAX_VEL_2": ELBOW_SPEED,
            "AVAIL_TORQUE": [-1, 0, 1],
            "torque_noise_max": 0,
            "book_or_nips": "book",
        },
        functions=("_get_ob", "_terminal", "_dsdt", "wrap", "bound", "rk4"),
        state_size=4,
        start=_arm_start,
        drive=_choice(-1.0, 0.0, 1.0),
        advance=_arm,
    ),
    "MountainCar-v0": ClassicTask(
        entry_point="gymnasium.envs.classic_control.mountain_car:MountainCarEnv",
        checksum=0x6B806069,
        constants={
            "min_position": -1.2,
            "max_position": 0.6,
            "max_speed": 0.07,
            "goal_position": 0.5,
            "goal_velocity": 0,
            "force": 0.001,
            "gravity": 0.0025,
        },
        functions=(),
        state_size=2,
        start=_car_start,
        drive=_choice(-0.001, 0.0, 0.001),
        advance=_car,
    ),
}
