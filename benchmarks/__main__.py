"""python -m benchmarks [NAME ...] prints each benchmark's table in Markdown."""

import argparse
from importlib import import_module
from pathlib import Path

from varkit.results.export import markdown

DEFAULTS = ("learning", "speed", "general", "large", "scaling")
OTHERS = (
    "precision",
    "sweeps",
    "coverage",
    "real_coverage",
    "step_gain",
    "long_run",
    "variance",
    "commands",
    "agents",
    "own_batch",
    "instrument",
    "advice",
    "forks",
    "meter",
    "lm_speed",
    "lm_coverage",
    "lm_tasks",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULTS, help=f"Default: {DEFAULTS}. Others: {OTHERS}.")
    parser.add_argument("--agents", type=Path, help="A copy of DLR-RM/rl-trained-agents.")
    parser.add_argument("--keep", type=Path, help="Store each repeat here, and reuse those that are stored.")
    parser.add_argument(
        "--parts",
        "--phases",
        nargs="+",
        help="Of advice: agents, advice, judge, table. Of forks: curves, null, cost. "
        "Of long_run: long, short. "
        "Of general: decompose, walker, lander, acrobot. "
        "Of learning: times, returns, peer, following. "
        "Of speed: forks, trpo-hopper, variants-cheetah and the other keys of its PARTS. "
        "Of scaling: train-batch, sweep and the other keys of FEATURES in features.py. "
        "Of large: wide, actions, observations, compare, time-bins, folds, module, norms. Default: all.",
    )
    parser.add_argument(
        "--cases", nargs="+", help="Of advice, learning, precision, step_gain and both coverages."
    )
    parser.add_argument(
        "--arms", nargs="+", help="Of advice: unchanged, varkit, optuna, ceiling. Default: all."
    )
    parser.add_argument("--budget", type=int, help="Of each report in advice. Default: the case's own.")
    parser.add_argument("--seeds", type=int, default=6, help="The judge's seeds for each arm of advice.")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    if unknown := set(options.names) - {*DEFAULTS, *OTHERS}:
        parser.error(f"unknown benchmark {unknown.pop()}")
    for name in options.names:
        for table in import_module(f"benchmarks.{name}").run(options):
            print(markdown(table), flush=True)


if __name__ == "__main__":
    main()
