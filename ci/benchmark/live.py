"""How long a template's application is down for a changed line, as a client outside the guest sees it."""

import http.client
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from abupdate.process import run
from abupdate.vm import Machine, prepare_disk
from benchmark.meter import Figures
from benchmark.ours import CHECKOUT

PAGES = {"python": "app/main.py", "container": "app/www/index.html"}
_PAUSE, _PATIENCE = 0.1, 900  # seconds


def _page(port: int) -> str:
    with suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
        connection.request("GET", "/")
        return connection.getresponse().read().decode()
    return ""


def _downtime(port: int, old: str, new: str, start: Callable[[], object]) -> float:
    """From the old page's last answer to the new page's first."""

    def poll() -> float:
        last = began = time.perf_counter()
        while new not in (page := _page(port)):
            last = time.perf_counter() if old in page else last
            assert last - began < _PATIENCE > time.perf_counter() - last, "the new page has not come"
            time.sleep(_PAUSE)
        return time.perf_counter() - last

    with ThreadPoolExecutor() as pool:
        result = pool.submit(poll)
        start()
        return result.result()


def measure(work: Path, template: str, runs: int) -> Figures:
    """Reboots and live trials take turns, in one guest."""
    project, command = work / template, CHECKOUT / "ci/abupdate"
    run(command, "init", project, "--template", template, environment=os.environ)
    text = (page := project / PAGES[template]).read_text()
    for version in range(1, 2 * runs + 2):
        page.write_text(text.replace("Hello", f"Hello {version}."))
        options = [f"--version={version}", *["--no-image"] * (version > 1)]
        run("env", "--chdir", project, command, "build", *options, environment=os.environ)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    card = prepare_disk(project / f"mkosi.output/{template}-development_1.img", work / f"{template}.img")
    times: dict[str, list[float]] = {"reboot": [], "live": []}
    with Machine(card, work / f"{template}-machine", forwards={port: 8080}) as device:
        device.boot()
        starts: dict[str, Callable[[], object]] = {
            "reboot": device.reboot,
            "live": lambda: device.abupdate("activate"),
        }
        for version, way in enumerate([*starts] * runs, 2):
            device.apply(project / f"mkosi.output/{template}_{version}.abu")
            times[way].append(_downtime(port, f"Hello {version - 1}.", f"Hello {version}.", starts[way]))
            assert (device.expect_release(str(version))["booted"] == str(version)) == (way == "reboot")
    return {way: statistics.median(seconds) for way, seconds in times.items()}
