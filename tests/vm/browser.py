"""The real Chromium, through WebDriver. Run this module to fetch it."""

import json
import os
import subprocess
import time
import urllib.request
from base64 import b64decode
from contextlib import contextmanager

from abupdate.host import tools
from sites import free_port, listening

PACKAGES = ["ca-certificates", "chromium", "chromium-driver", "fonts-dejavu-core"]
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


class Browser:
    def __init__(self, port, profile):
        self._url = f"http://127.0.0.1:{port}/session"
        flags = [*FLAGS.split(), f"user-data-dir={profile}", *(["no-sandbox"] if not os.geteuid() else [])]
        flags.append("host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1")
        options = {"goog:chromeOptions": {"args": flags}}
        self._url += "/" + self.call("", {"capabilities": {"alwaysMatch": options}})["sessionId"]

    def call(self, path, values=None, method=None):
        body = None if values is None else json.dumps(values).encode()
        with urllib.request.urlopen(
            urllib.request.Request(self._url + path, body, method=method)
        ) as response:
            return json.load(response)["value"]

    def open(self, url):
        self.call("/url", {"url": url})

    def click(self, selector):
        [element] = self.call("/element", {"using": "css selector", "value": selector}).values()
        self.call(f"/element/{element}/click", {})

    def run(self, script):
        return self.call("/execute/sync", {"script": script, "args": []})

    def wait_for(self, text, timeout=600):
        end = time.monotonic() + timeout
        while text not in (shown := self.run("return document.body.innerText")):
            assert time.monotonic() < end, shown
            time.sleep(0.2)

    def save(self, path):
        path.write_bytes(b64decode(self.call("/screenshot")))


@contextmanager
def browser(work):
    port = free_port()
    command = tools.tree_of(PACKAGES).command("env", f"HOME={work}", "chromedriver", f"--port={port}")
    with listening(command, port, stdout=subprocess.DEVNULL):
        running = Browser(port, work / "profile")
        try:
            yield running
        finally:
            running.call("", method="DELETE")


if __name__ == "__main__":
    tools.tree_of(PACKAGES)
