"""SB3's schedules, which are functions of the progress that remains: from a pickle, or from a live model."""

from collections.abc import Callable, Mapping
from copy import copy
from math import isclose
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from varkit.agents.pickles import Function, Inert, as_function, is_number
from varkit.updates.streamed.learner import Schedule

KEYS = ("learning_rate", "clip_range", "clip_range_vf")
Value = float | Schedule | None
"""None where the function is unknown."""

GRID = np.linspace(0, 1, 1001)
"""The fractions of a run at which a live function is called."""

_SB3 = "stable_baselines3.common.utils"
_ZOO = ("rl_zoo3.utils", "utils.utils")


def _line(start: Any, end: Any = 0, end_fraction: Any = 1) -> float | Schedule:
    start, end, end_fraction = map(float, (start, end, end_fraction))
    return start if start == end else Schedule((0.0, end_fraction), (start, end))


def tabulate(function: Callable[[float], float] | float) -> Value:
    """The function on a grid, without the points that lie on a line between their neighbours.

    >>> tabulate(lambda remaining: min(4 * remaining, 1.0))
    Schedule(done=(0.0, 0.75, 1.0), values=(1.0, 1.0, 0.0))
    """
    if not callable(function):
        return float(function)
    try:
        spare = _detached(function)
        values = np.array([float(spare(1 - done)) for done in GRID.tolist()])
        repeats = float(spare(1.0)) == values[0]
    except Exception:  # The user's code, which need not hold at either end of a run.
        return None
    if not (repeats and np.isfinite(values).all()):
        return None
    if (values == values[0]).all():
        return float(values[0])
    kept = np.r_[True, np.abs(np.diff(values, 2)) > 1e-12 * np.abs(values).max(), True]
    return Schedule(tuple(GRID[kept].tolist()), tuple(values[kept].tolist()))


def _detached(value: Any) -> Any:
    """A copy that may count its calls and leave the original as it was. It is not a deep one."""
    if isinstance(value, FunctionType):
        cells = tuple(CellType(_detached(cell.cell_contents)) for cell in value.__closure__ or ())
        spare = FunctionType(value.__code__, dict(value.__globals__), None, value.__defaults__, cells)
        spare.__kwdefaults__ = value.__kwdefaults__
        return spare
    if isinstance(value, MethodType):
        return MethodType(value.__func__, copy(value.__self__))
    if type(value).__name__ == "FloatSchedule":
        return _detached(value.value_schedule)
    return copy(value) if callable(value) or isinstance(value, list | dict) else value


def read_pickled(
    pickled: Mapping[str, Any], config: Mapping[str, Any], remaining: float, last_rate: float
) -> tuple[dict[str, Value], list[str]]:
    """What each setting is, with notes. `config` is the zoo's, and `last_rate` was set at `remaining`."""
    inner = {key: _unwrapped(value) for key, value in pickled.items()}
    values = {key: _stock(value) for key, value in inner.items()}
    values |= {key: _from_config(config.get(key)) for key, value in values.items() if value is None}
    own = {key: f for key in inner if values[key] is None and (f := as_function(inner[key]))}
    notes = []
    if (rate := own.get("learning_rate")) and (shape := _confirmed(rate, remaining, last_rate)):
        # Only the rate leaves a trace, but it vouches for the settings that the same code makes.
        for key, function in own.items():
            if function.code == rate.code and len(function.numbers) == 1:
                values[key] = shape(*function.numbers)
                notes.append(
                    f"{key} is a function of your own. The last learning rate shows it to be "
                    f"{'constant' if shape is float else 'linear'}, so it is taken to be so throughout."
                )
    return values, notes


def _unwrapped(value: Any) -> Any:
    """Without SB3's wrappers, which only cast the result to float."""
    if isinstance(value, Inert) and (value.module, value.name) == (_SB3, "FloatSchedule"):
        return _unwrapped(value.state["value_schedule"])
    function = as_function(value)
    if function and (function.module, function.maker) == (_SB3, "get_schedule_fn"):
        return _unwrapped(function.closure["value_schedule"])
    return value


def _stock(value: Any) -> Value:
    """A number, or one of SB3's and the zoo's own classes and closures."""
    if is_number(value):
        return float(value)
    if function := as_function(value):
        module, name, fields = function.module, function.maker, function.closure
    elif isinstance(value, Inert):
        module, name, fields = value.module, value.name, value.state
    else:
        return None
    if module == _SB3 and name in ("ConstantSchedule", "constant_fn"):
        return float(fields["val"])
    if module == _SB3 and name in ("LinearSchedule", "get_linear_fn"):
        return _line(**fields)
    if module in _ZOO and name in ("SimpleLinearSchedule", "linear_schedule"):
        # A user's own package may be called utils too.
        is_zoo = fields.keys() == {"initial_value"} or fields.keys() == {"initial_value_"}
        plain = function is None or (len(function.numbers) == 1 and not function.names)
        return _line(*fields.values()) if is_zoo and plain else None
    return None


def _from_config(entry: Any) -> Value:
    """The zoo takes any text such as lin_0.2 for a linear schedule, and a negative number for none."""
    if isinstance(entry, str) and "_" in entry:
        return _line(entry.split("_")[1])
    return float(entry) if is_number(entry) and entry >= 0 else None


def _confirmed(function: Function, remaining: float, last: float) -> Callable[[float], Value] | None:
    """The shape that takes the function's one number to its last value. At 0 and 1 all shapes meet."""
    if len(function.numbers) != 1 or remaining == 1:
        return None
    [number] = function.numbers
    if number == last:
        return float
    return _line if remaining and isclose(number * remaining, last, rel_tol=1e-9) else None
