"""Running a verb, and turning each way in which it can end into a message and an exit status."""

import gc
import importlib
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from types import FrameType

from abupdate import log, progress
from abupdate.cli import report, streams
from abupdate.cli.parser import make_parser
from abupdate.errors import Code, Error, explain, interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How the loader of libraries, threads and zstd say it, none of which raises MemoryError.
_NO_MEMORY = "failed to map segment|cannot allocate|can't start new thread|allocation error|not enough memory"


class _Stopped(BaseException):
    """A signal, turned into an exception so that everything is cleaned up."""


def _stop(number: int, frame: FrameType | None) -> None:
    raise _Stopped(number)


def _on_signals(handler: "signal._HANDLER") -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _run_verb(args: Namespace) -> None:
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
            f"the Python package {error.name} is missing", hint="Install it.", code=Code.MISSING_DEPENDENCY
        ) from None
    except (Error, OSError):
        raise
    except Exception as error:
        if not isinstance(error, MemoryError) and not re.search(_NO_MEMORY, str(error), re.I):
            raise
        hint = "Free some memory and run the command again."
        raise Error("out of memory", hint=hint, code=Code.NO_MEMORY) from error


def _check_output(output: streams.Output) -> None:
    sys.stdout.flush()
    if output.problem:
        raise Error(
            f"cannot write to standard output: {output.problem.strerror}",
            hint="The command has done the rest of its job.",
            code=Code.IO_ERROR,
        )


def dispatch(argv: Sequence[str] | None) -> int:
    output, as_json, is_unit = streams.guard(), False, False
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would only cost time and memory
    try:
        try:
            _on_signals(_stop)
            args = make_parser().parse_args(argv)
            log.debugging, as_json = args.debug, getattr(args, "json", False)
            is_unit = args.verb == "boot"
            report.as_lines = getattr(args, "json_lines", False)
            with progress.heard_by(report.event) if report.as_lines else nullcontext():
                _run_verb(args)
        except SystemExit as end:
            if end.code:
                raise
        finally:
            _on_signals(signal.SIG_DFL)  # nothing is left to clean up
        _check_output(output)
    except (Error, OSError) as error:
        log.causes(error)
        report.failure(explain(error), as_json=as_json)
        return 1
    except _Stopped as stopped:
        _on_signals(signal.SIG_DFL)
        log.causes(stopped)
        if not is_unit:  # a shutdown or `cancel` has stopped that, and it starts again by itself
            report.failure(interrupted(), as_json=as_json)
        signal.raise_signal(stopped.args[0])
    gc.freeze()  # spares the search for cycles at exit
    return 0
