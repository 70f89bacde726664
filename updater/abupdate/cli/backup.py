"""The verbs for a device's backups."""

from argparse import Namespace

from abupdate.cli import report
from abupdate.cli.device import access, finish
from abupdate.service import backup as backups


def backup(args: Namespace) -> None:
    if not args.list:
        finish(args, backups.now(access(args)))
        return
    found = backups.listed(access(args))
    lines = [
        f"{b['id'][:8]}  {b['time'][:16]}  release {b['version']}{'' if b['whole'] else ', incomplete'}"
        for b in found
    ]
    report.result({"backups": found}, lines or ["There is no backup yet."], as_json=args.json)


def restore(args: Namespace) -> None:
    asker = access(args)
    finish(args, backups.cancel_restore(asker) if args.cancel else backups.restore_now(asker, args.backup))
