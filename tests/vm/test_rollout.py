"""A fleet that reports to a real S3 server: one device in QEMU, and twenty cards that the host plays."""

import itertools
import json
from contextlib import ExitStack

import pytest

import hosts
from abupdate.release import channel, report
from abupdate.release.bundle import open_bundle
from abupdate.service import operations
from abupdate.signing import keys
from abupdate.vm.machine import SERVER
from cards import Card, enter_private_mounts
from sites import Site
from stories import copy_of
from trees import put
from vm.browser import browser
from vm.test_fleet import configure, write

pytestmark = [pytest.mark.full, pytest.mark.minutes(15), pytest.mark.strategy("snapshot")]

COMPLAINT = "printer model 7 is not supported"
PRINTER_CHECK = f"#!/bin/sh\n[ -e /etc/old-printer ] || exit 0\necho '{COMPLAINT}' >&2\nexit 1\n"


def among_the_first(bundle):
    """A device ID that the release reaches at 1%."""
    with open_bundle(str(bundle), None) as opened:
        release = channel.Release("", opened.header.id, "", 0, rollout=1)
    return next(filter(release.reaches, (f"shop-{number}" for number in itertools.count(100))))


class Maker:
    def __init__(self, work, cli, key, stack):
        self._cli, self._key, self.sheet = cli, key, work / "shops.csv"
        self._bucket, login = stack.enter_context(hosts.s3(work / "s3"))
        self._options = {"env": login | {"XDG_CACHE_HOME": str(work / "cache")}, "cwd": work}
        self.reports = self._bucket.with_name("reports")
        self.reports.mkdir()
        keys.generate(work / "rollout.key")
        # A guest reaches one port. There, anyone may read the channel, and the reports go on to S3.
        self.site = Site(work / "front", None, None)
        routes = f"""location /updates/ {{ root {self._bucket.parent}; }}
            proxy_set_header Host $http_host;
            location /reports/ {{ proxy_pass {login["AWS_ENDPOINT_URL"]}; }}"""
        stack.enter_context(self.site.serve(routes))

    def run(self, *arguments, status=0):
        return json.loads(self._cli(*arguments, "--json", status=status, **self._options).stdout)

    def publish(self, *arguments):
        self.run("publish", *arguments, "--to=s3://updates/app", "--channel=stable", "--key", self._key)

    def look(self, verb, *arguments, status=0):
        places = ["--to=s3://updates/app", "--channel=stable", "--reports=s3://reports/app"]
        return self.run(verb, *places, "--sheet", self.sheet, *arguments, status=status)

    def newest(self):
        data = (self._bucket / "app/stable.index").read_bytes()
        return channel.decode("it", data, None, "stable").releases[-1]

    def has_heard(self, name, condition):
        for path in self.reports.glob("app/*.report"):
            try:
                said = report.decode(path.name, path.read_bytes())[1]
            except (OSError, ValueError):
                continue  # it is being written
            if said.device_id == name:
                return condition(said)
        return False


def settings(server):
    return {"Channel": f"{server}/updates/app/stable", "ReportTo": f"{server}/reports/app"}


def switch_on(card, server, *, fails=False):
    """For as long as it takes to follow the channel. Returns whether it has tried a release."""
    card.boot()
    card.configure(**settings(server))
    if tries := card.follow().result.value == "reboot-needed":
        card.boot()
        card.fail([COMPLAINT]) if fails else card.commit()
        card.boot()
    operations.send_report(card.access())
    card.power_off()
    return tries


def test_a_good_release_widens_to_all_and_one_that_fails_on_some_halts(
    machines, new_card, built, release, scratch, cli, image_key, tmp_path
):
    enter_private_mounts()
    good, bad = release("2"), release("3", {"usr/lib/abupdate/health.d/printer": PRINTER_CHECK})
    real, names = among_the_first(bad), [f"shop-{number}" for number in range(20)]
    with ExitStack() as stack:
        maker = Maker(scratch, cli, image_key, stack)
        rows = (f"{name},s3:maker:{hosts.SECRET},High Street {name[5:]}\n" for name in [real, *names])
        put(scratch, "shops.csv", "DeviceID,ReportLogin,#Address\n" + "".join(rows))
        disks = {name: copy_of(new_card, scratch / f"{name}.img") for name in [real, *names]}
        for name, disk in disks.items():
            maker.run("provision", "--disk", disk, "--csv", maker.sheet, "--row", name)
        cards = {name: Card(disks[name], None) for name in names}
        for card in cards.values():
            stack.callback(card.power_off)
        maker.publish(built / "appliance_1.abu")

        device = machines(disks[real])
        device.port = maker.site.port
        device.boot()
        configure(device, **settings(f"http://{SERVER}"), CheckInterval="15s", RebootWindow="always")
        write(device, "/etc/old-printer", "")
        device.run("systemctl", "start", "--no-block", "abupdate-auto")

        def hear(what, condition):
            device.link.wait(f"a report {what}", lambda: maker.has_heard(real, condition))

        # Until the good release has reached all, the device is only watched.
        hear("of release 1", lambda said: said.health == "passed")
        assert {switch_on(card, maker.site.url) for card in cards.values()} == {False}

        maker.publish(good, "--rollout=1,10,50,100", "--hold=0")
        behind, shares = {real, *names}, []
        while (step := maker.look("rollout"))["action"] != "finish":
            assert len(shares := [*shares, step["rollout"]]) < 10, step
            for name in sorted(filter(maker.newest().reaches, behind)):
                behind.remove(name)
                if name != real:
                    assert switch_on(cards[name], maker.site.url)
                    continue
                hear("that announces the trial", lambda said: said.trial or said.default.version == "2")
                hear("of the commit", lambda said: said.default.version == "2" and not said.trial)
        assert (behind, shares[0] <= 50, shares[-1]) == (set(), True, 100)
        assert {item["running"] for item in maker.look("fleet")["devices"]} == {"2"}

        # This time a person reboots the device.
        configure(device, **settings(f"http://{SERVER}"), CheckInterval="15s")
        maker.publish(bad, "--rollout=1,10,50,100", "--hold=0")
        share = maker.look("rollout")["rollout"]
        reached = list(filter(maker.newest().reaches, names))
        for number, name in enumerate(reached):
            assert switch_on(cards[name], maker.site.url, fails=number == 0)
        hear("of the staged release", lambda said: said.staged and said.waiting and not said.trial)
        device.reboot(settle=False)
        assert maker.has_heard(real, lambda said: said.trial and said.running.version == "2")
        hear("of the fallback", lambda said: said.rejected and not said.trial)
        halt = maker.look("rollout", status=1)
        assert (halt["code"], halt["rollout"], len(reached) < 10) == ("halted", share, True)
        failed = {real, *reached[:1]}
        assert {failure["device_id"] for failure in halt["failures"]} == failed
        assert maker.newest().withdrawn
        assert not switch_on(cards[min(set(names) - set(reached))], maker.site.url)
        device.settle()
        assert device.expect_release("2")["device_id"] == real

        maker.look("fleet", "--html", file := tmp_path / "fleet.html")
    with browser(tmp_path) as page:
        page.open(file.as_uri())
        shown = page.run("return document.body.innerText")
        page.save(tmp_path / "fleet.png")
    assert [text for text in (*failed, COMPLAINT, f"High Street {real[5:]}") if text not in shown] == []
    assert hosts.SECRET not in file.read_text()
