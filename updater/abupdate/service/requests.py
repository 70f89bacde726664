"""Answering the maker's requests. That has a unit of its own, so no update waits for it."""

import base64
from collections.abc import Sequence
from typing import Any

from abupdate import progress
from abupdate.device.record import history, trust
from abupdate.device.record.state import Answer
from abupdate.device.record.this_boot import Condition, housekeeping
from abupdate.device.setup import identity, permissions, report_login, secrets
from abupdate.device.setup.permissions import Permission
from abupdate.errors import Code, Error, explain, printable
from abupdate.release import request as formats
from abupdate.release.request import Kind, Request, Tunnel
from abupdate.service import locks, policy, report, server, support, tunnel
from abupdate.service.access import Access, Attached
from abupdate.service.redaction import Redactor
from abupdate.signing import keys
from abupdate.sources.requests import FETCHED

_ATTEMPTS, _PAUSE = 3, 10  # at reaching the channel with new secrets, and the seconds between them
_MOST_ANSWERS = 8


class _Refused(Error):
    code = Code.NOT_ALLOWED


def _send_logs(device: Attached, request: Request, key: keys.PrivateKey) -> str:
    if not device.config.report_to:
        raise _Refused("it has no ReportTo=, where the answer would go")
    name = formats.answer_name(request.device, request.signer)
    report.store(device, name, formats.encode_answer(request, support.archive(device), key))
    return ""


def _restart(device: Attached, units: Sequence[str]) -> str:
    """Returns why the health checks fail after that."""
    boot, systemd = device.access.boot, device.access.systemd
    if boot.has(Condition.HELD_BACK):
        return "the application waits for a backup"
    stopping, starting = systemd.survey(units)
    systemd.rewind_checks()
    systemd.stop(stopping)
    verdict = systemd.await_checks(device.config.health_deadline, boot.check_note, lambda: None, starting)
    return verdict.reason if verdict else ""


def _try_secrets(device: Attached, units: Sequence[str], *, has_login: bool) -> None:
    """A device that was unhealthy before may need more than one secret, so its checks take none back."""
    access, was_healthy = device.access, device.access.boot.health == "passed"
    if (sick := _restart(device, units)) and was_healthy:
        raise Error(sick, code=Code.UNHEALTHY)
    for attempt in range(1, _ATTEMPTS + 1):
        if not (why := server.connection_error(device)):
            break
        if attempt == _ATTEMPTS:
            raise Error(why, code=Code.UNREACHABLE)
        access.systemd.sleep(_PAUSE)
    if has_login and device.config.report_to:
        report.send(access)
    if not sick:
        access.boot.mark_recovered()


def _replace_secrets(device: Attached, content: dict[str, Any], allowed: list[Permission]) -> str:
    places = {str(one.secret.path): (one.secret, one.units) for one in allowed if one.secret}
    if others := sorted(content["files"].keys() - places.keys()):
        raise _Refused(f"that key may not write {others[0][:100]}")
    new = [places[path][0]._replace(data=base64.b64decode(data)) for path, data in content["files"].items()]
    units, state = (
        sorted({unit for path in content["files"] for unit in places[path][1]}),
        device.state_folder,
    )
    if not device.state_is_persistent:
        raise Error("the state partition cannot be used", code=Code.STATE_UNAVAILABLE)
    # No live trial is to be judged with secrets that are on trial themselves.
    with locks.for_supervisor(device.access.boot).taken(wait=True):
        try:
            secrets.replace(state, new, device.path("/etc/passwd"))
            _try_secrets(device, units, has_login=report_login.FILE in content["files"])
        except (Error, OSError) as error:
            secrets.undo(state)
            _restart(device, units)
            raise Error(
                f"the old secrets are back, since {explain(error)}", code=explain(error).code
            ) from None
        secrets.keep(state)
    return ", ".join(content["files"])


def _open_tunnel(device: Attached, request: Request, content: dict[str, Any]) -> str:
    if not (wanted := Tunnel(**content)).is_valid():
        raise ValueError
    tunnel.open_to(device.access.boot, device.access.systemd, wanted, keys.fingerprint(request.signer))
    return f"to {wanted.host}, for {wanted.seconds} s"


def _carry_out(device: Attached, request: Request, allowed: list[Permission], key: keys.PrivateKey) -> str:
    if not (allowed := [one for one in allowed if one.kind == request.kind]):
        raise _Refused("the release does not let that key ask for that")
    try:
        content = request.content(key)
        if request.kind == Kind.LOGS:
            return _send_logs(device, request, key)
        if request.kind == Kind.SECRET:
            return _replace_secrets(device, content, allowed)
        return _open_tunnel(device, request, content)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _Refused("its content is damaged") from None


def _note(device: Attached, request: Request, answer: Answer, *, is_final: bool) -> None:
    others = [other for other in device.state.answers if other.id != answer.id]
    device.state.answers = [*others, answer][-_MOST_ANSWERS:]
    if is_final:
        text = f"{answer.kind}, by the key {keys.fingerprint(request.signer)}: {answer.result}"
        progress.say(text := text + (answer.message and f": {answer.message}"))
        history.record(device.state, history.Event.REQUEST, device.running, text)
    device.save_state()


def _answer(device: Attached, request: Request, key: keys.PrivateKey) -> bool:
    """Its counter is saved first, so nothing is done twice. Returns whether a known key has asked anew."""
    everyone = permissions.read(device.tree(device.running))
    allowed = permissions.of_key(everyone, request.signer, trust.current(device))
    with device.locked():
        state = device.state
        is_old = request.counter <= state.request_counters.get(request.signer.hex(), 0)
        if is_old or any(answer.id == request.id for answer in state.answers) or not device.remembers:
            return False
        if allowed:  # or anybody could fill the state with keys
            state.request_counters[request.signer.hex()] = request.counter
        _note(device, request, Answer(request.id, request.kind, "begun"), is_final=False)
    try:
        result, message = "done", _carry_out(device, request, allowed, key)
    except (Error, OSError) as error:
        result, message = "refused" if isinstance(error, _Refused) else "failed", str(explain(error))
    message = printable(Redactor(device).text(message))[:200]
    with device.locked():
        _note(device, request, Answer(request.id, request.kind, result, message), is_final=True)
    return bool(allowed)


def clean_up(access: Access) -> None:
    """After a run that was killed, or a power cut."""
    with access.writing("request", quietly=True) as device:
        if secrets.undo(device.state_folder):
            everyone = permissions.read(device.tree(device.running))
            if not access.systemd.is_heading_for("shutdown.target"):
                _restart(device, sorted({unit for one in everyone for unit in one.units}))
        if any(answer.result == "begun" for answer in device.state.answers):
            with device.locked():
                for answer in (answer for answer in device.state.answers if answer.result == "begun"):
                    answer.result, answer.message = "failed", "it was cut off"
                    text = (
                        f"{answer.kind}, by the key {answer.id.partition('-')[0]}: failed: {answer.message}"
                    )
                    history.record(device.state, history.Event.REQUEST, device.running, text)
                device.save_state()
            device.start_report()


def run(access: Access) -> None:
    """abupdate-requests.service. In a trial they wait, and the timer's first run after it comes back here."""
    boot = access.boot
    with housekeeping("answering requests"), access.writing("request", quietly=True) as device:
        clean_up(access)
        if boot.resets_on_failure or boot.health == "pending" or not (file := boot.folder / FETCHED).exists():
            return
        key, data = identity.host_key(device.state_folder, create=False), file.read_bytes()
        file.unlink()
        for request in formats.decode(data, keys.public_of(key)):
            if boot.resets_on_failure or boot.is_rebooting:
                boot.replace(FETCHED, data.decode())
                return
            if _answer(device, request, key):
                boot.expect_requests(policy.EXPECTING)
                access.systemd.schedule(policy.WHILE_EXPECTING, first=True)
            device.start_report()
