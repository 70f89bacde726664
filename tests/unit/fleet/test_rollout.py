"""A plan in a channel's folder, from `publish` to its end."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from abupdate.build import starter
from abupdate.errors import Code, Error
from abupdate.fleet import rollout
from abupdate.fleet.rollout import Order
from abupdate.fleet.survey import Inputs, survey
from abupdate.publish import plan as plans
from abupdate.publish.folder import Folder
from abupdate.publish.publish import Request, publish
from abupdate.release import channel, report
from abupdate.signing import keys, ssh
from released import RELEASES
from trees import bundle_of, put

STEPS = [1, 10, 50, 100]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, key):
    work = tmp_path_factory.mktemp("bundles")
    for version in "123":
        put(work, f"{version}/file", version)
    return {v: bundle_of(work / v, work / f"{v}.abu", key, version=v, compatible="box") for v in "123"}


class Desk:
    """A maker's folder, with a channel, and the reports and the ledger of 40 devices."""

    def __init__(self, work, bundles, key_file):
        self.work, self.site, self._bundles, self._key_file = work, work / "site", bundles, key_file
        self.job = keys.generate(work / "rollout.key")
        self.devices = {f"pole-{n}": Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in range(40)}
        lines = [
            {"device_id": name, "card": name, "ssh_host_key": ssh.public_line(keys.public_of(key))}
            for name, key in self.devices.items()
        ]
        self.ledger = put(work, "poles.csv.provisioned", "\n".join(map(json.dumps, lines)))
        self._counter = 0
        self.publish("1.abu")
        self.let_devices_follow()

    def publish(self, release, **options):
        release = str(self._bundles[release[0]]) if (release or "").endswith(".abu") else release
        request = Request(self.site, "stable", release, [str(self._key_file)], **options)
        return publish(request, lambda names: None).listed

    def index(self):
        trusted = {keys.load_public(Path(f"{self._key_file}.pub"))}
        return channel.decode("it", (self.site / "stable.index").read_bytes(), trusted, "stable")

    def let_devices_follow(self, *, fail=False):
        first, *_, newest = self.index().releases * 2
        old, new = (report.Release(r.version, r.id[:16]) for r in (first, newest))
        fell = report.Fallback(new.version, new.id, "health.d/app exited 1", ["no database"])
        self._counter += 1
        for name, key in self.devices.items():
            facts = {"running": old, "default": old}
            if newest.reaches(name):
                facts |= (
                    {"rejected": [new.id], "fallback": fell} if fail else {"running": new, "default": new}
                )
            said = report.Report(
                counter=self._counter, device_id=name, compatible="box", channel="stable", **facts
            )
            put(self.work / "reports", report.name_for(keys.public_of(key)), report.encode(said, key))

    def steer(self, order=None, **options):
        inputs = Inputs(reports=str(self.work / "reports"), ledgers=(self.ledger,))
        order = order or partial(survey, inputs, channel_place=str(self.site))
        return rollout.steer(self.site, "stable", self.job, order, **options)

    def age_step(self, *, days):
        plan = plans.load(Folder(self.site), "stable")
        plan.since -= days * 86400
        plans.save(Folder(self.site), "stable", plan)


@pytest.fixture
def desk(tmp_path, bundles, key_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ABUPDATE_CACHE", str(tmp_path / "cache"))
    return Desk(tmp_path, bundles, key_file)


def refusal(call, *arguments, **options):
    with pytest.raises(Error) as failure:
        call(*arguments, **options)
    return failure.value


def test_a_good_release_widens_to_all_and_each_step_holds(desk):
    desk.publish("2.abu", steps=STEPS)
    shares, serials = [], []
    while (desk.site / "stable.rollout").exists():
        desk.let_devices_follow()
        if desk.steer().action == "wait":
            desk.age_step(days=2)
            assert desk.steer().action in ("widen", "finish")
        shares.append(desk.index().releases[-1].rollout)
        serials.append(desk.index().serial)
    assert (shares[-3:], 1 < shares[0] < 50) == ([50, 100, 100], True)
    assert serials == sorted(serials)
    assert desk.steer().action == "none"


def test_a_halt_withdraws_outranks_every_step_and_fails_until_the_next_publish(desk):
    desk.publish("2.abu", steps=STEPS)
    content = plans.load(Folder(desk.site), "stable").content(desk.job)
    desk.steer()
    desk.let_devices_follow(fail=True)
    assert "would be halted" in str(refusal(desk.steer, dry_run=True))
    assert not desk.index().releases[-1].withdrawn
    for _ in range(2):
        error = refusal(desk.steer)
        assert (error.code, "health.d/app exited 1" in str(error)) == (Code.HALTED, True)
        assert error.details["failures"][0]["log"] == ["no database"]
    halted = desk.index()
    assert halted.releases[-1].withdrawn
    assert halted.serial > max(channel.decode("it", data, None, "stable").serial for data in content.indexes)
    assert refusal(desk.steer, Order.FINISH).code is Code.HALTED
    assert refusal(rollout.set_paused, desk.site, "stable", paused=False).code is Code.HALTED
    assert refusal(desk.publish, "2", steps=STEPS).code is Code.REJECTED

    assert desk.publish("3.abu").serial > halted.serial
    assert (desk.index().releases[1].withdrawn, desk.steer().action) == (True, "none")


def test_another_change_ends_the_plan_and_outranks_it(desk, capsys):
    desk.publish("2.abu", steps=STEPS)
    highest = plans.load(Folder(desk.site), "stable").serial
    desk.publish(None, prune=True)
    assert desk.steer(dry_run=True).action == "widen"
    assert desk.publish("1", urgent=True).serial > highest
    assert "'abupdate publish 2 --rollout 1,10,50,100' goes on" in capsys.readouterr().err
    assert desk.steer().action == "none"


def test_an_index_that_was_changed_past_the_plan_is_left_alone(desk):
    desk.publish("2.abu", steps=STEPS)
    plan = (desk.site / "stable.rollout").read_bytes()
    desk.publish("2", withdraw=True)
    (desk.site / "stable.rollout").write_bytes(plan)
    assert refusal(desk.steer, Order.FINISH).code is Code.STALLED
    assert desk.index().releases[-1].withdrawn


def test_publishing_again_does_not_go_back_to_the_first_step(desk):
    desk.publish("2.abu", steps=STEPS)
    share = desk.steer().details["rollout"]
    assert desk.publish("2.abu", steps=STEPS).releases[-1].rollout == share > 1


def test_a_job_that_died_between_the_index_and_the_plan_holds_the_step_anew(desk):
    desk.publish("2.abu", steps=[50, 70, 100])
    desk.let_devices_follow()
    desk.age_step(days=2)
    plan = (desk.site / "stable.rollout").read_bytes()
    assert desk.steer().details["rollout"] == 70
    (desk.site / "stable.rollout").write_bytes(plan)
    desk.let_devices_follow()
    assert "holds for 48 h more" in desk.steer().message


def test_a_pause_stops_the_widening_but_not_a_halt(desk):
    desk.publish("2.abu", steps=[50, 100], hold=0)
    desk.let_devices_follow()
    rollout.set_paused(desk.site, "stable", paused=True)
    desk.age_step(days=9)
    assert desk.steer().message.endswith("stays at 50%: it is paused.")
    rollout.set_paused(desk.site, "stable", paused=False)
    assert desk.steer(dry_run=True).action == "widen"
    rollout.set_paused(desk.site, "stable", paused=True)
    desk.let_devices_follow(fail=True)
    assert refusal(desk.steer).code is Code.HALTED


@pytest.mark.parametrize(("order", "after"), [(Order.FINISH, (100, False)), (Order.HALT, (1, True))])
def test_a_person_can_finish_or_halt_it(desk, order, after):
    desk.publish("2.abu", steps=STEPS)
    desk.steer(order)
    assert (desk.index().releases[-1].rollout, desk.index().releases[-1].withdrawn) == after


def test_a_rollout_without_evidence_tells_someone_in_the_end(desk):
    desk.publish("2.abu", steps=[50, 100])
    desk.age_step(days=4)
    assert desk.steer().action == "wait"
    desk.age_step(days=2)
    assert refusal(desk.steer).code is Code.STALLED


def test_named_devices_go_first_through_a_required_release_and_are_not_named_in_public(desk):
    desk.publish("2.abu", rollout=0, required=True)
    index = desk.publish("3.abu", steps=[50, 100], first=["pole-7"], hold=0)
    assert [[name for name in desk.devices if r.reaches(name)] for r in index.releases[1:]] == [
        ["pole-7"]
    ] * 2
    assert all(b"pole-7" not in path.read_bytes() for path in desk.site.iterdir())
    assert desk.steer().message.startswith("The rollout of 3 stays at the named devices")
    desk.let_devices_follow()
    desk.steer()
    assert [release.rollout for release in desk.index().releases] == [100, 50, 50]


def test_the_job_has_a_key_of_its_own_and_no_other_opens_the_plan(desk, key, key_file):
    before = desk.index()
    assert (
        refusal(desk.publish, "2.abu", steps=STEPS, job_key=Path(f"{key_file}.pub")).code is Code.NOT_ALLOWED
    )
    (desk.work / "rollout.key.pub").rename(public := desk.work / "elsewhere.pub")
    assert "keygen rollout.key" in refusal(desk.publish, "2.abu", steps=STEPS).hint
    assert desk.index() == before
    desk.publish("2.abu", steps=STEPS, job_key=public)
    assert b"abupdate-channel" not in (desk.site / "stable.rollout").read_bytes()
    desk.job = key
    assert refusal(desk.steer).code is Code.BAD_KEY


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"format":1}', b"\xff"])
def test_a_damaged_plan_steers_nothing_and_never_stands_before_a_withdrawal(desk, damage):
    desk.publish("2.abu", steps=STEPS)
    (desk.site / "stable.rollout").write_bytes(damage)
    assert refusal(desk.steer).code is Code.BAD_INDEX
    assert desk.publish("2", withdraw=True).releases[-1].withdrawn


def test_a_recall_withdraws_is_told_from_the_next_one_and_stays_listed(desk):
    desk.publish("2.abu")
    assert "which data" in str(refusal(desk.publish, "2", recall=True))
    index = desk.publish("2", recall=True, with_data=True)
    assert (index.releases[-1].withdrawn, desk.index().releases[-1].recall) == (
        True,
        channel.Recall(index.serial, True),
    )
    assert desk.publish("2", recall=True, with_data=True) == index
    assert desk.publish("3.abu").releases[1].recall == channel.Recall(index.serial, True)
    assert desk.publish("2", reinstate=True).releases[1].recall is None
    assert desk.publish("2", recall=True, with_data=False).releases[1].recall.serial > index.serial


@pytest.mark.parametrize("released", RELEASES, indirect=True)
def test_earlier_releases_read_every_index_of_a_plan_and_a_recall(desk, released, key):
    desk.publish("2.abu", steps=[50, 100], first=["pole-7"])
    content = plans.load(Folder(desk.site), "stable").content(desk.job)
    desk.publish("2", recall=True, with_data=False)
    indexes = [*content.indexes, content.halt, (desk.site / "stable.index").read_bytes()]
    script = """if True:
        import json, sys
        from abupdate.release import channel
        texts, trusted = json.load(sys.stdin), {bytes.fromhex(sys.argv[1])}
        releases = [channel.decode("it", text.encode(), trusted, "stable").releases[-1] for text in texts]
        print(json.dumps([(release.rollout, release.withdrawn) for release in releases]))"""
    texts = json.dumps([data.decode() for data in indexes])
    read = released.python("-c", script, keys.public_of(key).hex(), input=texts).stdout
    assert json.loads(read) == [[0, False], [50, False], [100, False], [0, True], [0, True]]


@pytest.mark.parametrize("text", ["10,1", "0,5", "1,,5", "1,101", "5,5"])
def test_steps_that_do_not_rise_are_refused(cli, text):
    assert "--rollout" in cli("publish", "2", "--to=x", "--channel=y", "--rollout", text, status=2).stderr


def test_the_workflows_job_steers_with_the_committed_ledgers(desk, cli, bundles, key_file):
    to = ["--to", desk.site, "--channel=stable"]
    cli("publish", bundles["2"], *to, "--key", key_file, "--rollout", "50%, 100%", "--hold=0", "--tolerate=0")
    workflow = yaml.safe_load((Path(starter.__file__).with_name("files") / "workflow.yml").read_text())
    step = workflow["jobs"]["rollout"]["steps"][-1]
    put(desk.work, "bin/abupdate", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m abupdate "$@"\n', 0o755)
    variables = {
        "PUBLISH_TO": desk.site,
        "REPORTS": "reports",
        "ROLLOUT_KEY": Path("rollout.key").read_text(),
    }

    def run():
        script = f"PATH=$PWD/bin:$PATH; git init -q; git add ./*.provisioned; {step['run']}"
        command = ["bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    desk.let_devices_follow()
    assert run().stdout.startswith("The rollout of 2 widens to 100%")
    desk.let_devices_follow(fail=True)
    assert ((halt := run()).returncode, "is halted at 100%" in halt.stderr) == (1, True)
