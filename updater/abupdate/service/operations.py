"""One function for each thing that can be asked of a device. Each imports what it needs, to start quickly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abupdate import log, process
from abupdate.device.record.outcome import Outcome, Result
from abupdate.device.record.this_boot import ThisBoot
from abupdate.errors import Code, Error, explain
from abupdate.service import locks
from abupdate.service.access import Access, Attached

if TYPE_CHECKING:
    from abupdate.device.etc.changes import Change
    from abupdate.release.source import Source
    from abupdate.service.policy import Request
    from abupdate.service.update import Step
    from abupdate.sources import source as sources

LONGEST_HOLD = 86400  # seconds. A hold must end even if the application has died.


def status(access: Access) -> dict[str, Any]:
    from abupdate.service.status import status

    with access.reading() as device:
        return status(device)


def support(access: Access) -> bytes:
    from abupdate.service.support import archive

    with access.reading() as device:
        return archive(device)


def history(access: Access) -> dict[str, Any]:
    with access.reading() as device:
        return {"history": list(map(asdict, device.state.history))}


def announce(device: Attached, outcome: Outcome) -> Outcome:
    """Ends an update, for the API's clients."""
    if device.boot:
        _end(device.boot, device.hold.operation, outcome.as_json())
    return outcome


def _end(boot: ThisBoot, operation: str, answer: Mapping[str, object]) -> None:
    from abupdate.device.record import events

    boot.note_ending(operation, answer)
    events.publish(boot, {"event": "result", **answer})


def _update(access: Access, name: str, work: Callable[[Attached], Outcome]) -> Outcome:
    process.lower_priority()
    with access.updating(name) as device:
        return announce(device, work(device))


def follow(access: Access, request: "Request") -> Outcome:
    """Asks the device's server. Even a check is written down, so that no older index is taken afterwards."""
    from abupdate.service import server

    def work(device: Attached) -> Outcome:
        source = server.connect(device)
        if access.caller == "api":
            source.hurry()
        step = ask(device, source, request)
        return step.outcome._replace(notes=step.notes or "")

    assert request.goal
    return _update(access, request.goal.name.lower(), work)


def ask(device: Attached, server: "sources.Source", request: "Request") -> "Step":
    """An update from the device's server, of which `status` and the hooks hear."""
    from abupdate.device.lifecycle import hooks
    from abupdate.service.update import update

    def note(result: str, message: str, version: str | None = None) -> None:
        if device.boot:
            with log.ignoring("noting the check", OSError):
                device.boot.note_check(result, message, version)
            hooks.run_after(device, "after-check", device.running.version)

    try:
        step = update(device, server, request)
    except (Error, OSError) as error:
        note("error", str(explain(error)))
        raise
    note(step.outcome.result.value, step.outcome.message, step.outcome.version)
    return step


def apply(access: Access, source: "str | Source", request: "Request") -> Outcome:
    from abupdate.service.install import Installer
    from abupdate.sources.files import authenticated
    from abupdate.sources.source import Goal

    def work(device: Attached) -> Outcome:
        with authenticated(device, source) as bundle:
            return Installer(device, request, manual=True).take(bundle)

    if request.goal is Goal.CHECK:
        process.lower_priority()
        with access.reading() as device:
            return work(device)
    return _update(access, "download" if request.goal is Goal.DOWNLOAD else "install", work)


def repair(access: Access, source: str) -> Outcome:
    from abupdate.service.install import Installer
    from abupdate.sources.files import authenticated

    def work(device: Attached) -> Outcome:
        with authenticated(device, source) as bundle:
            return Installer(device, manual=True).repair(bundle)

    return _update(access, "repair", work)


def run(access: Access, command: Sequence[str], *, stdout: int | None = None) -> Outcome:
    from abupdate.service.install import Installer

    with access.updating("run") as device:
        return announce(device, Installer(device, manual=True).run(command, stdout=stdout))


def verify(access: Access, version: str | None) -> Outcome:
    from abupdate.device.install import verify
    from abupdate.device.lifecycle import live

    process.lower_priority()
    with access.reading() as device:
        outcome = verify.require_intact(device, deployment := verify.named(device, version))
        if deployment == device.running:
            live.require_intact(device)
        return outcome


def cancel(access: Access) -> Outcome:
    """Stops the update that is under way, or has been asked for, and drops a staged release."""
    from abupdate.device.lifecycle.rollback import unstage

    said = []
    if not isinstance(access.place, Path):
        access.boot.note_cancellation(access.since)
        lock = locks.for_updates(access.boot)
        if (holder := lock.holder()) and holder.since <= access.since:
            lock.interrupt(holder)
            lock.await_release()
            said.append(f"Stopped {holder}.")
        access.boot.note_waiting(None)
    with access.changing("cancel") as device:
        if staged := device.staged:
            unstage(device, "it was cancelled" + " through the API" * (access.caller == "api"))
            said.append(f"Release {staged.version} is no longer staged.")
        result = Result.DONE if said else Result.NOTHING_TO_DO
        return Outcome(result, device.running.version, " ".join(said) or "There is nothing to cancel.")


def hold(access: Access, seconds: int) -> Outcome:
    if not 0 <= seconds <= LONGEST_HOLD:
        message = f"a hold must last from 0 to {LONGEST_HOLD} seconds"
        raise Error(message, hint="Renew it for longer.", code=Code.INVALID_ARGUMENT)
    access.boot.hold_reboot(seconds)
    message = f"The device does not reboot by itself for {seconds} s." if seconds else "Nothing is held."
    return Outcome(Result.DONE, access.boot.version, message)


def reboot(access: Access) -> None:
    """Now, since somebody has asked."""
    from abupdate.service import reboot

    reboot.now(access)


def activate(access: Access) -> Outcome:
    """Starts the staged release live, if it can. If the result is REBOOT_NEEDED, `reboot` has to follow."""
    from abupdate.service import reboot

    boot = access.boot
    with access.activating():
        try:
            outcome = reboot.activate(access)
        except (Error, OSError) as error:
            _end(boot, "activate", explain(error).as_json())
            raise
        if outcome.result is Result.REBOOT_NEEDED:
            boot.note_reboot()
        _end(boot, "activate", outcome.as_json())
        return outcome


def stage_and_activate(access: Access, stage: Callable[[], Outcome]) -> Outcome:
    """As with `activate`, `reboot` may have to follow."""
    with access.activating():
        return activate(access) if (outcome := stage()).result is Result.REBOOT_NEEDED else outcome


def send_report(access: Access) -> Outcome:
    from abupdate.service import report

    return report.send(access)


def preview_report(access: Access) -> dict[str, Any]:
    from abupdate.service import report

    return report.preview(access)


def set_report_fields(access: Access, fields: object) -> Outcome:
    """They go with the next report. None is started, so that no application can run up a bill."""
    from abupdate.service import report_facts

    with access.reading() as device:
        report_facts.set_fields(device, fields)
        return Outcome(Result.DONE, device.running.version, "The fields go with the next report.")


def commit(access: Access, *, force: bool = False) -> Outcome:
    from abupdate.device.lifecycle.commit import commit

    if not force and not isinstance(access.place, Path) and access.boot.resets_on_failure:
        access.await_verdict()
    with access.changing("commit") as device:
        outcome = commit(device, force=force)
    device.start_hooks()
    return outcome


def reject(access: Access) -> Outcome:
    """Only the release that is staged or on trial, where a rollback would also leave a committed one."""
    from abupdate.device.lifecycle.rollback import rollback

    with access.changing("reject") as device:
        if not device.pending:
            return Outcome(Result.NOTHING_TO_DO, device.running.version, "No release is staged or on trial.")
        return rollback(device, keep_data=True)


def rollback(
    access: Access, version: str | None = None, *, with_data: bool = False, keep_data: bool = False
) -> Outcome:
    from abupdate.device.lifecycle import trial
    from abupdate.device.lifecycle.rollback import rollback

    with access.changing("rollback") as device:
        if trial.is_recall(device):  # whoever asks wants to go back, and not to reject the way there
            trial.disarm(device, "a rollback takes its place")
        return rollback(device, version, with_data=with_data, keep_data=keep_data)


def setup_of_unknown_origin(access: Access) -> list[str]:
    """The keys and networks that a factory reset has to be told to keep, or to remove."""
    from abupdate.device.lifecycle import reset

    with access.reading() as device:
        return reset.setup_of_unknown_origin(device)


def factory_reset(access: Access, confirm: Callable[[], None], *, keep_setup: bool | None = None) -> Outcome:
    from abupdate.device.lifecycle import reset

    # A mistake is reported before the question, and no lock is held during it.
    with access.reading() as device:
        reset.check(device, keep_setup=keep_setup)
    confirm()
    with access.locked("factory-reset") as device:
        return reset.request(device, keep_setup=keep_setup)


def cancel_factory_reset(access: Access) -> Outcome:
    from abupdate.device.lifecycle import reset

    with access.locked("factory-reset") as device:
        return reset.cancel(device)


def saved_data(access: Access) -> list[dict[str, Any]]:
    from abupdate.device.userdata import saved

    with access.reading() as device:
        device.data.require()
        records = device.data.records
        return [{**item.describe(records), "size": item.size()} for item in saved.items(records)]


def saved_data_path(access: Access, name: str) -> str:
    from abupdate.device.userdata import saved

    with access.reading() as device:
        device.data.require()
        return str(saved.named(device.data.records, name).describe(device.data.records)["path"])


def delete_saved_data(access: Access, names: list[str]) -> None:
    from abupdate.device.userdata import saved

    with access.locked("data") as device:
        device.data.require()
        saved.delete(device.data.records, names)


def etc_changes(access: Access) -> list["Change"]:
    from abupdate.device.etc.changes import Etc

    with access.reading() as device:
        if not device.boot:
            device.data.require()
        return list(Etc(device).changes())


def drop_etc_changes(access: Access, paths: list[str]) -> list[str]:
    from abupdate.device.etc.changes import Etc

    with access.locked("etc") as device:
        if not device.boot:
            device.data.require()
        return Etc(device).drop(paths)


def set_up(access: Access) -> None:
    """Carries out setup.txt, or Raspberry Pi Imager's settings."""
    from abupdate.device.setup import apply

    boot = access.boot
    with access.reading() as device:
        if not device.config.setup_file:
            apply.report_ignored(boot)
            return
    try:
        apply.set_up(boot, boot.root)
    finally:
        process.run("hostname", "--file", boot.root / "etc/hostname")
