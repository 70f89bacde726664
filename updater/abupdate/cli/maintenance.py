"""The verbs for a device's data, its /etc and the soundness of its card."""

from argparse import Namespace
from typing import Any

from abupdate import process
from abupdate.cli import report
from abupdate.cli.device import attached, finish
from abupdate.errors import Error
from abupdate.progress import format_size


def data(args: Namespace) -> None:
    from abupdate.device.userdata import saved

    with attached(args, write=bool(args.delete)) as device:
        device.data.require()
        store = device.data.records
        if args.delete:
            saved.delete(store, args.delete)
            values, lines = {"deleted": args.delete}, [f"Deleted {name}." for name in args.delete]
            report.result({"result": "done", **values}, lines, as_json=args.json)
        elif args.path is not None:
            path = saved.named(store, args.path).describe(store)["path"]
            report.result({"path": path}, [path], as_json=args.json)
        else:
            items = [{**item.describe(store), "size": item.size()} for item in saved.items(store)]
            lines = [f"{i['name']:12} {format_size(i['size']):>9}  {report.saved_folders(i)}" for i in items]
            report.result({"items": items}, lines or ["Nothing is set aside."], as_json=args.json)


def etc(args: Namespace) -> None:
    from abupdate.device.etc.changes import Etc

    with attached(args, write=bool(args.drop)) as device:
        if not device.boot:
            device.data.require()
        if args.drop:
            dropped = Etc(device).drop(args.drop)
            lines = [f"{path} follows the release again." for path in dropped]
            report.result({"result": "done", "dropped": dropped}, lines, as_json=args.json)
            return
        changes = list(Etc(device).changes())
    hiding = " (hides a change in the release)"
    lines = [f"{change:8} {path}{hiding if hides else ''}" for path, change, hides in changes]
    values = {"changes": [change._asdict() for change in changes]}
    report.result(values, lines or ["/etc has no local changes."], as_json=args.json)


def factory_reset(args: Namespace) -> None:
    from abupdate.device.lifecycle import reset

    if not args.yes and not args.cancel:
        with attached(args, write=False):
            pass  # a mistake is reported before the question, and no lock is held during it
        report.confirm(
            "a factory reset", "This deletes all of /var, /home and /root, and the changes to /etc. Go on?"
        )
    with attached(args, write=True) as device:
        outcome = reset.cancel(device) if args.cancel else reset.request(device)
    finish(args, outcome)


def verify(args: Namespace) -> None:
    from abupdate.device.install import verify

    process.lower_priority()
    with attached(args, write=args.repair is not None) as device:
        if args.repair is not None:
            from abupdate.fleet import by_hand

            outcome = by_hand.repair(device, args.repair)
        else:
            try:
                outcome = verify.require_intact(device, verify.named(device, args.version))
            except Error as error:
                if not args.json:
                    report.result({}, map(_finding_text, error.details.get("damaged", ())), as_json=False)
                raise
    finish(args, outcome)


def _finding_text(finding: dict[str, Any]) -> str:
    where = f" on the {finding['where']} partition" if finding["where"] in ("boot", "firmware") else ""
    return f"{finding['path']}{where}: {', '.join(finding['what'])}"
