"""Entry point of `python -m xpmeans`."""

import sys

from xpmeans._cli import run_cli

if __name__ == "__main__":
    sys.exit(run_cli())
