"""The two ways in which varkit stops."""


class UsageError(ValueError):
    """A mistake in the input. The message names the cause; the command line exits with 2."""


class RunError(RuntimeError):
    """A fault at run time, such as a NaN or a full disk. The command line exits with 1."""
