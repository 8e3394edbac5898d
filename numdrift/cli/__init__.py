"""The `numdrift` command: arguments in, exit status out. A command imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
import time
import traceback

import numdrift
from numdrift.cli import doctor, lab, profile, releases, run, share, sweep
from numdrift.records.errors import EngineError, InputError

COMMANDS = {
    "run": run,
    "profile": profile,
    "share": share,
    "sweep": sweep,
    "lab": lab,
    "releases": releases,
    "doctor": doctor,
}
EXIT_STATUS = """exit status, first match wins:
  3  numdrift itself crashed
  1  under --check, a finding is a defect
  2  bad input; a named engine could not run or be used; under --check, something is inconclusive or was not judged
  0  otherwise"""


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="numdrift", description="Rounding or defect? Compare inference engines.")
    parser.add_argument("--version", action="version", version=f"numdrift {numdrift.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = subparsers.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            epilog=EXIT_STATUS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(main=module.main)
        module.add_arguments(command)
    if argv[:1] == ["lab"]:  # what follows `--` is JupyterLab's
        return parser.parse_args(argv)
    if argv[:1] and argv[0] in COMMANDS:
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _end_with(parent: int) -> None:
    """A sweep's job must not outlive the sweep, even a killed one."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 still gets its verdicts
    arguments, received = _parse(sys.argv[1:] if argv is None else argv), [int(signal.SIGINT)]

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    if parent := os.environ.pop("NUMDRIFT_PARENT", ""):
        threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    try:
        return int(arguments.main(arguments))
    except (InputError, EngineError) as error:
        print(f"numdrift: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("numdrift: interrupted; what was finished is kept.", file=sys.stderr)
        return 128 + received[-1]
    except Exception:
        traceback.print_exc()
        print("numdrift: this is a fault in numdrift itself. Please report it with the traceback.", file=sys.stderr)
        return 3
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
