"""The verbs that make releases, on a workstation."""

import os
from argparse import Namespace
from pathlib import Path

from abupdate.cli import report
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release.bundle import open_bundle
from abupdate.signing import signers
from abupdate.signing.keys import public_of


def _refuse_overwriting(output: Path, inputs: list[Path], what: str) -> None:
    if any(output.resolve() == path.resolve() for path in inputs):
        raise Error(f"{output} is {what}", hint="Name another file to write.", code=Code.INVALID_ARGUMENT)


def bundle(args: Namespace) -> None:
    from abupdate.build import gate, traits
    from abupdate.build.project import versions
    from abupdate.build.steps import private_keys
    from abupdate.encode import pack

    keys, key_files = list(map(signers.load, args.key)), list(map(Path, args.key))
    for path in (args.output, *filter(os.path.exists, key_files)):
        if path.resolve().is_relative_to(args.tree.resolve()):
            raise Error(
                f"{path} lies inside the tree, and would be shipped with it",
                hint="Keep it elsewhere.",
                code=Code.INVALID_ARGUMENT,
            )
    _refuse_overwriting(args.output, key_files, "the key")
    release = pack.describe(args.tree, version=versions.check(args.version), compatible=args.compatible)
    with traits.in_tree(args.tree, release, list(map(public_of, keys))) as opened:
        found = gate.check_release(opened)
    gate.refuse(gate.signing(release.version, found, found.signers))
    private_keys.check(args.tree, opened.signers)
    release_id = pack.write_bundle(args.tree, release, args.output, keys)
    size = args.output.stat().st_size
    data = {"result": "done", "version": release.version, "id": release_id, "size": size}
    report.result(
        data, [f"Wrote {args.output}: release {release.version}, {format_size(size)}."], as_json=args.json
    )


def delta(args: Namespace) -> None:
    from abupdate.build import gate
    from abupdate.encode.costs import table
    from abupdate.encode.writer import write_delta

    keys, key_files = list(map(signers.load, args.key)), list(map(Path, args.key))
    _refuse_overwriting(args.output, key_files, "the key")
    _refuse_overwriting(args.output, [args.old, args.new], "one of the two bundles")
    gate.check_delta_signers(args.new, keys)
    header, costs, _ = write_delta(args.old, args.new, args.output, keys, codec=args.codec)
    assert header.base
    base, size = header.base.version, args.output.stat().st_size
    data = {"result": "done", "version": header.version, "id": header.id, "base": base, "size": size}
    line = f"Wrote {args.output}: release {header.version} as a delta from {base}, {format_size(size)}."
    data |= {"needs": header.needs, "costs": [cost._asdict() for cost in costs]}
    report.result(data, [line, *table(costs)], as_json=args.json)


def build(args: Namespace) -> None:
    from abupdate.build.mkosi import builder
    from abupdate.build.project import builds

    request = builder.Request(
        project=builder.project_in(Path.cwd()),
        version=args.version,
        compatible=args.compatible,
        output=args.output,
        strategy=args.strategy,
        profiles=args.profile,
        key=args.key,
        unsigned=args.unsigned,
        trust=args.trust,
        retire=args.retire,
        drop_profiles=args.drop_profile,
        drop_channel=args.drop_channel,
        extra_trees=args.extra_tree,
        sizes=dict(args.size),
        image=not args.no_image,
        refresh=args.refresh,
        locked=args.locked or bool(args.vendor),
        apt_sources=args.apt_sources,
        vendor=args.vendor,
        tag=args.from_git,
    )
    files = {name: str(path) for name, path in builder.build(request).items()}
    rows = [
        ({"sbom": "SBOM", "imager_manifest": "Imager"}.get(name, name.replace("_", " ").capitalize()), path)
        for name, path in files.items()
    ]
    with open_bundle(files["bundle"], None) as made:
        data: dict[str, object] = {"result": "done", "version": made.header.version, "id": made.header.id}
    base, switch = builds.switch_to(Path(files["bundle"]), request.project) or ("", None)
    data["live"] = switch and {"from": base, **switch.as_json()}
    rows += [("Update", f"from {base} {switch}")] if switch else []
    report.result({**data, **files}, report.table(rows), as_json=args.json)


def _project() -> Path:
    from abupdate.build.mkosi import builder

    if not (project := builder.project_in(Path.cwd())):
        raise Error("there is no project here", hint="Run this beside a mkosi.conf.", code=Code.BAD_PROJECT)
    return project


def baseline(args: Namespace) -> None:
    from abupdate.build.baseline import make

    image, origin, version = make(
        _project(), image=args.image, channel=args.channel, apt_sources=args.apt_sources
    )
    what = {
        "shipped": "the shipped image",
        "published": f"the published release {version}",
        "built": f"release {version} itself, under a lower version, since no older one is published",
    }
    data = {"result": "done", "image": str(image), "origin": origin, "version": version}
    report.result(data, [f"Tests start from {what[origin]}: {image}"], as_json=args.json)


def vendor(args: Namespace) -> None:
    import tempfile

    from abupdate.build.mkosi import builder

    project = _project()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as output:
        options = {"compatible": args.compatible, "profiles": args.profile, "apt_sources": args.apt_sources}
        builder.build(
            builder.Request(
                project=project,
                output=Path(output),
                image=False,
                locked=True,
                save_inputs=args.folder,
                **options,
            )
        )
    size = sum(path.stat().st_size for path in args.folder.rglob("*") if path.is_file())
    line = f"Saved {format_size(size)}. To build from it: sudo abupdate build --vendor {args.folder}"
    report.result({"result": "done", "size": size}, [line], as_json=args.json)


def init(args: Namespace) -> None:
    from abupdate.build.starter import write_project

    files = [str(path) for path in write_project(args.folder, args.template)]
    lines = [
        *(f"Wrote {name}" for name in files),
        f"In {args.folder}, run: sudo abupdate build --version 1.0",
    ]
    report.result({"result": "done", "files": files}, lines, as_json=args.json)
