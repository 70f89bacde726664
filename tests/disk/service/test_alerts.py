"""The example's alert rules, on the metrics that a device really writes, by the real promtool."""

import json

import pytest

import containers
from abupdate.device.record.this_boot import Condition
from abupdate.host import tools
from abupdate.service import metrics
from cards import CHECKOUT, sh
from trees import put

RULES = CHECKOUT / "mkosi.extra/usr/share/abupdate/examples/alerts.yml"
HOURS = 100


@pytest.mark.strategy("snapshot")
def test_each_alert_fires_for_its_device_and_no_other(card, tmp_path):
    def series(instance, hours=HOURS):
        with card.device(write=False) as device:
            metrics.write(device)
        for line in (card.run / "metrics/abupdate.prom").read_text().splitlines():
            if line[0] != "#":
                name, value = line.rsplit(" ", 1)
                name, _, labels = name.rstrip("}").partition("{")
                values = f"0+300x{hours * 12}" if "timestamp" in name else f"{value}x{hours * 12}"
                yield {"series": f'{name}{{instance="{instance}",{labels}}}', "values": values}

    card.this_boot.note_check("nothing-to-do", "")
    fleet = [*series("fine"), *series("gone", hours=2)]
    card.this_boot.note_check("error", "")
    fleet += series("cut-off")
    card.this_boot.note_check("update-available", "")
    fleet += series("behind")
    card.this_boot.note_check("nothing-to-do", "")
    card.this_boot.enter(Condition.UNHEALTHY, "a check failed")
    fleet += series("ill")
    card.apply(2)
    card.boot()
    card.fail()
    card.boot()
    card.this_boot.note_check("nothing-to-do", "")
    fleet += series("fallen")

    expected = {
        "gone": "Silent",
        "cut-off": "Silent",
        "behind": "Behind",
        "ill": "Unhealthy",
        "fallen": "FallenBack",
    }
    firing = {
        "expr": 'max by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": f"{HOURS}h",
        "exp_samples": [
            {"labels": f'{{alertname="Abupdate{alert}",instance="{name}"}}', "value": 1}
            for name, alert in expected.items()
        ],
    }
    test = {"interval": "5m", "input_series": fleet, "promql_expr_test": [firing]}
    whole = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": [test]}
    promtool = tools.tree_of(containers.PACKAGES).command("promtool")
    sh(*promtool, "check", "rules", "--lint-fatal", RULES)
    sh(*promtool, "test", "rules", put(tmp_path, "test.yml", json.dumps(whole)))
