"""The verbs for a device's data, its /etc and the soundness of its card."""

from argparse import Namespace
from typing import Any

from abupdate import durable
from abupdate.cli import report
from abupdate.cli.device import access, finish
from abupdate.errors import Error
from abupdate.progress import format_size
from abupdate.service import operations


def data(args: Namespace) -> None:
    if args.delete:
        operations.delete_saved_data(access(args), args.delete)
        lines = [f"Deleted {name}." for name in args.delete]
        report.result({"result": "done", "deleted": args.delete}, lines, as_json=args.json)
    elif args.path is not None:
        path = operations.saved_data_path(access(args), args.path)
        report.result({"path": path}, [path], as_json=args.json)
    else:
        items = operations.saved_data(access(args))
        lines = [f"{i['name']:12} {format_size(i['size']):>9}  {report.saved_folders(i)}" for i in items]
        report.result({"items": items}, lines or ["Nothing is set aside."], as_json=args.json)


def etc(args: Namespace) -> None:
    if args.drop:
        dropped = operations.drop_etc_changes(access(args), args.drop)
        lines = [f"{path} follows the release again." for path in dropped]
        report.result({"result": "done", "dropped": dropped}, lines, as_json=args.json)
        return
    changes, hiding = operations.etc_changes(access(args)), " (hides a change in the release)"
    lines = [f"{change:8} {path}{hiding if hides else ''}" for path, change, hides in changes]
    values = {"changes": [change._asdict() for change in changes]}
    report.result(values, lines or ["/etc has no local changes."], as_json=args.json)


def factory_reset(args: Namespace) -> None:
    asker, keep_setup = access(args), args.keep_setup
    if args.cancel:
        finish(args, operations.cancel_factory_reset(asker))
        return
    may_ask = keep_setup is None and not args.yes and report.can_ask()
    if may_ask and (found := operations.setup_of_unknown_origin(asker)):
        heading = "This card does not say whether the factory or an owner set these up:"
        keep_setup = not report.ask("\n  ".join([heading, *found]) + "\nRemove them?")

    def confirm() -> None:
        if not args.yes:
            setup = "" if keep_setup else " It also removes the owner's SSH keys and network settings."
            question = f"This deletes all of /var, /home and /root, and the changes to /etc.{setup} Go on?"
            report.confirm("a factory reset", question)

    finish(args, operations.factory_reset(asker, confirm, keep_setup=keep_setup))


def support(args: Namespace) -> None:
    durable.write(args.output, data := operations.support(access(args)), private=True)
    line = f"Wrote {args.output}, {format_size(len(data))}."
    report.result({"result": "done", "size": len(data)}, [line], as_json=args.json)


def verify(args: Namespace) -> None:
    if args.repair is not None:
        finish(args, operations.repair(access(args), args.repair))
        return
    try:
        finish(args, operations.verify(access(args), args.version))
    except Error as error:
        if not args.json:
            report.result({}, map(_finding_text, error.details.get("damaged", ())), as_json=False)
        raise


def _finding_text(finding: dict[str, Any]) -> str:
    where = f" on the {finding['where']} partition" if finding["where"] in ("boot", "firmware") else ""
    return f"{finding['path']}{where}: {', '.join(finding['what'])}"
