"""`abupdate provision`: one card, from options or from a row of a sheet."""

import time
from dataclasses import dataclass
from pathlib import Path

from abupdate import parsing
from abupdate.build.factory import sheet as sheets
from abupdate.build.factory.card import Card
from abupdate.build.factory.order import Order, Secret
from abupdate.build.factory.sheet import Ledger, Row
from abupdate.device import attach
from abupdate.device.setup import form as forms
from abupdate.errors import Code, Error


@dataclass(frozen=True, kw_only=True)
class Request:
    disk: Path
    setup: Path | None  # a setup.txt, with what the cards have in common
    settings: list[tuple[str, str]]
    files: list[tuple[str, Path]]  # the place on the card, and the file to put there
    sheet: Path | None
    row: str | None


def _common(request: Request) -> tuple[list[tuple[str, str]], list[Secret]]:
    settings = []
    for number, name, value in forms.entries(
        parsing.all_lines(request.setup.read_bytes(), request.setup) if request.setup else []
    ):
        if not name:
            raise Error(f"{request.setup}, line {number}: {forms.SYNTAX}", code=Code.INVALID_ARGUMENT)
        settings.append((name, value))
    return [*settings, *request.settings], [
        Secret.at(place, path.read_bytes()) for place, path in request.files
    ]


def _choose(rows: dict[str, Row], ledger: Ledger, card: Card, wanted: str | None) -> Row:
    """A card that has been given a row keeps it, so that running the command again finishes the job."""
    own = next((device_id for device_id, number in ledger.cards.items() if number == card.number), None)
    free = next((device_id for device_id in rows if device_id not in ledger.cards), None)
    name = wanted or own or free
    if (had := own or card.device_id) and (not own or had != name):
        raise Error(
            f"this card is {had} already",
            hint="To use it for another device, flash it anew.",
            code=Code.ALREADY_EXISTS,
        )
    if not name:
        raise Error("every row has been given to a card", hint="Add more rows.", code=Code.NOT_FOUND)
    if name not in rows:
        raise Error(f"no row has the DeviceID {name!r}", hint="Check the sheet.", code=Code.NOT_FOUND)
    if name in ledger.cards and name != own:
        hint = f"If that card is lost for good, delete its line in {ledger.path}."
        raise Error(f"{name} has been given to another card", hint=hint, code=Code.ALREADY_EXISTS)
    return rows[name]


def _record(order: Order, card: Card) -> dict[str, str]:
    named = card.name()
    device_id = order.form.device_id or card.device_id or named["machine_id"]
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"device_id": device_id, "hostname": order.form.hostname, **named, "time": now}


def provision(request: Request) -> dict[str, str]:
    """Returns the record for the maker's books. It holds no secret."""
    if request.row and not request.sheet:
        raise Error("--row needs --csv", code=Code.INVALID_ARGUMENT)
    settings, secrets = _common(request)
    rows = sheets.read(request.sheet) if request.sheet else {}
    # Every row, so that a mistake shows at the first card and not at the last.
    orders = {
        name: Order.of([*settings, *row.settings], [*secrets, *row.secrets()], row.place)
        for name, row in rows.items()
    }
    order = None if rows else Order.of(settings, secrets, str(request.setup or "the options"))
    with attach.disk(request.disk, write=True) as device:
        card = Card(device)
        if order:
            card.check(order)
            record = _record(order, card)
        else:
            assert request.sheet
            with sheets.ledger_of(request.sheet) as ledger:
                card.check(order := orders[_choose(rows, ledger, card, request.row).device_id])
                _enter(ledger, record := _record(order, card))
        card.write(order)
    return record


def _enter(ledger: Ledger, record: dict[str, str]) -> None:
    """Before the card has anything of its row, so that no interruption leaves a row on two cards."""
    if record["device_id"] in ledger.cards:
        return
    if twin := next(
        (other for other in ledger.records if other.get("machine_id") == record["machine_id"]), None
    ):
        raise Error(
            f"this card has the machine ID of {twin['device_id']}, so both are copies of one that had booted",
            hint="Flash the built image.",
            code=Code.ALREADY_EXISTS,
        )
    ledger.add(record)
