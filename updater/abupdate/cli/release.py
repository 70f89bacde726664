"""The verbs that work on keys and bundles, anywhere."""

from argparse import Namespace
from pathlib import Path

from abupdate import log
from abupdate.boot import boot_set
from abupdate.cli import report
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release import changes, envelope, live, opening
from abupdate.release.bundle import open_bundle
from abupdate.release.header import Header
from abupdate.release.manifest import Manifest
from abupdate.signing import keys, signers


def keygen(args: Namespace) -> None:
    fingerprint = keys.fingerprint(keys.public_of(keys.generate(args.key)))
    line = f"Wrote {args.key} (keep it secret) and {args.key}.pub. Fingerprint: {fingerprint}"
    report.result({"result": "done", "fingerprint": fingerprint}, [line], as_json=args.json)


def _full_bundle(path: Path, header: Header) -> Path:
    """A delta does not show what its release trusts."""
    if not header.base:
        return path
    for other in dict.fromkeys([path.with_name(header.base.full), *sorted(path.parent.glob("*.abu"))]):
        with log.ignoring(f"reading {other}"), open_bundle(str(other.absolute()), None) as bundle:
            if bundle.header.id == header.id and not bundle.header.base:
                return other
    raise Error(
        f"{path} is a delta, and cannot be checked without the full bundle of release {header.version}",
        hint=f"Put {header.base.full} beside it.",
        code=Code.NEEDS_FULL_BUNDLE,
    )


def sign(args: Namespace) -> None:
    from abupdate.build import gate, traits

    key = signers.load(args.key)
    fingerprint = keys.fingerprint(keys.public_of(key))
    with open_bundle(str(args.file.absolute()), None) as bundle:
        bundle.fetch(opening.reader_of(bundle).all_pieces())
    with traits.in_bundle(_full_bundle(args.file, bundle.header)) as release:
        gate.refuse(gate.signing(bundle.header.version, gate.check_release(release), [fingerprint]))
    envelope.add_signature(args.file, key)
    line = f"{args.file} is signed by {fingerprint}."
    report.result({"result": "done", "fingerprint": fingerprint}, [line], as_json=args.json)


def info(args: Namespace) -> None:
    trusted = set(map(keys.load_public, args.trust)) if args.trust else None
    with open_bundle(args.source, trusted) as bundle:
        header, reader = bundle.header, opening.reader_of(bundle)
        # A delta's manifest cannot be read without its base.
        release = None if header.base else reader.manifest
        if trusted or not bundle.source.remote:
            bundle.fetch(reader.all_pieces())
    signed_by = [keys.fingerprint(signer) for signer in bundle.signers]
    tree_size = sum(entry.size for entry in release.entries) if release else 0
    data = {
        "version": header.version,
        "compatible": header.compatible,
        "id": header.id,
        "base": header.base and header.base.version,
        "size": bundle.size,
        "tree_size": release and tree_size,
        "paths": release and len(release.entries),
        "signers": signed_by,
        "trusted": bool(trusted),
        "packages": release and release.packages,
        "development": release and release.development,
    }
    rows = [
        ("Version", header.version),
        ("Compatible", header.compatible),
        ("ID", header.id),
        ("Delta from", header.base and f"{header.base.version}; the full bundle is {header.base.full}"),
        ("Bundle", format_size(bundle.size)),
        (
            "Tree",
            release
            and f"{format_size(tree_size)}, {len(release.entries)} paths, {len(release.packages)} packages",
        ),
        ("Warning", "this is a development build; do not ship it" if data["development"] else None),
        ("Signed by", ", ".join(signed_by) or "nobody"),
        ("Trusted", "yes" if trusted else "not checked; use --trust KEY.pub"),
    ]
    report.result(data, report.table(rows), as_json=args.json)


def _manifest(source: str) -> Manifest:
    with open_bundle(source, None) as bundle:
        if bundle.header.base:
            raise Error(
                f"{bundle.source.name} is a delta",
                hint="Compare two full bundles.",
                code=Code.INVALID_ARGUMENT,
            )
        return opening.reader_of(bundle).manifest


def diff(args: Namespace) -> None:
    old, new = _manifest(args.old), _manifest(args.new)
    packages, files = list(changes.packages(old, new)), list(changes.files(old, new))
    switch = live.compare(old.lines(), new.lines())
    data = {
        "old": old.version,
        "new": new.version,
        "packages": [package._asdict() for package in packages],
        "files": [file._asdict() for file in files],
        "boot_set_changed": any(file.path.startswith(f"/{boot_set.FOLDER}/") for file in files),
        "live": switch.as_json(),
    }
    lines = [f"From release {old.version} to {new.version}", *[f"The update {switch}"] * switch.is_declared]
    lines.append(f"Packages that differ: {len(packages)}")
    for name, was, now in packages:
        change = "changed" if was and now else "added" if now else "removed"
        lines.append(f"  {change:8}{name} {' -> '.join(filter(None, (was, now)))}")
    if data["boot_set_changed"]:
        lines.append("The boot set differs, so a Pi tries the new one through its firmware")
    lines.append(f"Paths that differ: {len(files)}")
    for path, change, what in (listed := [file for file in files if file.what != ["time"]]):
        lines.append(f"  {change:8}{path}" + (f" ({', '.join(what)})" if what else ""))
    if files[len(listed) :]:
        lines.append(f"  and {len(files) - len(listed)} with only a new date")
    report.result(data, lines, as_json=args.json)


def extract(args: Namespace) -> None:
    from abupdate.release.extract import extract

    with open_bundle(args.source, set(map(keys.load_public, args.trust))) as bundle:
        extract(bundle, args.folder, base=args.base)
    version = bundle.header.version
    line = f"Extracted release {version} into {args.folder}."
    report.result({"result": "done", "version": version}, [line], as_json=args.json)
