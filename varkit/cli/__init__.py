"""The command line: flags in, tables and progress out."""

import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from varkit.cli.parser import as_flags, build_parser
from varkit.core.errors import RunError, UsageError
from varkit.core.exiting import exit_quickly
from varkit.probes.catalog import probe_configs

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 2 for a mistake in the input, and with 1 for a fault at run time."""
    exit_quickly()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        flags = vars(build_parser().parse_args(argv))
        # The commands import all of varkit, which --help has no need of.
        if (name := flags.pop("command")) in probe_configs():
            return import_module("varkit.cli.probing").probe(name, **flags)
        command = getattr(import_module(f"varkit.cli.{'probing' if 'agent' in flags else 'commands'}"), name)
        return command(**flags) or 0
    except (UsageError, RunError) as error:
        print(f"varkit: {as_flags(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("varkit: interrupted. The same command resumes the work.", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, before)
