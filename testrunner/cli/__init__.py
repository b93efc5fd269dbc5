"""Arguments, wiring and exit codes. Each command is imported only when it is called."""

import importlib
import os
import sys
from collections.abc import Sequence

from testrunner.errors import ExitCode, RunnerError

COMMANDS = ("plan", "merge", "why", "stats", "completion")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "run"
    try:
        return int(importlib.import_module(f"testrunner.cli.{command}").main(arguments))
    except RunnerError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.INFRASTRUCTURE
    except Exception:
        import traceback

        traceback.print_exc()
        return ExitCode.INFRASTRUCTURE
