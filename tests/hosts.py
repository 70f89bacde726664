"""A real S3 server and a real sshd. A client has Debian's rclone, the oldest in use."""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager

import conda_forge
import containers
from abupdate.host import tools
from sites import free_port, listening
from trees import put

SECRET = "a-secret-for-the-tests"


def _client(work):
    (programs := work / "bin").mkdir(parents=True)
    (programs / "rclone").symlink_to(tools.tree_of(containers.PACKAGES).tree / "usr/bin/rclone")
    own = {
        name: text for name, text in os.environ.items() if not name.startswith(("AWS_", "RCLONE_", "SSH_"))
    }
    # No client may find this machine's logins, or ask a cloud's metadata service for one.
    own |= dict.fromkeys(("RCLONE_CONFIG", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    return {**own, "PATH": f"{programs}:{os.environ['PATH']}", "AWS_EC2_METADATA_DISABLED": "true"}


@contextmanager
def s3(work, *, login=True):
    """Gives the bucket's folder, and a client's environment. Without `login`, anyone may read it."""
    (bucket := work / "buckets/updates").mkdir(parents=True)
    port = free_port()
    options = [
        f"--addr=127.0.0.1:{port}",
        "--dir-cache-time=50ms",  # with 0, it spins
        "-vv",
        f"--log-file={work}/log",
        f"--config={os.devnull}",
    ]
    options += [f"--auth-key=maker,{SECRET}"] if login else []
    with listening([conda_forge.program("rclone"), "serve", "s3", *options, bucket.parent], port):
        variables = {"AWS_ACCESS_KEY_ID": "maker", "AWS_SECRET_ACCESS_KEY": SECRET}
        yield bucket, {**_client(work), **variables, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}


@contextmanager
def sshd(work, more=""):
    """Gives the start of a URL, and a client's environment, in which work/ssh_config is ssh's only one."""
    environment, port = _client(work), free_port()
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / name], check=True)
    known = put(work, "known_hosts", f"[127.0.0.1]:{port} {(work / 'host.pub').read_text()}")
    lines = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {work}/host", f"AuthorizedKeysFile {work}/user.pub"]
    lines += ["StrictModes no", "PidFile none", "UsePAM yes", "Subsystem sftp internal-sftp"]
    lines += ["PerSourcePenalties no", more]
    start = 'mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec /usr/sbin/sshd -D -f "$0" -E "$1"'
    command = tools.tree_of(containers.PACKAGES).command(
        "sh", "-c", start, put(work, "config", "\n".join(lines)), work / "log"
    )
    # ssh takes no variable for its configuration, not even HOME.
    config = put(work, "ssh_config", f"UserKnownHostsFile {known}\nIdentityFile {work}/user\n")
    ssh = shlex.join([shutil.which("ssh"), "-F", str(config)])
    put(work, "bin/ssh", f'#!/bin/sh\nexec {ssh} "$@"\n', 0o755)
    with listening(command, port):
        yield f"ssh://root@127.0.0.1:{port}", environment
