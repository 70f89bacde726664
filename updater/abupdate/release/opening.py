"""Choosing how to read a bundle, and turning from a delta to its full bundle."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from abupdate import progress
from abupdate.errors import Code, Error, Outage, explain
from abupdate.release import full
from abupdate.release.bundle import Bundle, open_bundle
from abupdate.release.reader import Base, BundleReader, Unfit

PATCHES = ("patches-1", "patches-2")  # the codecs of deltas; each extends the one before

_Result = TypeVar("_Result")


def reader_of(bundle: Bundle, base: Base | None = None) -> BundleReader:
    lacking = set(bundle.header.needs) - {full.CODEC, *PATCHES}
    if not lacking and not bundle.header.base:
        return full.Full(bundle, base)
    if not lacking:
        try:
            # Only now, since NumPy takes a while to load.
            from abupdate.release.delta import Delta
        except ImportError as error:
            lacking = {f"the Python package {error.name}"}
        else:
            return Delta(bundle, base)
    raise Unfit(
        f"the bundle needs {', '.join(sorted(lacking))}, which this abupdate lacks",
        hint="Use the release's full bundle, or a newer abupdate.",
    )


def or_full(bundle: Bundle, attempt: Callable[[Bundle], _Result]) -> _Result:
    """If a delta turns out unfit, tries the full bundle beside it. No other failure leads there."""
    try:
        return attempt(bundle)
    except Unfit as error:
        if not bundle.header.base:
            raise
        unfit, name = error, bundle.header.base.full
    with ExitStack() as stack:
        try:
            whole = stack.enter_context(open_bundle(bundle.source.beside(name), bundle.trusted, bundle.link))
            if whole.header.id != bundle.header.id or whole.header.base:
                raise Error("it is another bundle", code=Code.BAD_BUNDLE)
        except Outage:
            raise
        except (Error, OSError) as error:
            hint = f"Use the full bundle of release {bundle.header.version}."
            raise Unfit(
                str(unfit), hint=f"{hint} Looking for {name} beside the delta: {explain(error)}"
            ) from None
        progress.warn(f"{unfit}; taking {whole.source.name}")
        bundle.source.close()
        return attempt(whole)
