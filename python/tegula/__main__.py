"""The `tegula` command."""

from __future__ import annotations

import argparse
import sys

from tegula._selftest import selftest

__all__: list[str] = []


def _main() -> int:
    parser = argparse.ArgumentParser(prog="tegula")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Runs the examples against NumPy on this machine's device, and prints a report."
    command = commands.add_parser("selftest", help=summary, description=summary)
    command.add_argument("names", nargs="*", help="run only the checks with these names")
    command.add_argument("--target", default="auto")
    command.add_argument("--simulate", action="store_true")
    options = parser.parse_args()
    return selftest(options.target, options.simulate, options.names)


if __name__ == "__main__":
    sys.exit(_main())
