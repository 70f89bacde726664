"""Running the jobs of a project's GitHub workflow here: its own steps, as an ordinary user with sudo.

The runner has a disk of the size that GitHub promises, and changes nothing outside it.
"""

import os
import re
import subprocess
import threading
from contextlib import contextmanager
from functools import reduce

import yaml

from abupdate.host import cache, tools
from trees import put

DISK = 14 * 10**9
USER = "abupdate-runner"

# Takes the runner's disk, the cache, and the command.
_ENTER = f"""
disk=$1 cache=$2; shift 2
mount -t overlay -o "lowerdir=/etc,upperdir=$disk/etc,workdir=$disk/overlay" etc /etc
mount --bind "$disk/bin" /usr/local/bin
mkdir -p /var/cache/abupdate && mount --bind "$cache" /var/cache/abupdate
mount --bind "$disk" /mnt && mount --bind /mnt/tmp /var/tmp && mount --bind /mnt/tmp /tmp
id {USER} >/dev/null 2>&1 || useradd --home-dir /mnt/home {USER}
echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/runner
[ "$(stat -c %U /mnt/home)" = {USER} ] || chown -R {USER}: /mnt/home
cd /mnt/home/app
exec setpriv --reuid={USER} --regid={USER} --init-groups "$@"
"""


def _value(expression, context):
    """The few forms of expression that the workflow has."""
    if " && " in expression:
        return reduce(lambda a, b: a and b, (_value(part, context) for part in expression.split(" && ")))
    if " == " in expression:
        left, right = (_value(part, context) for part in expression.split(" == "))
        return left == right
    if call := re.fullmatch(r"format\('(.*)', (\S+)\)", expression):
        return call[1].format(_value(call[2], context))
    assert re.fullmatch(r"'[^']*'|[\w.]+", expression), expression
    return expression.strip("'") if expression[0] == "'" else context.get(expression, "")


def _expanded(text, context):
    return re.sub(r"\$\{\{ (.*) \}\}", lambda match: _value(match[1], context), text)


class Runner:
    """Its own paths start with /mnt, where it has `disk`."""

    def __init__(self, disk, own_cache):
        self.disk, self.project, self._cache, self.peak = disk, disk / "home/app", own_cache, 0
        for name in ("etc", "overlay", "bin", "tmp", "home/temp", "home/app"):
            (disk / name).mkdir(parents=True)
        (disk / "tmp").chmod(0o1777)
        put(disk, "bin/gh", '#!/bin/sh\necho "$@" >>"$RUNNER_TEMP/gh"\n', 0o755)  # there is no GitHub

    def shell(self, script, variables):
        proxies = {name: text for name, text in os.environ.items() if name.endswith("_proxy")}
        environment = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin", "HOME": "/mnt/home", **proxies}
        environment |= {
            "RUNNER_TEMP": "/mnt/home/temp",
            "GITHUB_OUTPUT": "/mnt/home/temp/output",
            **variables,
        }
        enter = ["unshare", "--mount", "sh", "-ec", _ENTER, "sh", self.disk, self._cache]
        command = [*enter, "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        result = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert not result.returncode, f"{script}\n{result.stdout[-9000:]}"
        return result.stdout

    def _read(self, name):
        return yaml.safe_load((self.project / name).read_text())

    def _steps(self, job):
        for step in job["steps"]:
            if step.get("uses", "").startswith("./"):
                inputs = {f"inputs.{name}": text for name, text in step.get("with", {}).items()}
                for inner in self._read(f"{step['uses']}/action.yml")["runs"]["steps"]:
                    yield {
                        **inner,
                        "env": {name: _expanded(text, inputs) for name, text in inner["env"].items()},
                    }
            else:
                yield step

    def _act(self, step, context):
        """What GitHub's own actions do. A checkout starts each job, which has a new machine."""
        given = {name: _expanded(str(text), context) for name, text in step.get("with", {}).items()}
        if "checkout" in step["uses"]:
            script = "cd .. && sudo rm -rf app temp/venv && git clone -q origin.git app"
            script += ' && git -C app checkout -q "$REF"'
            self.shell(script, {"REF": given.get("ref") or context["github.ref_name"]})
        elif "upload" in step["uses"]:
            self.shell("mkdir ../artifact && cp $FILES ../artifact", {"FILES": given["path"]})
        else:
            self.shell('cp -rT ../artifact "$PLACE"', {"PLACE": given["path"]})

    def trigger(self, context):
        """Runs the jobs of one event, and returns what they have printed.

        As GitHub does with an environment's secrets, it gives those only to a job that names one.
        """
        workflow, printed = self._read(".github/workflows/release.yml"), ""
        context = {"github.event.repository.default_branch": "main", "github.ref_name": "main", **context}
        commit = self.shell('git -C ../origin.git rev-parse "$REF"', {"REF": context["github.ref_name"]})
        github = {"GITHUB_REF_NAME": context["github.ref_name"], "GITHUB_SHA": commit.strip()}
        for job in (job for job in workflow["jobs"].values() if _value(job["if"], context)):
            seen = {n: text for n, text in context.items() if "environment" in job or "secrets." not in n}
            for step in (step for step in self._steps(job) if _value(step.get("if", "'yes'"), seen)):
                if "uses" in step:
                    self._act(step, seen)
                    continue
                variables = {**workflow["env"], **step.get("env", {})}
                variables = {name: _expanded(text, seen) for name, text in variables.items()}
                printed += self.shell(step["run"], variables | github)
                if (output := self.disk / "home/temp/output").exists():
                    pairs = (line.split("=") for line in output.read_text().splitlines())
                    seen |= {f"steps.{step['id']}.outputs.{name}": value for name, value in pairs}
                    output.unlink()
        return printed

    def watch_space(self, done):
        while not done.wait(1):
            space = os.statvfs(self.disk)
            self.peak = max(self.peak, (space.f_blocks - space.f_bfree) * space.f_frsize)


@contextmanager
def runner(work, *, cold):
    """Unless it is `cold`, it has this machine's cache."""
    (disk := work / "disk").mkdir()
    with (image := work / "disk.img").open("wb") as file:
        file.truncate(DISK)
    subprocess.run(tools.ensure().command("mkfs.ext4", "-q", "-m0", "-O", "^has_journal", image), check=True)
    subprocess.run(["mount", "-o", "loop,discard", image, disk], check=True)
    done = threading.Event()
    try:
        (disk / "cache").mkdir(0o700)
        made = Runner(disk, disk / "cache" if cold else cache.folder())
        threading.Thread(target=made.watch_space, args=(done,)).start()
        yield made
    finally:
        done.set()
        subprocess.run(["umount", "--lazy", disk], check=True)
        image.unlink()
