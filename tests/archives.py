"""Small Debian archives, and a web server for them."""

import hashlib
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from trees import put

DATE, STAMP = "Tue, 01 Dec 2026 08:00:00 UTC", "20261201T080000Z"


def _sums(path, name):
    return hashlib.sha256(data := path.read_bytes()).hexdigest(), len(data), name


def write(
    folder,
    packages,
    *,
    suite="trixie",
    label="Debian",
    date=DATE,
    content="the same",
    valid_until=None,
    component="main",
):
    """Each package is NAME=VERSION, and has a source package of that name and version."""
    indexes = {"binary-arm64/Packages": "", "source/Sources": ""}
    for name, version in (package.split("=") for package in packages):
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: -\nDescription: -\n"
        work, stem = folder / ".work" / name, f"{name}_{version.rpartition(':')[2]}"
        put(work, "DEBIAN/control", control)
        put(work, f"usr/share/{name}", f"{content} {version}")
        source = put(folder, f"pool/main/{stem}.dsc", f"the source of {stem}")
        deb = source.with_name(f"{stem}_all.deb")
        subprocess.run(
            ["dpkg-deb", "--build", work, deb],
            check=True,
            capture_output=True,
            env={"SOURCE_DATE_EPOCH": "1", "PATH": "/usr/bin"},
        )
        indexes["binary-arm64/Packages"] += (
            control + "SHA256: {}\nSize: {}\nFilename: pool/main/{}\n\n".format(*_sums(deb, deb.name))
        )
        indexes["source/Sources"] += f"Package: {name}\nVersion: {version}\nDirectory: pool/main\n"
        indexes["source/Sources"] += "Checksums-Sha256:\n {} {} {}\n\n".format(*_sums(source, source.name))
    rows = (
        " {} {} {}\n".format(
            *_sums(put(folder, f"dists/{suite}/{component}/{name}", text), f"{component}/{name}")
        )
        for name, text in indexes.items()
    )
    fields = f"Origin: Debian\nLabel: {label}\nCodename: {suite}\nDate: {date}\n"
    fields += f"Components: {component}\nArchitectures: arm64\n"
    fields += f"Valid-Until: {valid_until}\n" if valid_until else ""
    put(folder, f"dists/{suite}/Release", f"{fields}SHA256:\n{''.join(rows)}")


class _Quiet(SimpleHTTPRequestHandler):
    def send_head(self):
        del self.headers["If-Modified-Since"]  # a test changes an archive within a second
        return super().send_head()

    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
