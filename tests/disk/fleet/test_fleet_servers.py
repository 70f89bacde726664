"""`abupdate fleet` with real servers, and its gauges with the real promtool."""

import json
import os
import re
import subprocess
import time

import pytest

import containers
import fleets
import hosts
import s3_quirks
from abupdate.errors import Error
from abupdate.host import tools
from abupdate.publish.remote import server_at
from cards import sh
from fleets import DAY, HOUR, Reporter, fallen_from, release
from trees import put

PLACE = "s3://updates/reports"


@pytest.fixture
def fleet(cli, tmp_path):
    def run(environment, *options, place=PLACE, status=0):
        environment = fleets.environment(tmp_path, environment)
        result = cli("fleet", "--reports", place, *options, "--json", env=environment, status=status)
        return json.loads(result.stdout)

    return run


def three_devices(folder):
    folder.mkdir()
    put(folder, f"{'0' * 32}.report", b"x" * 100_000)
    return [Reporter(folder, name).send(HOUR) for name in "abc"]


def test_a_later_read_of_a_bucket_fetches_only_what_has_changed(fleet, key, tmp_path):
    def requests():
        time.sleep(0.1)  # for the server's cache of its folders
        result = fleet(environment)
        return result, sorted(re.findall(r"GET OBJECT Bucket: updates Object: reports/(\S+)", log.read()))

    with hosts.s3(tmp_path) as (bucket, environment), (tmp_path / "log").open() as log:
        a, b, c = three_devices(bucket / "reports")
        result, fetched = requests()
        assert result["states"] == {"junk": 1, "ok": 3}
        assert fetched == sorted(device.path.name for device in (a, b, c))

        a.write(a.path.read_bytes())
        b.send(on="2")
        result, fetched = requests()
        assert fetched == [b.path.name]
        seen = {device["device_id"]: device["last_seen"] for device in result["devices"]}
        assert seen["a"] - seen["c"] == pytest.approx(HOUR, abs=300)
        assert result["releases"] == {"2": 1, "1": 2}

        fleets.publish(bucket / "box", key, {"1": 100, "2": 10})
        time.sleep(0.1)
        assert fleet(environment, "--to", "s3://updates/box")["rollouts"][0]["releases"][0]["offered"] == 10
        assert "lies inside" in fleet(environment, "--to", "s3://updates", status=1)["error"]


def test_a_bucket_that_anyone_can_list_is_refused(fleet, tmp_path):
    with hosts.s3(tmp_path, login=False) as (_, environment):
        assert fleet(environment, status=1)["error"] == f"anyone can read {PLACE}, without a login"


@pytest.mark.parametrize("host", ["r2", *(pytest.param(h, marks=pytest.mark.full) for h in ("b2", "google"))])
def test_other_hosts_and_a_bucket_whose_objects_alone_are_public(fleet, tmp_path, host):
    with hosts.s3(tmp_path) as (bucket, environment), s3_quirks.imitating(host, environment) as mock:
        a, *_ = three_devices(bucket / "reports")
        assert fleet(mock.environment)["states"] == {"junk": 1, "ok": 3}
        assert mock.refused == []
        mock.documents[f"/updates/reports/{a.path.name}"] = a.send().path.read_bytes()
        time.sleep(0.1)
        for _ in range(2):
            assert "anyone can read" in fleet(mock.environment, status=1)["error"]


def test_an_object_that_its_writer_has_made_unreadable_hides_no_other(tmp_path, monkeypatch):
    with hosts.s3(tmp_path) as (bucket, environment), s3_quirks.imitating("b2", environment) as mock:
        monkeypatch.setattr(os, "environ", mock.environment)
        put(bucket, "reports/a", "0123456789")
        server = server_at(PLACE)
        for status, code in (400, "InvalidRequest"), (403, "InvalidObjectState"), (403, "AccessDenied"):
            mock.next_answers.append((status, f"<Error><Code>{code}</Code></Error>".encode()))
        assert [list(server.read(["a"], 4)) for _ in range(2)] == [[("a", b"")]] * 2
        with pytest.raises(Error, match="AccessDenied"):
            list(server.read(["a"], 4))
        assert list(server.read(["gone", "a"], 4)) == [("a", b"0123")]


@pytest.mark.parametrize("scheme", ["ssh", "rclone"])
def test_other_servers(fleet, tmp_path, scheme):
    a, *_ = three_devices(folder := tmp_path / "reports")
    with hosts.sshd(tmp_path) as (start, environment):
        environment |= {"RCLONE_CONFIG_MINE_TYPE": "local"}
        place = f"{start}{folder}" if scheme == "ssh" else f"rclone://mine/{folder}"
        assert fleet(environment, place=place)["states"] == {"junk": 1, "ok": 3}
        a.send(on="2")
        assert fleet(environment, place=place)["releases"] == {"2": 1, "1": 2}


def test_each_alert_fires_for_its_fleet_and_no_other(fleet, key, tmp_path):
    def gauges(name, fill, shares=None):
        (folder := tmp_path / name).mkdir()
        Reporter(folder, "fine").send(on="2")
        fill(folder)
        site = fleets.publish(tmp_path / "site", key, shares or {"1": 100, "2": 50})
        fleet(os.environ, "--to", site, "--prometheus", file, "--alert-rules", rules, place=folder)
        return file.read_text()

    def series(name, *arguments, hours=5):
        for line in (line for line in gauges(name, *arguments).splitlines() if line[0] != "#"):
            metric, value = line.rsplit(" ", 1)
            metric, _, labels = metric.removesuffix("}").partition("{")
            values = f"0+300x{hours * 12} {hours * 3600}x60" if "timestamp" in metric else f"{value}x60"
            yield {"series": f'{metric}{{instance="{name}",{labels}}}', "values": values}

    def fallen(folder):
        Reporter(folder, "a").send(**fallen_from("2"))

    file, rules = tmp_path / "fleet.prom", tmp_path / "rules.yml"
    promtool = tools.tree_of(containers.PACKAGES).command("promtool")
    subprocess.run(
        [*promtool, "check", "metrics"], input=gauges("nasty", fleets.nasty), text=True, check=True
    )

    every = [
        *series("fine", fallen, {"1": 100, "2": None}),
        *series("NotRead", lambda folder: None, hours=1),
        *series("ReleaseFails", fallen),
        *series("DevicesDown", lambda f: Reporter(f, "a").send(DAY, trial=release("2")), {"2": None}),
        *series("ReportsInDoubt", lambda folder: put(folder, "junk", "")),
        *series("NeedsAttention", lambda folder: Reporter(folder, "a").send(2 * DAY)),
    ]
    alerts = re.findall(r"alert: AbupdateFleet(\w+)", rules.read_text())
    firing = {
        "expr": 'max by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "5h",
        "exp_samples": [
            {"labels": f'{{alertname="AbupdateFleet{name}",instance="{name}"}}', "value": 1}
            for name in alerts
        ],
    }
    test = {"interval": "5m", "input_series": every, "promql_expr_test": [firing]}
    whole = {"rule_files": [str(rules)], "evaluation_interval": "5m", "tests": [test]}
    sh(*promtool, "check", "rules", "--lint-fatal", rules)
    sh(*promtool, "test", "rules", put(tmp_path, "test.yml", json.dumps(whole)))
