"""The verb that keeps a channel, on a workstation."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from abupdate.cli import report
from abupdate.errors import Code, Error
from abupdate.progress import format_size
from abupdate.release.channel import Release
from abupdate.signing import keys, signers


def publish(args: Namespace) -> None:
    from abupdate.build import devkey
    from abupdate.build.publishing.channel import Channel, locked

    if not args.key and not devkey.PATH.exists():
        raise Error(
            "the index needs a signature",
            hint="Name a key that the devices trust, with --key.",
            code=Code.INVALID_ARGUMENT,
        )
    if not args.key:
        devkey.warn("this channel is signed with")
    signing = [signers.load(key) for key in args.key or [devkey.PATH]]
    trust = list(map(keys.load_public, args.trust))
    is_bundle = bool(args.release) and (args.release.lower().endswith(".abu") or Path(args.release).is_file())
    if not args.release and (args.origin or args.withdraw or (args.rollout, args.required) != (None, None)):
        raise Error(
            "no release is named",
            hint="Name a bundle, or a version that is published.",
            code=Code.INVALID_ARGUMENT,
        )
    if is_bundle and (args.origin or args.withdraw):
        raise Error(
            f"{args.release} is a bundle",
            hint="With --from and --withdraw, name the version.",
            code=Code.INVALID_ARGUMENT,
        )
    if is_bundle:
        Path(args.release).stat()
        args.to.mkdir(parents=True, exist_ok=True)

    with locked(args.to):
        channel = Channel(args.to, args.channel, signing, trust)
        if args.release:
            if is_bundle or args.origin:
                release = (
                    channel.add(Path(args.release))
                    if is_bundle
                    else channel.promote(args.release, args.origin)
                )
                channel.make_deltas(release, args.deltas)
            else:
                release = channel.named(args.release)
            release.withdrawn |= args.withdraw
            release.rollout = release.rollout if args.rollout is None else args.rollout
            release.required = release.required if args.required is None else args.required
        changed = channel.save()

    files = [*channel.added, *[channel.path.name] * changed]
    data = {"result": "done" if files else "nothing-to-do", "files": files, **asdict(channel.index)}
    lines = [f"Wrote {args.to / name}" for name in files] or ["Nothing has changed."]
    report.result(data, [*lines, *map(_row, reversed(channel.index.releases))], as_json=args.json)


def _row(release: Release) -> str:
    reach = "withdrawn" if release.withdrawn else f"{release.rollout:g}% of devices"
    deltas = ", ".join(format_size(delta.size) for delta in release.deltas) or "none"
    reach += ", required" * release.required
    return f"{release.version:12} {reach}; {format_size(release.size)}; deltas: {deltas}"
