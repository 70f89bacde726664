"""The verb that brings a project's changes to a device, from a workstation."""

from argparse import Namespace
from pathlib import Path

from abupdate import progress
from abupdate.cli import report
from abupdate.errors import Code, Error, printable
from abupdate.remote.ssh import Ssh

_VERDICTS = {
    "done": "is committed",
    "healthy": "has passed its health checks, and waits for 'abupdate commit'",
    "nothing-to-do": "is running already",
}


def push(args: Namespace) -> None:
    if not ((project := Path.cwd()) / "mkosi.conf").is_file():
        raise Error("there is no project here", hint="Run it in the project's folder.", code=Code.NOT_FOUND)
    if (args.restart or args.reload) if args.release else args.key:
        hint = "--key goes with --release, and --restart and --reload without it."
        raise Error("these options do not go together", hint=hint, code=Code.INVALID_ARGUMENT)
    (_release if args.release else _files)(args, project, Ssh(args.host, project, args.ssh_config))


def _release(args: Namespace, project: Path, device: Ssh) -> None:
    from abupdate.remote import release

    data = release.install(project, device, args.key)
    report.result(data, [f"Release {data['version']} {_VERDICTS[data['result']]}."], as_json=args.json)


def _files(args: Namespace, project: Path, device: Ssh) -> None:
    from abupdate.remote import push

    done = push.push(project, device, restart=args.restart, reload=args.reload)
    if names := done.needs_build:
        more = f" and {len(names) - 5} more" if names[5:] else ""
        progress.warn(
            printable(f"these changes need a real build, and were not pushed: {', '.join(names[:5])}{more}. ")
            + "Run 'sudo abupdate build', and then 'abupdate push --release'"
        )
    lines = [f"{'Pushed' if name in done.files else 'Restored'} {name}" for name in done.touched]
    lines = lines or [f"No file that can be pushed differs from release {done.version}."]
    if done.units:
        lines.append(f"Restarted or reloaded {', '.join(done.units)}.")
    elif done.touched:
        lines.append("No unit was restarted; name one with --restart.")
    data = {"result": "done" if done.touched else "nothing-to-do", "version": done.version}
    report.result(
        {**data, "files": done.files, "units": done.units, "needs_build": done.needs_build},
        lines,
        as_json=args.json,
    )
