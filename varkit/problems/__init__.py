"""Small problems whose gradient and variance terms are known exactly."""

from varkit.problems.catalogue import (
    bounded,
    cliff,
    habit,
    lock,
    lqg,
    make_cliff_env,
    make_lqg_env,
    make_tabular_env,
    tabular,
    uneven,
)
from varkit.problems.protocol import Problem
from varkit.problems.terms import Terms

__all__ = [
    "Problem",
    "Terms",
    "bounded",
    "cliff",
    "habit",
    "lock",
    "lqg",
    "make_cliff_env",
    "make_lqg_env",
    "make_tabular_env",
    "tabular",
    "uneven",
]
