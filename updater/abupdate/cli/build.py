"""The verbs that make releases, on a workstation."""

from argparse import Namespace
from pathlib import Path

from abupdate.cli import report
from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import keys


def _spare(output: Path, inputs: list[Path], what: str) -> None:
    if any(output.resolve() == path.resolve() for path in inputs):
        raise Error(f"{output} is {what}", hint="Name another file to write.")


def bundle(args: Namespace) -> None:
    from abupdate.build import pack

    signers = [keys.load_private(path) for path in args.key]
    for path in (args.output, *args.key):
        if path.resolve().is_relative_to(args.tree.resolve()):
            raise Error(
                f"{path} lies inside the tree, and would be shipped with it", hint="Keep it elsewhere."
            )
    _spare(args.output, args.key, "the key")
    release = pack.describe(args.tree, version=args.version, compatible=args.compatible)
    release_id = pack.write_bundle(args.tree, release, args.output, signers)
    size = args.output.stat().st_size
    data = {"result": "done", "version": release.version, "id": release_id, "size": size}
    report.result(
        data, [f"Wrote {args.output}: release {release.version}, {amount(size)}."], as_json=args.json
    )


def delta(args: Namespace) -> None:
    from abupdate.build.delta import write_delta

    signers = [keys.load_private(path) for path in args.key]
    _spare(args.output, args.key, "the key")
    _spare(args.output, [args.old, args.new], "one of the two bundles")
    header = write_delta(args.old, args.new, args.output, signers)
    assert header.base
    base, size = header.base.version, args.output.stat().st_size
    data = {"result": "done", "version": header.version, "id": header.id, "base": base, "size": size}
    line = f"Wrote {args.output}: release {header.version} as a delta from {base}, {amount(size)}."
    report.result(data, [line], as_json=args.json)


def build(args: Namespace) -> None:
    from abupdate.build import mkosi

    request = mkosi.Request(
        version=args.version,
        compatible=args.compatible,
        output=args.output,
        strategy=args.strategy,
        profiles=args.profile,
        key=args.key,
        extra_trees=args.extra_tree,
        sizes=dict(args.size),
        image=not args.no_image,
        refresh=args.refresh,
        apt_sources=args.apt_sources,
    )
    files = {name: str(path) for name, path in mkosi.build(request).items()}
    rows = [(name.replace("_", " ").capitalize(), path) for name, path in files.items()]
    report.result({"result": "done", "version": args.version, **files}, report.table(rows), as_json=args.json)
