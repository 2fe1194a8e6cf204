"""`python -m varkit`."""

import sys

from varkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
