"""The real hawkBit and node_exporter. Run this module to fetch them; they have a Debian tree of their own."""

import base64
import hashlib
import json
import os
import re
import subprocess
import time
import urllib.request
import zipfile
from contextlib import contextmanager

from abupdate.host import cache, tools
from sites import free_port, listening

PACKAGES = ["libmaven3-core-java", "openjdk-25-jre-headless", "prometheus-node-exporter"]
JAR = "org/eclipse/hawkbit/hawkbit-update-server/1.2.1/hawkbit-update-server-1.2.1.jar"
SHA256 = "661ccb544d88a68bbf8866f6cc99cc44dfa06ce4200df227f41a1d3e8d5d764a"
GATEWAY_TOKEN = "a-token-for-the-tests"


def _repository():
    """Maven's own default, unless another is named."""
    if named := os.environ.get("ABUPDATE_MAVEN_REPOSITORY"):
        return named.rstrip("/")
    with zipfile.ZipFile(tools.tree_of(PACKAGES).tree / "usr/share/java/maven3-model-builder.jar") as maven:
        return re.search(r"<url>(.*?)</url>", maven.read("org/apache/maven/model/pom-4.0.0.xml").decode())[1]


def jar():
    path = cache.folder("hawkbit") / f"{SHA256[:16]}.jar"
    with cache.locked("hawkbit"):
        if not path.exists():
            with urllib.request.urlopen(f"{_repository()}/{JAR}", timeout=300) as response:
                data = response.read()
            assert hashlib.sha256(data).hexdigest() == SHA256
            path.with_suffix(".part").write_bytes(data)
            path.with_suffix(".part").rename(path)
    return path


def scraped(folder):
    """What node_exporter makes of a folder of metrics."""
    port = free_port()
    options = [
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={folder}",
    ]
    command = tools.tree_of(PACKAGES).command(
        "prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{port}", *options
    )
    with listening(command, port), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")


class HawkBit:
    """Its Management API."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/DEFAULT"

    def call(self, method, path, values=None, kind="application/json"):
        body = values if values is None or isinstance(values, bytes) else json.dumps(values).encode()
        headers = {
            "Authorization": f"Basic {base64.b64encode(b'admin:admin').decode()}",
            "Content-Type": kind,
        }
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/rest/v1/{path}", body, headers, method=method
        )
        try:
            with urllib.request.urlopen(request, timeout=300) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read()) from None

    def get(self, path):
        return self.call("GET", path)

    def configure(self, name, value):
        self.call("PUT", f"system/configs/{name}", {"value": value})

    def upload(self, *bundles):
        """Returns the number of a distribution set that has these files."""
        names = {"name": bundles[0].name, "version": os.urandom(4).hex(), "type": "os"}
        [module] = self.call("POST", "softwaremodules", [names])
        for bundle in bundles:
            boundary = os.urandom(16).hex()
            field = f'Content-Disposition: form-data; name="file"; filename="{bundle.name}"'
            head = f"--{boundary}\r\n{field}\r\n\r\n"
            form = head.encode() + bundle.read_bytes() + f"\r\n--{boundary}--\r\n".encode()
            kind = f"multipart/form-data; boundary={boundary}"
            self.call("POST", f"softwaremodules/{module['id']}/artifacts", form, kind)
        return self.call("POST", "distributionsets", [{**names, "modules": [{"id": module["id"]}]}])[0]["id"]

    def assign(self, target, *bundles, **options):
        """Returns the path of the action."""
        answer = self.call("POST", f"targets/{target}/assignedDS", [{"id": self.upload(*bundles), **options}])
        return f"targets/{target}/actions/{answer['assignedActions'][0]['id']}"

    def history(self, action):
        """The kind and the text of each step, the oldest first."""
        steps = self.get(f"{action}/status?sort=id:ASC&limit=500")["content"]
        return [(step["type"], "\n".join(step["messages"])) for step in steps]

    def wait_for(self, path, status):
        deadline = time.monotonic() + 300
        while (found := self.get(path)["status"]) != status:
            assert time.monotonic() < deadline, f"{path} is {found}"
            time.sleep(0.5)


@contextmanager
def hawkbit(work):
    port = free_port()
    settings = {
        "server.address": "127.0.0.1",
        "server.port": port,
        "hawkbit.dmf.enabled": "false",
        "hawkbit.controller.minPollingTime": "00:00:10",
        "hawkbit.controller.maxPollingTime": "PT48H",
    }
    # Without its optimising compiler, Java starts in half the time.
    java = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Djava.io.tmpdir={work}", "-jar", jar()]
    command = tools.tree_of(PACKAGES).command(
        *java, *(f"--{name}={value}" for name, value in settings.items())
    )
    with (
        (work / "log").open("w") as log,
        listening(command, port, cwd=work, stdout=log, stderr=subprocess.STDOUT),
    ):
        server = HawkBit(port)
        server.configure("authentication.targettoken.enabled", True)
        server.configure("authentication.gatewaytoken.enabled", True)
        server.configure("authentication.gatewaytoken.key", GATEWAY_TOKEN)
        yield server


if __name__ == "__main__":
    tools.tree_of(PACKAGES)
    jar()
