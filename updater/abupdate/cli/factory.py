"""The verb that prepares a card, on a workstation."""

from argparse import Namespace

from abupdate.cli import report


def provision(args: Namespace) -> None:
    from abupdate.factory.provision import Request, provision

    named = {"DeviceID": args.id, "Hostname": args.hostname}
    settings = [(name, value) for name, value in named.items() if value is not None]
    record = provision(
        Request(
            disk=args.disk,
            setup=args.setup,
            settings=settings,
            files=args.file,
            sheet=args.csv,
            row=args.row,
            report_login=args.report_login,
            replace=args.replace,
            backup_keys=args.backup_keys,
        )
    )
    rows = [
        ("Device ID", record["device_id"]),
        ("Host name", record["hostname"] or None),
        ("Release", record["release"]),
        ("Machine ID", record["machine_id"]),
        ("Host key", record["ssh_host_key"]),
        ("", record["ssh_fingerprint"]),
        (
            "Backups",
            f"only {record['backup_key']} opens them; keep a copy" if "backup_key" in record else None,
        ),
    ]
    report.result({"result": "done", **record}, report.table(rows), as_json=args.json)
