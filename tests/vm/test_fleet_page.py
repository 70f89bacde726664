"""The fleet's page, in the real Chromium. It needs no machine."""

import time

import pytest

import fleets
from fleets import DAY, HOUR, Reporter, fallen_from, release
from vm.browser import browser

pytestmark = pytest.mark.full
TOWNS = ["Leeds", "Zürich", "Porto", "Gent", "Tartu", "Cork", "Malmö"]
FIRST_CELLS = "return [...document.querySelectorAll('#rows td:first-child button')].map(b => b.textContent)"


def big_fleet(work, key):
    (folder := work / "reports").mkdir()
    shops = [Reporter(folder, f"shop-{number}") for number in range(10_000)]
    for number, shop in enumerate(shops[:-2]):
        if number < 12:
            shop.send(number * HOUR, on="1.4", **fallen_from("1.5", pid=400 + number))
        elif number < 14:
            shop.send(5 * HOUR, on="1.4", trial=release("1.5"))
        elif number < 20:
            shop.send(3 * DAY + number * HOUR, on="1.3")
        elif number < 23:
            shop.send(HOUR, on="1.4", free={"system": 40, "data": 5})
        elif number < 300:
            shop.send(HOUR, on="1.4", staged=release("1.5"), waiting="the reboot window opens at 02:00")
        else:
            shop.send(number * 7 % DAY, on="1.5" if number < 2300 else "1.4", fields={"printer": "ready"})
    sheet = work / "shops.csv"
    rows = (f"shop-{number},{TOWNS[number % 7]} {number // 7}\n" for number in range(10_000))
    sheet.write_text("DeviceID,#shop\n" + "".join(rows))
    fleets.ledger(work / "shops.csv.provisioned", shops)
    site = fleets.publish(work / "site", key, {"1.3": 100, "1.4": 100, "1.5": 25})
    return ["--reports", folder, "--sheet", sheet, "--to", site]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("browser")) as running:
        yield running


def resize(page, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
    page.call("/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": size})


def search(page, text):
    [box] = page.call("/element", {"using": "css selector", "value": "#search"}).values()
    page.call(f"/element/{box}/value", {"text": f"\ue009a\ue000\ue003{text}"})  # after Ctrl-A and Backspace
    return page.run(FIRST_CELLS)


def text_of(page, selector):
    return page.run(f"return document.querySelector('{selector}').innerText")


def fits(page, width):
    return page.run("return document.documentElement.scrollWidth") <= width


def test_ten_thousand_devices_on_a_desk_and_on_a_phone(page, cli, key, tmp_path, record_property):
    options = big_fleet(tmp_path, key)
    cli("fleet", *options, "--html", file := tmp_path / "fleet.html", env=fleets.environment(tmp_path))
    resize(page, 1280, 1100)
    start = time.monotonic()
    page.open(file.as_uri())
    assert text_of(page, "#headline") == "10,000 devices, 25 need attention"
    took, size = time.monotonic() - start, file.stat().st_size / 1e6
    record_property("summary", f"The page of 10,000 devices has {size:.1f} MB, and opened in {took:.1f} s.")
    page.save(tmp_path / "desk.png")
    assert page.call("/se/log", {"type": "browser"}) == []  # where the policy would say what it has blocked

    assert "12 devices" in (failure := text_of(page, ".failure"))
    assert fleets.WHY.format(400) in failure
    chart = ["1.5", "offered to 25%", "2,000 running", "277 staged", "14 failed"]
    assert text_of(page, ".release").splitlines() == chart
    widths = (
        "return [...document.querySelectorAll('.release .bar, .release .bar > *')].map(e => e.offsetWidth)"
    )
    whole, running, _, failed, *_ = page.run(widths)
    assert running / whole == pytest.approx(0.2, abs=0.005)
    assert failed >= 3

    assert search(page, "zurich 1428") == ["shop-9997"]
    assert len(search(page, "helo")) == 12
    assert search(page, "nowhere") == []
    assert len(search(page, "")) == 100
    page.click("#more")
    assert len(page.run(FIRST_CELLS)) == 200
    page.click("th:nth-child(1) button")
    assert page.run(FIRST_CELLS)[9:11] == ["shop-9", "shop-10"]
    page.click("th:nth-child(1) button")
    assert page.run(FIRST_CELLS)[0] == "shop-9999"
    page.click("th:nth-child(4) button")
    assert page.run(FIRST_CELLS)[:3] == ["shop-9998", "shop-9999", "shop-19"]
    page.click(".legend .bad")
    assert sorted(page.run(FIRST_CELLS)) == sorted(f"shop-{number}" for number in range(14))

    resize(page, 360, 1500)
    page.open(file.as_uri())
    assert fits(page, 360)
    page.save(tmp_path / "phone.png")
    page.click("#find")
    assert page.run("return document.activeElement.id") == "search"
    page.click(".failure .link")
    assert len(page.run(FIRST_CELLS)) == 12
    page.click("#rows tr:nth-child(2)")
    assert text_of(page, "#name") == "shop-1"
    assert fleets.WHY.format(401) in text_of(page, "mark")
    assert "Zürich 0" in text_of(page, "#facts")
    assert page.run("const d = document.querySelector('dialog'); return d.scrollWidth <= d.clientWidth")
    page.save(tmp_path / "details.png")


def test_what_a_device_wrote_stays_text(page, cli, tmp_path):
    (folder := tmp_path / "reports").mkdir()
    fleets.nasty(folder)
    Reporter(folder, "long").send(on="W" * 300, hostname="W" * 300, error="W" * 300)
    (folder / "<b>name").write_text("junk")
    cli("fleet", "--reports", folder, "--html", file := tmp_path / "f.html", env=fleets.environment(tmp_path))
    resize(page, 360, 1500)
    page.open(file.as_uri())
    names = page.run(FIRST_CELLS)
    assert {fleets.NASTY[0], fleets.NASTY[4], "__proto__", "<b>name"} <= set(names)
    assert "\\u001b[2J\\u009b\\u000d\n\\u202egnp.exe" in names
    assert fits(page, 360)
    for number in range(1, len(names) + 1):
        page.click(f"#rows tr:nth-child({number})")
        assert page.run("return document.querySelectorAll('img, script').length") == 2
        page.click("#close")
    assert page.run("return document.title") == "Fleet: 7 devices, 8 need attention"
    assert page.call("/se/log", {"type": "browser"}) == []

    # Even a mistake in the page's own script could not make markup of it.
    attempt = "try { document.body.innerHTML = '<b>'; return 'done' } catch (error) { return error.name }"
    assert page.run(attempt) == "TypeError"
