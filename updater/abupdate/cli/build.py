"""The verbs that make releases, on a workstation."""

from argparse import Namespace

from abupdate.cli import report
from abupdate.errors import Error
from abupdate.progress import amount
from abupdate.release import keys


def bundle(args: Namespace) -> None:
    from abupdate.build import pack

    signers = [keys.load_private(path) for path in args.key]
    for path in (args.output, *args.key):
        if path.resolve().is_relative_to(args.tree.resolve()):
            raise Error(
                f"{path} lies inside the tree, and would be shipped with it", hint="Keep it elsewhere."
            )
    if any(args.output.resolve() == path.resolve() for path in args.key):
        raise Error(f"{args.output} is the key", hint="Name another file to write.")
    release = pack.describe(args.tree, version=args.version, compatible=args.compatible)
    release_id = pack.write_bundle(args.tree, release, args.output, signers)
    size = args.output.stat().st_size
    data = {"result": "done", "version": release.version, "id": release_id, "size": size}
    report.result(
        data, [f"Wrote {args.output}: release {release.version}, {amount(size)}."], as_json=args.json
    )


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
