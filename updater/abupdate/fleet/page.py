"""The fleet as one page that needs no other file, and can reach none."""

import base64
import hashlib
import json
from collections.abc import Iterator
from string import Template

from abupdate.fleet.exports import FILES, record, summary
from abupdate.fleet.overview import Overview, stages_of
from abupdate.fleet.states import State


def _data(value: object) -> str:
    """Without a <, nothing can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def as_page(fleet: Overview, now: float) -> Iterator[str]:
    html, style, script = ((FILES / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; "
    policy += "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    start, end = html.split("$data")
    yield Template(start).substitute(policy=policy, style=style)

    whole = summary(fleet, now) | {"order": list(State), "versions": list(fleet.releases)}
    # By their positions, since two cards may have one ID.
    positions = {id(device): at for at, device in enumerate(fleet.devices)}
    for shown, failure in zip(whole["failures"], fleet.failures, strict=True):
        shown["devices"] = [positions[id(device)] for device in failure.devices]
    yield f'{{"fleet":{_data(whole)},"devices":['
    for at, device in enumerate(fleet.devices):
        values = {name: value for name, value in record(device).items() if value}
        values["stages"] = list(stages_of(device, fleet.versions).items()) if device.counts else []
        yield f"{',' if at else ''}\n{_data(values)}"
    yield "]}" + Template(end).substitute(script=script)
