"""The verb that leaves requests for devices, on a workstation."""

import random
import re
import shlex
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from abupdate import durable, parsing, progress
from abupdate.cli import report
from abupdate.errors import Code, Error
from abupdate.fleet import place, requests
from abupdate.fleet.survey import Inputs
from abupdate.release.report import Answer
from abupdate.release.request import Kind, Request, Tunnel
from abupdate.signing import keys, signers, ssh

_PORTS = range(20000, 32768)  # below those that Linux gives to clients
_OPTIONS = {Kind.SECRET: ("file", "column"), Kind.SHELL: ("tunnel", "tunnel_key", "via", "command")}


def _mistake(message: str, hint: str = "") -> Error:
    return Error(message, hint=hint, code=Code.INVALID_ARGUMENT)


def _secrets(args: Namespace, names: list[str]) -> Iterator[dict[str, Any]]:
    if not args.file and not args.column:
        raise _mistake("there is no secret to send", "Add --file PATH=FILE, or --column PATH with --sheet.")
    if not all("=" in text for text in args.file):
        raise _mistake("--file takes a path and a file", "Write it as in app/token=token.txt.")
    files = [(where, Path(file)) for where, file in (text.split("=", 1) for text in args.file)]
    return requests.secrets_for(names, files, args.column, args.sheet)


def _tunnel(args: Namespace) -> Tunnel:
    match = re.fullmatch(r"([^@]+)@(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", args.tunnel)
    if not match or not args.tunnel_key:
        raise _mistake("a shell needs your SSH host", "Add --tunnel USER@HOST and --tunnel-key KEY.pub.")
    # A .pub file, or a line of ssh-keyscan's.
    text = "\n".join(parsing.all_lines(args.tunnel_key.read_bytes(), args.tunnel_key))
    if not (key := re.search(r"((?:ssh|ecdsa)-\S+)\s+(AAAA\S+)", text)):
        raise _mistake(
            f"{args.tunnel_key} has no public SSH key", "Copy the host's ssh_host_ed25519_key.pub."
        )
    address = match[1], match[2] or match[3], int(match[4] or 22)
    if not (tunnel := Tunnel(*address, f"{key[1]} {key[2]}", random.choice(_PORTS), args.lasts)).is_valid():
        raise _mistake("no such tunnel can be opened", "Check --tunnel, and give --for at most a day.")
    return tunnel


def _check(args: Namespace, names: list[str], key: keys.Signer) -> None:
    for kind, options in _OPTIONS.items():
        if args.kind != kind and (given := [option for option in options if getattr(args, option)]):
            raise _mistake(f"--{given[0].replace('_', '-')} belongs to a request for a {kind}")
    if args.kind == Kind.SHELL and names[1:]:
        raise _mistake("a shell is on one device")
    if (args.wait or args.kind == "fetch") and not args.reports:
        raise _mistake("the answers go where the reports do", "Add --reports PLACE.")
    if args.kind in (Kind.LOGS, "fetch"):
        place.check_is_outside(str(args.output.absolute()), args.to)
        if not isinstance(key, keys.PrivateKey):
            raise Error("a program can only sign, and the logs have to be decrypted", code=Code.BAD_KEY)


def _await(args: Namespace, left: Mapping[bytes, Request]) -> dict[bytes, Answer]:
    began, answers = time.monotonic(), dict[bytes, Answer]()
    while True:
        for device, heard in requests.hear(args.reports, args.to, left.keys() - answers.keys()).items():
            if (answer := heard.answer_to(left[device].id)) and answer.result != "begun":
                answers[device] = answer
        if len(answers) == len(left) or (waited := time.monotonic() - began) > args.wait:
            return answers
        time.sleep(min(60, 1 + waited / 30))


def _save_logs(args: Namespace, name: str, device: bytes, key: keys.Signer, request_id: str = "") -> str:
    assert isinstance(key, keys.PrivateKey)
    answered, data = requests.logs(args.reports, args.to, device, key)
    if request_id not in ("", answered):
        raise Error(f"an older answer lies in the place of {name}'s", hint="Ask again.", code=Code.BAD_ANSWER)
    args.output.mkdir(parents=True, exist_ok=True)
    durable.write(path := args.output / f"{name}.tar.gz", data, private=True)
    return str(path)


def _ssh(args: Namespace, tunnel: Tunnel, name: str) -> list[str]:
    config = ["-F", str(args.ssh_config)] if args.ssh_config else []
    return ["ssh", *config, "-J", args.via or tunnel.host, "-p", str(tunnel.listen), f"-oHostKeyAlias={name}"]


def _log_in(args: Namespace, tunnel: Tunnel, name: str, device: bytes) -> int:
    """Any device could listen on that port, so only this one's key will do."""
    with tempfile.NamedTemporaryFile("w") as known:
        print("device", ssh.public_line(device), file=known, flush=True)
        options = [f"-oUserKnownHostsFile={known.name}", "-oStrictHostKeyChecking=yes", "-oUpdateHostKeys=no"]
        command = [*_ssh(args, tunnel, "device"), *options, "root@localhost", *filter(None, [args.command])]
        return subprocess.run(command).returncode


def request(args: Namespace) -> None:
    names = list(dict.fromkeys(name.strip() for name in args.devices.split(",")))
    _check(args, names, key := signers.load(args.key))
    devices = requests.keys_of(Inputs.of(args).roll(), names)
    heard = requests.hear(args.reports, args.to, devices.values())
    rows: dict[str, dict[str, str]] = {name: {"state": "waiting", "message": ""} for name in names}
    tunnel = _tunnel(args) if args.kind == Kind.SHELL else None
    if args.kind == "cancel":
        counts = requests.cancel(args.to, keys.public_of(key), devices.values(), heard)
        rows = {name: {"state": "cancelled", "message": f"{counts[devices[name]]} waited"} for name in names}
    elif args.kind == "fetch":
        rows = {
            name: {"state": "done", "message": _save_logs(args, name, devices[name], key)} for name in names
        }
    else:
        same = [tunnel._asdict() if tunnel else {}] * len(names)
        contents = dict(
            zip(devices.values(), _secrets(args, names) if args.kind == Kind.SECRET else same, strict=True)
        )
        left = requests.leave(args.to, key, Kind(args.kind), contents, heard)
        for name, device in devices.items():
            rows[name]["message"] = requests.expectation(heard.get(device))
            if args.wait:
                progress.say(f"Waiting for {name}: {rows[name]['message']}")
        answers = _await(args, left) if args.wait else {}
        for name, answer in (
            (name, answers[device]) for name, device in devices.items() if device in answers
        ):
            rows[name] = {"state": answer.result, "message": answer.message}
            if args.kind == Kind.LOGS and answer.result == "done":
                rows[name]["message"] = _save_logs(args, name, devices[name], key, answer.id)
    _conclude(args, rows, tunnel)
    if tunnel and args.wait:
        raise SystemExit(_log_in(args, tunnel, names[0], devices[names[0]]))


def _conclude(args: Namespace, rows: dict[str, dict[str, str]], tunnel: Tunnel | None) -> None:
    lines = [": ".join(filter(None, (name, *row.values()))) for name, row in rows.items()]
    data = {"devices": [{"device_id": name, **row} for name, row in rows.items()]}
    if undone := [
        row["state"] for row in rows.values() if row["state"] not in ("done", "cancelled") and args.wait
    ]:
        report.result({}, [] if args.json else lines, as_json=False)
        waits = set(undone) == {"waiting"}
        hint = "It stays in place; 'abupdate fleet' shows what comes of it." if waits else ""
        message = f"the request is not done on {len(undone)} of {len(rows)} devices"
        raise Error(message, hint=hint, details=data, code=Code.TIMEOUT if waits else Code.REFUSED)
    if tunnel:
        command = shlex.join([*_ssh(args, tunnel, next(iter(rows))), "root@localhost"])
        progress.say(f"While the tunnel is open, this logs in: {command}")
    report.result({"result": "done", **data}, [] if tunnel and args.wait else lines, as_json=args.json)
