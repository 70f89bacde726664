"""The command line. A verb's code is imported when it runs, so that each starts quickly."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from abupdate import log
from abupdate.cli import report
from abupdate.cli.parser import make_parser
from abupdate.errors import Code, Error, explain


class _Stopped(BaseException):
    """A signal, turned into an exception so that everything is cleaned up."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    log.debugging = args.debug
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    gc.set_threshold(100_000)  # a manifest is many objects, and no cycles
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would only cost time and memory
    as_json = getattr(args, "json", False)
    try:
        module, _, function = args.handler.partition(":")
        try:
            getattr(importlib.import_module(f"abupdate.cli.{module}"), function)(args)
        except ModuleNotFoundError as error:
            if (error.name or "").startswith("abupdate."):
                raise Error(
                    f"a device's abupdate has no '{args.verb}'",
                    hint="Run it on a workstation.",
                    code=Code.MISSING_DEPENDENCY,
                ) from None
            raise Error(
                f"the Python package {error.name} is missing",
                hint="Install it.",
                code=Code.MISSING_DEPENDENCY,
            ) from None
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        log.causes(error)
        report.failure(explain(error), as_json=as_json)
        return 1
    except _Stopped as stopped:
        log.causes(stopped)
        report.failure(
            Error("interrupted", hint="Run the command again to finish the job.", code=Code.INTERRUPTED),
            as_json=as_json,
        )
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
    gc.freeze()  # spares the search for cycles at exit
    return 0
