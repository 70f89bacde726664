"""A recall from the channel, as far as it is asked: to a notice, or to the previous release's trial."""

from abupdate import progress
from abupdate.boot.deployment import Deployment
from abupdate.device.lifecycle import recall, trial
from abupdate.device.record.outcome import Outcome, Result
from abupdate.errors import Error, explain
from abupdate.release.channel import Recall
from abupdate.service import install, policy
from abupdate.service.access import Attached
from abupdate.sources.source import Answer, Goal


def reconsider(device: Attached, answer: Answer, wanted: Recall | None) -> None:
    """Calls off a recall that the channel has lifted, changed or overtaken."""
    if answer.recalls is None:
        return

    def reason() -> str:
        now = device.state.recall
        if not now or not device.staged or device.staged.number != now.target:
            return ""
        if not wanted:
            return (
                "a newer release is on offer" if now.id in (answer.recalls or ()) else "the recall is lifted"
            )
        recalled_too = device.staged.id in (answer.recalls or ())
        return "the recall has changed" if wanted.serial != now.serial or recalled_too else ""

    is_lifted = device.default.id not in answer.recalls and device.recall_obstacle
    if reason() or is_lifted:
        with device.changing():
            if why := reason():
                progress.warn(f"The return to the previous release is called off: {why}.")
                trial.disarm(device, why)
            if is_lifted:
                recall.note_obstacle(device, "")


def follow(device: Attached, answer: Answer, wanted: Recall, goal: Goal) -> Outcome:
    version = device.default.version
    if goal is Goal.INSTALL:
        with device.changing():
            policy.require_default(install.facts(device))
            if device.default.id in (answer.recalls or ()):  # there may have been a rollback meanwhile
                _arm(device, answer, wanted)
    elif not device.state.recall:
        try:
            previous = _target(device, answer, wanted)
        except Error as error:
            with device.changing():
                recall.note_obstacle(device, str(error))
        else:
            message = f"Release {version} is recalled. 'abupdate apply' goes back to {previous.version}."
            return Outcome(Result.UPDATE_AVAILABLE, previous.version, message)
    if device.state.recall and (staged := device.staged) and staged == device.armed:
        message = f"Release {version} is recalled. Reboot to go back to {staged.version}."
        return Outcome(Result.REBOOT_NEEDED, staged.version, message)
    stays = f", and stays: {problem}" if (problem := device.recall_obstacle) else ""
    return Outcome(Result.NOTHING_TO_DO, version, f"Release {version} is recalled{stays}.")


def _target(device: Attached, answer: Answer, wanted: Recall) -> Deployment:
    return recall.target(device, wanted.serial, with_data=wanted.with_data, recalled=answer.recalls or ())


def _arm(device: Attached, answer: Answer, wanted: Recall) -> None:
    if device.pending:
        if trial.is_recall(device) and trial.phase(device) is not trial.Phase.ARMED:
            trial.retry_or_reject(device)  # a command was killed as it armed it
            trial.close_recall(device)
        return
    try:
        recall.begin(device, _target(device, answer, wanted), wanted.serial, with_data=wanted.with_data)
    except (Error, OSError) as error:
        trial.disarm(device, problem := str(explain(error)))
        trial.close_recall(device)
        recall.note_obstacle(device, problem)
