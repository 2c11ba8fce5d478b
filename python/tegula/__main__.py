"""The `tegula` command. It exits with 0, with 1 after a failure, and with 2 if it was called wrongly."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from pathlib import Path

import tegula
from tegula import _core
from tegula.cli import _machine, _show
from tegula.cli._run import run
from tegula.cli._selftest import selftest

__all__: list[str] = []


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to a million")
    return int(text)


def _add_show(command: argparse.ArgumentParser) -> None:
    command.epilog = "For example: tegula show gemm.py:matmul 4096 4096 4096 stages=3 --target cuda:sm_80 --source"
    command.add_argument("kernel", metavar="FILE:KERNEL", help="a T.prim_func, a jit function, or one that gives those")
    command.add_argument(
        "arguments", nargs="*", default=[], metavar="[NAME=]VALUE", help="a Python literal, text, or float16[128,64]"
    )
    command.add_argument("--target", help="default: the kernel's own, else $TEGULA_TARGET, else cuda:sm_90a")
    command.add_argument("--config", action="append", default=[], metavar="KEY[=VALUE]", help="one of pass_configs")
    view = command.add_mutually_exclusive_group()
    view.add_argument("--report", action="store_true", help="what the compiler chose, and why (the default)")
    view.add_argument("--registers", action="store_true", help="the report, with registers and spills from NVRTC")
    view.add_argument("--source", action="store_true", help="the generated text")
    view.add_argument("--passes", action="store_true", help="the names of the passes")
    view.add_argument("--ir", nargs="?", const="build", metavar="PASS", help="the IR as traced, after a pass, or `all`")
    view.add_argument("--layouts", type=Path, metavar="PICTURE", help="draw the layouts in a .png, .svg or .pdf file")
    command.add_argument("--buffer", action="append", metavar="NAME", help="with --layouts: draw only this one")
    command.add_argument("--corner", nargs=2, type=int, metavar=("ROWS", "COLUMNS"), help="with --layouts: so much")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tegula", description=tegula.__doc__)
    parser.add_argument("--version", action="version", version=f"tegula {tegula.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    add("devices", "Lists the devices and compilers that were found, what is missing, and how to get it.")
    command = add("run", "Runs a Python script with `tilelang` and its submodules resolved to Tegula.")
    command.usage = "%(prog)s [-m] script [argument ...]"
    command.add_argument("-m", dest="as_module", action="store_true", help="the script is a module's name")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script, then its arguments")
    show = add("show", "Prints a kernel's report, source or IR, or draws its layouts. It needs no device.")
    _add_show(show)
    command = add("selftest", "Checks and times this machine's device, and prints a report to paste into a bug.")
    command.add_argument("names", nargs="*", metavar="NAME", help="a check, or units, examples or speed")
    command.add_argument("--target", default="auto", help="default: the best device present")
    command.add_argument("--simulate", action="store_true", help="run a GPU's text on the host")
    command.add_argument("--jobs", type=_positive, default=1, help="checks at a time; timings always run alone")
    command.add_argument("--timeout", type=_positive, default=300, help="seconds for each check; default: 300")
    command = add("cache", "Prints the size of the cache of kernels and tuning results, or clears it.")
    actions = command.add_subparsers(dest="action")
    actions.add_parser("size", help="print its folder and size (the default)")
    clear = actions.add_parser("clear", help="delete what it holds")
    clear.add_argument("only", nargs="?", choices=["kernels", "tuning"], help="default: both")

    if sys.argv[1:2] != ["show"]:
        return parser.parse_args(sys.argv[1:] or ["--help"])
    options = show.parse_intermixed_args(sys.argv[2:], argparse.Namespace(command="show"))
    if (options.buffer or options.corner) and not options.layouts:
        show.error("--buffer and --corner go with --layouts")
    return options


def _show_kernel(options: argparse.Namespace) -> None:
    request = _show.request_for(options.kernel, options.arguments, options.target, options.config)
    if options.source:
        print(_core.lower(*request).source, end="")
    elif options.passes or options.ir is not None:
        _show.show_ir(request, options.ir)
    elif options.layouts:
        _show.show_layouts(request, options.layouts, options.buffer, options.corner)
    else:
        _show.show_report(request, options.registers)


def _do(options: argparse.Namespace) -> int:
    if options.command == "run":
        run(options.script, options.as_module)
    elif options.command == "selftest":
        return selftest(options.target, options.simulate, options.names, options.jobs, options.timeout)
    elif options.command == "devices":
        _machine.devices()
    elif options.command == "show":
        _show_kernel(options)
    elif options.action == "clear":
        _machine.clear_cache(options.only)
    else:
        _machine.cache_size()
    return 0


def _main() -> int:
    options = _parse()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names and paths need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _do(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (tegula.Error, OSError) as error:
        print(f"tegula {options.command}: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    sys.exit(_main())
