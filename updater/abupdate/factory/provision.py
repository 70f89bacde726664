"""`abupdate provision`: one card, from options or from a row of a sheet."""

import time
from dataclasses import dataclass
from pathlib import Path

from abupdate import parsing
from abupdate.device.setup import form as forms
from abupdate.device.setup import report_login
from abupdate.errors import Code, Error
from abupdate.factory import sheet as sheets
from abupdate.factory.card import Card
from abupdate.factory.ledger import Ledger, ledger_of
from abupdate.factory.order import Order, Secret, check_distinct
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


def _check(request: Request) -> None:
    if request.row and not request.sheet:
        raise Error("--row needs --csv", code=Code.INVALID_ARGUMENT)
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


def _choose(offered: list[Order], ledger: Ledger, card: Card, wanted: str | None) -> Order:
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
    if name in ledger.cards and name != own:
        hint = f"If that card is lost for good, delete its line in {ledger.path}."
        raise Error(f"{name} has been given to another card", hint=hint, code=Code.ALREADY_EXISTS)
    if not own:
        ledger.check_is_free(name, rows[name].form.hostname)
    return rows[name]


def _record(order: Order, card: Card) -> dict[str, str]:
    named = card.name()
    device_id = order.form.device_id or card.device_id or named["machine_id"]
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"device_id": device_id, "hostname": order.form.hostname, **named, "time": now}


def provision(request: Request) -> dict[str, str]:
    """Returns the record for the maker's books. It holds no secret."""
    _check(request)
    offered = orders(request)
    with Access(request.disk).locked("provision") as device:
        card = Card(device)
        if request.sheet:
            with ledger_of(request.sheet) as ledger:
                card.check(order := _choose(offered, ledger, card, request.row))
                record = _record(order, card)
                # Before the card has anything of its row, so that no interruption leaves a row on two cards.
                if record["device_id"] not in ledger.cards:
                    ledger.add(record)
        else:
            [order] = offered
            if card.device_id and order.form.device_id not in ("", card.device_id):
                raise _already(card.device_id)
            card.check(order)
            record = _record(order, card)
        card.write(order)
    return record
