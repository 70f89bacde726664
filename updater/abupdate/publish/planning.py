"""Beginning a rollout by a plan, and ending it when another change comes between."""

from pathlib import Path

from abupdate import log, progress
from abupdate.build.traits import Traits
from abupdate.errors import Code, Error
from abupdate.publish import plan as plans
from abupdate.publish.channel import Channel
from abupdate.publish.folder import Folder
from abupdate.publish.plan import Content, Plan, Terms
from abupdate.release.channel import Index
from abupdate.signing import keys

JOB_KEY = Path("rollout.key.pub")


def job_key(path: Path | None, index: Index, signers: list[bytes]) -> bytes:
    if not path and not JOB_KEY.exists():
        raise Error(
            f"a rollout in steps needs the key of the job that steers it, and there is no {JOB_KEY}",
            hint="Make one with 'abupdate keygen rollout.key', or name its public half with --job-key.",
            code=Code.NOT_FOUND,
        )
    public = keys.load_public(path or JOB_KEY)
    trusted = {key for release in index.releases for key in Traits.decode(release.traits or {}).keys}
    if public in signers or keys.fingerprint(public) in trusted:
        raise Error(
            f"devices trust {path or JOB_KEY}, so the scheduled job could sign releases with it",
            hint="Give the job a key of its own: 'abupdate keygen rollout.key'.",
            code=Code.NOT_ALLOWED,
        )
    return public


def current(folder: Folder, channel: Channel) -> Plan | None:
    """A damaged plan must not stand before a withdrawal."""
    with log.ignoring("reading the rollout's plan", Error):
        return plans.load(folder, channel.index.channel)
    return None


def continued(terms: Terms, version: str, old: Plan | None, channel: Channel) -> Terms:
    """Running the command again does not take a rollout back to its start."""
    release = next((r for r in channel.saved.releases if r.version == version), None)
    if not (old and release) or old.version != version or release.withdrawn or not release.rollout:
        return terms
    later = [step for step in terms.steps if step > release.rollout]
    return terms._replace(steps=[release.rollout, *later]) if later else terms


def begin(folder: Folder, channel: Channel, version: str, terms: Terms, job: bytes) -> None:
    """The saved index is the first step's."""
    indexes = [channel.at_share(version, share) for share in [*terms.shares, terms.steps[0]]]
    for number, index in enumerate(indexes):
        index.serial += number
    channel.named(version, indexes[-1]).withdrawn = True
    *widening, halt = map(channel.signed, indexes)
    widening[0] = channel.path.read_bytes()
    sealed, now = plans.seal(Content(terms, widening, halt), job), folder.now()
    plan = Plan(
        version, terms.steps, indexes[-1].serial, keys.fingerprint(job), sealed, now, terms.steps[0], now
    )
    plans.save(folder, channel.index.channel, plan)


def end(folder: Folder, channel: Channel, old: Plan, named: str | None) -> None:
    """Its indexes lack the change that has just been made. `named` is the release that this was about."""
    if folder.get(name := channel.index.channel + plans.SUFFIX):
        folder.delete([name])
    release = next((r for r in channel.index.releases if r.version == old.version), None)
    if (
        release
        and not release.withdrawn
        and (later := [step for step in old.steps if step > release.rollout])
    ):
        steps = ",".join(f"{step:g}" for step in [release.rollout, *later] if step)
        how = f"'abupdate publish {old.version} --rollout {steps}'"
        stopped = "" if named == old.version else " by this change"
        progress.warn(
            f"the rollout of {old.version} is stopped{stopped} at {release.rollout:g}%; {how} goes on"
        )
