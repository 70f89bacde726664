"""Container images made by hand, the real registry, and the real Podman. Run this module to fetch those."""

import base64
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import urllib.request
from contextlib import contextmanager

import zstandard

from abupdate.build.compose import model
from abupdate.host import tools
from sites import free_port, listening
from trees import put

PACKAGES = ["apache2-utils", "ca-certificates", "crun", "docker-registry", "podman", "promtool"]
PACKAGES += ["openssh-server", "rclone"]  # for publishing; a tree of their own would take longer
LOGIN = base64.b64encode(b"maker:password").decode()
_OCI, _DOCKER = "application/vnd.oci.image", "application/vnd.docker"


def layer(*members):
    """Each member is a name, a content, and more fields of its header. A folder's name ends in /."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content, fields in members:
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(content), 1_700_000_000
            if name.endswith("/"):
                header.type, header.mode = tarfile.DIRTYPE, 0o755
            for field, value in fields.items():
                setattr(header, field, value)
            archive.addfile(header, io.BytesIO(content))
    return data.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def oci_folder(folder, data, **config):
    """An image of one layer, for Image=oci:FOLDER."""

    def blob(content, kind):
        put(folder, f"blobs/sha256/{digest(content)[7:]}", content)
        return {"mediaType": f"{_OCI}.{kind}", "digest": digest(content), "size": len(content)}

    rootfs = {"type": "layers", "diff_ids": [digest(data)]}
    text = json.dumps({"os": "linux", "architecture": "arm64", "config": config, "rootfs": rootfs}).encode()
    parts = {"config": blob(text, "config.v1+json"), "layers": [blob(data, "layer.v1.tar")]}
    manifest = blob(json.dumps({"schemaVersion": 2, **parts}).encode(), "manifest.v1+json")
    put(folder, "index.json", json.dumps({"schemaVersion": 2, "manifests": [manifest]}))
    put(folder, "oci-layout", '{"imageLayoutVersion": "1.0.0"}')


class Registry:
    def __init__(self, port):
        self.host = f"127.0.0.1:{port}"

    def _send(self, method, url, data=b"", kind="application/octet-stream"):
        headers = {"Authorization": f"Basic {LOGIN}", "Content-Type": kind}
        with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)) as response:
            return response.headers

    def _blob(self, data, kind):
        place = self._send("POST", f"http://{self.host}/v2/app/blobs/uploads/")["Location"]
        self._send("PUT", f"{place}&digest={digest(data)}", data)
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def _manifest(self, tag, kind, **fields):
        data = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields}).encode()
        self._send("PUT", f"http://{self.host}/v2/app/manifests/{tag}", data, kind)
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def push(self, tag, layers, *, architecture="arm64", docker=False, **config):
        """In Docker's format with gzip, or in OCI's with zstd."""
        platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": [digest(data) for data in layers]}
        history = [{"created": "2025-01-01T00:00:00Z"} for _ in layers]  # Buildah's cache goes by it
        text = json.dumps({**platform, "config": config, "rootfs": rootfs, "history": history}).encode()
        if docker:
            kind, config_kind = (
                f"{_DOCKER}.distribution.manifest.v2+json",
                f"{_DOCKER}.container.image.v1+json",
            )
            blobs = [
                self._blob(gzip.compress(data, 1), f"{_DOCKER}.image.rootfs.diff.tar.gzip") for data in layers
            ]
        else:
            kind, config_kind = f"{_OCI}.manifest.v1+json", f"{_OCI}.config.v1+json"
            blobs = [self._blob(zstandard.compress(data), f"{_OCI}.layer.v1.tar+zstd") for data in layers]
        return {
            **self._manifest(tag, kind, config=self._blob(text, config_kind), layers=blobs),
            "platform": platform,
        }

    def push_index(self, tag, *images):
        return self._manifest(tag, f"{_OCI}.index.v1+json", manifests=images)


@contextmanager
def registry(work):
    """It asks for a login, which is in work/auth.json."""
    port, tree = free_port(), tools.tree_of(PACKAGES)
    subprocess.run(
        tree.command("htpasswd", "-Bbc", work / "users", "maker", "password"), check=True, capture_output=True
    )
    settings = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(work / "blobs")}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "tests", "path": str(work / "users")}},
    }
    put(work, "auth.json", json.dumps({"auths": {f"127.0.0.1:{port}": {"auth": LOGIN}}}))
    with listening(
        tree.command("docker-registry", "serve", put(work, "registry.yml", json.dumps(settings))), port
    ):
        yield Registry(port)


def podman(work, script, *arguments, stores=()):
    """Runs a script in which Podman has a store of its own, and sees nothing of this machine's."""
    storage = '[storage]\ndriver="overlay"\nrunroot="/run/store"\ngraphroot="/var/lib/store"\n'
    storage += f"[storage.options]\nadditionalimagestores={json.dumps(list(map(str, stores)))}\n"
    engine = '[engine]\nlock_type="file"\nevents_logger="none"\ncgroup_manager="cgroupfs"\n'
    variables = [
        f"CONTAINERS_STORAGE_CONF={put(work, 'storage.conf', storage)}",
        f"CONTAINERS_CONF={put(work, 'containers.conf', engine)}",
    ]
    apart = 'mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var/lib; exec "$@"'
    command = tools.tree_of(PACKAGES).command("env", *variables, "sh", "-ec", script, "sh", *arguments)
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", apart, "sh", *command], capture_output=True, text=True
    )
    assert not result.returncode, result.stderr
    return result.stdout


if __name__ == "__main__":
    tools.tree_of(model.PACKAGES)
    tools.tree_of(PACKAGES)
