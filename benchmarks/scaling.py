"""Each feature's time and peak memory at a small size, and at ten times that.

A feature gets a process of its own, which runs the small size from cold, then again, then the large size.
Start-up is what the process takes beyond that warm work: the interpreter, imports, first uses and the exit.
"""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.features import FACTOR, FEATURES, Cost
from benchmarks.tools import chosen
from varkit.results.tables import Table

HEADER = [
    "Feature",
    "Small size",
    "Time",
    "Of that, start-up",
    "Ten times the size",
    "Without start-up",
    "The same, in CPU time",
    "Peak memory",
]


def row(name: str, folder: Path) -> list[str]:
    feature, record = FEATURES[name], folder / f"{name}.json"
    inputs = [feature.given(folder, n) for n in (feature.size, FACTOR * feature.size)]
    started, command = perf_counter(), [sys.executable, "-m", "benchmarks.features", name, record, *inputs]
    finished = subprocess.run(command, capture_output=True, text=True)
    whole = perf_counter() - started
    if finished.returncode:
        raise RuntimeError(f"{name} failed:\n{finished.stderr}")
    [cold], smalls, larges = ([Cost(*x) for x in costs] for costs in json.loads(record.read_text()))
    small, large = min(smalls), min(larges)
    first = whole - sum(x.seconds for x in smalls + larges)
    start = first - small.seconds
    ratios = (start + large.seconds) / first, large.seconds / small.seconds, large.cpu / small.cpu
    return [
        feature.name,
        f"{feature.size:,} {feature.axis}",
        *(f"{x:.1f} s" for x in (first, start)),
        *(f"{x:.1f} times" for x in ratios),
        f"{cold.megabytes:.0f} MB, then {larges[0].megabytes:.0f} MB",
    ]


def run(options: Namespace) -> Iterator[Table]:
    asked = chosen(options.parts, list(FEATURES))
    with TemporaryDirectory() as scratch:
        rows = [row(name, Path(scratch)) for name in FEATURES if name in asked]
    yield Table("Ten times the size", HEADER, rows)
