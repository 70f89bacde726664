"""Standard output and error that never raise. A command finishes its job whether or not anyone listens."""

import io
import os
import sys
from typing import Any, TextIO


class Output(io.FileIO):
    problem: OSError | None = None  # after one, all output is dropped

    def write(self, data: Any, /) -> int:
        while not self.problem:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                import select

                select.select([], [self], [])
            except OSError as error:
                self.problem = error
        return len(data)


def _text(output: Output, old: TextIO | None) -> TextIO:
    encoding = old.encoding if old else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(output), encoding, "backslashreplace", line_buffering=True)


def guard() -> Output:
    """Returns what lies under standard output."""
    # A closed descriptor's number would go to the next file that is opened, and so would the output.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    output, errors = (Output(fd, "w", closefd=False) for fd in (1, 2))
    sys.stdout, sys.stderr = _text(output, sys.stdout), _text(errors, sys.stderr)
    return output
