"""`abupdate provision`: one card, from options or from a row of a sheet."""

import time
from dataclasses import dataclass
from pathlib import Path

from abupdate import parsing
from abupdate.device.setup import form as forms
from abupdate.device.setup import report_login
from abupdate.device.setup.secrets import Secret
from abupdate.errors import Code, Error
from abupdate.factory import backup_keys
from abupdate.factory import sheet as sheets
from abupdate.factory.card import Card
from abupdate.factory.ledger import Ledger, ledger_of
from abupdate.factory.order import Order, check_distinct
from abupdate.service.access import Access


@dataclass(frozen=True, kw_only=True)
class Request:
    disk: Path
    setup: Path | None  # a setup.txt, with what the cards have in common
    settings: list[tuple[str, str]]
    files: list[tuple[str, Path]]  # the place on the card, and the file to put there
    sheet: Path | None
    row: str | None
    report_login: Path | None = None  # a file, since a command line is no place for a secret
    replace: str | None = None  # the ID of the device whose card this one replaces
    backup_keys: Path | None = None


def _check(request: Request) -> None:
    if request.row and not request.sheet:
        raise Error("--row needs --csv", code=Code.INVALID_ARGUMENT)
    if request.replace is not None and (request.row or "DeviceID" in dict(request.settings)):
        raise Error(
            "--replace names the device, so it takes neither --id nor --row", code=Code.INVALID_ARGUMENT
        )
    if request.sheet and "DeviceID" in dict(request.settings):
        hint = "To choose a row, use --row."
        raise Error("with --csv, the sheet names the device", hint=hint, code=Code.INVALID_ARGUMENT)
    # The build leaves a block map beside its image.
    if (disk := request.disk.resolve()).is_file() and disk.with_name(f"{disk.name}.bmap").exists():
        raise Error(
            f"{request.disk} is the image for all cards, and each would get this one's keys and secrets",
            hint=f"Provision a flashed card, or a copy: cp --sparse=always {request.disk} card.img",
            code=Code.INVALID_ARGUMENT,
        )


def _settings_in(path: Path) -> list[tuple[str, str]]:
    settings: list[tuple[str, str]] = []
    for number, name, value in forms.entries(parsing.all_lines(path.read_bytes(), path)):
        if not name:
            raise Error(f"{path}, line {number}: {forms.SYNTAX}", code=Code.INVALID_ARGUMENT)
        if name != "SSHKey" and name in dict(settings):
            raise Error(f"{path}, line {number}: {name} must be given only once", code=Code.INVALID_ARGUMENT)
        settings.append((name, value))
    return settings


def _secrets_in(files: list[tuple[str, Path]]) -> list[Secret]:
    secrets = [Secret.at(place, path.read_bytes()) for place, path in files]
    paths = [secret.path for secret in secrets]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise Error(f"--file names {twice} twice", hint="Give each its own path.", code=Code.INVALID_ARGUMENT)
    return secrets


def orders(request: Request) -> list[Order]:
    """One for every row, so that a mistake shows at the first card and not at the last."""
    settings = [*(_settings_in(request.setup) if request.setup else []), *request.settings]
    settings += [("DeviceID", request.replace)] if request.replace is not None and not request.sheet else []
    if path := request.report_login:
        login = report_login.in_lines(parsing.all_lines(path.read_bytes(), path), path)
        settings.append(("ReportLogin", str(login)))
    secrets = _secrets_in(request.files)
    if not request.sheet:
        return [Order.of(settings, secrets, str(request.setup or "the options"))]
    found = [
        Order.of([*settings, *row.settings], [*secrets, *row.secrets()], row.place)
        for row in sheets.read(request.sheet).values()
    ]
    check_distinct(found)
    return found


def _already(device_id: str) -> Error:
    """It would keep the secrets and the SSH keys of the device that it was."""
    hint = "To use it for another device, flash it anew."
    return Error(f"this card is {device_id} already", hint=hint, code=Code.ALREADY_EXISTS)


def _choose(offered: list[Order], ledger: Ledger, card: Card, wanted: str | None, *, replaces: bool) -> Order:
    """A card that has been given a row keeps it, so that running the command again finishes the job."""
    rows = {order.form.device_id: order for order in offered}
    own = next((device_id for device_id, number in ledger.cards.items() if number == card.number), None)
    free = next((device_id for device_id in rows if device_id not in ledger.cards), None)
    name = wanted or own or free
    if (had := own or card.device_id) and (not own or had != name):
        raise _already(had)
    if not name:
        raise Error("every row has been given to a card", hint="Add more rows.", code=Code.NOT_FOUND)
    if name not in rows:
        raise Error(f"no row has the DeviceID {name!r}", hint="Check the sheet.", code=Code.NOT_FOUND)
    if replaces and name not in ledger.cards:
        hint = "Check the ID. For its first card, use --row."
        raise Error(f"{ledger.path} has no card for {name}", hint=hint, code=Code.NOT_FOUND)
    if name in ledger.cards and name != own and not replaces:
        hint = f"If that card is lost for good, use --replace {name}."
        raise Error(f"{name} has been given to another card", hint=hint, code=Code.ALREADY_EXISTS)
    if not own and not replaces:
        ledger.check_is_free(name, rows[name].form.hostname)
    return rows[name]


def _keys_of(request: Request) -> Path:
    return request.backup_keys or (request.sheet.parent if request.sheet else Path()) / backup_keys.FOLDER


def _record(order: Order, card: Card, request: Request) -> dict[str, str]:
    card.check(order)
    keys = _keys_of(request)
    if request.replace and card.takes_backups:
        backup_keys.load(keys, request.replace)
    elif request.replace and backup_keys.path_of(keys, request.replace).exists():
        hint = "Flash an image whose release has the profile backup."
        raise Error(
            f"{request.replace} has backups, and this card cannot restore them",
            hint=hint,
            code=Code.INCOMPATIBLE,
        )
    named = card.name()
    device_id = order.form.device_id or card.device_id or named["machine_id"]
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    record = {"device_id": device_id, "hostname": order.form.hostname, **named, "time": now}
    if card.takes_backups:
        backup_keys.ensure(keys, device_id, card.backup_password)
        record["backup_key"] = str(backup_keys.path_of(keys, device_id))
    return record | ({"replaces": device_id} if request.replace else {})


def provision(request: Request) -> dict[str, str]:
    """Returns the record for the maker's books. It holds no secret."""
    _check(request)
    offered = orders(request)
    with Access(request.disk).locked("provision") as device:
        card = Card(device)
        if request.sheet:
            with ledger_of(request.sheet) as ledger:
                wanted, replaces = request.replace or request.row, request.replace is not None
                record = _record(
                    order := _choose(offered, ledger, card, wanted, replaces=replaces), card, request
                )
                # Before the card has anything of its row, so that no interruption leaves a row on two cards.
                if ledger.cards.get(record["device_id"]) != record["card"]:
                    ledger.add(record)
        else:
            [order] = offered
            if card.device_id and order.form.device_id not in ("", card.device_id):
                raise _already(card.device_id)
            record = _record(order, card, request)
        if card.takes_backups:
            password = backup_keys.load(_keys_of(request), record["device_id"])
            card.prepare_backups(password, restore=bool(request.replace))
        card.write(order)
    return record
