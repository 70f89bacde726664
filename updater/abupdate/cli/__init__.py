"""The command line. A verb's code is imported when it runs, so that each starts quickly."""

import gc
import os


def main(argv: list[str] | None = None) -> int:
    gc.set_threshold(100_000)  # a listing is many small objects, and none of them is garbage
    # Nothing is imported before this point, since loading takes long enough for someone to press Ctrl-C.
    try:
        from abupdate.cli.dispatch import dispatch

        return dispatch(argv)
    except KeyboardInterrupt:
        _say(b"abupdate: interrupted\n")
        return 130
    except MemoryError:
        _say(b"abupdate: out of memory\n")
        return 1


def _say(line: bytes) -> None:
    try:
        os.write(2, line)
    except OSError:
        return
