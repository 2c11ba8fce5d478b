"""The `tegula` command."""

from __future__ import annotations

import argparse
import sys

from tegula._run import run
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
    summary = "Runs a Python script with `tilelang` and its submodules resolved to Tegula."
    command = commands.add_parser("run", help=summary, description=summary, usage="%(prog)s [-m] script [argument ...]")
    command.add_argument("-m", dest="as_module", action="store_true", help="the script is a module's name")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")
    options = parser.parse_args()
    if options.command == "run":
        run(options.script, options.as_module)
    return selftest(options.target, options.simulate, options.names)


if __name__ == "__main__":
    sys.exit(_main())
