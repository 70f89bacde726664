"""What a maker does at a workstation."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from abupdate.encode.writer import write_delta
from abupdate.host import cache
from abupdate.release.bundle import open_bundle
from abupdate.release.opening import reader_of
from abupdate.signing import keys
from trees import put

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout[-9000:] + result.stderr
    return result.stdout


def commit(folder):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        run("git", *command.split(), cwd=folder)


def install(scratch):
    """The environments of abupdate from a wheel, and from a git URL."""
    source = scratch / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "mkosi.output", "mkosi.cache"))
    commit(source)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", scratch, cwd=source)
    environments = []
    for name, origin in (("wheel", *scratch.glob("*.whl")), ("git", f"git+{source.as_uri()}")):
        site = scratch / name
        run("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, origin)
        variables = {"PYTHONPATH": str(site), "PATH": f"{site}/bin:{os.environ['PATH']}"}
        environments.append({**os.environ, **variables})
    shutil.rmtree(source)
    return environments


def build(project, environment, version, *options):
    """Returns the answer in JSON, and in "log" what mkosi has said."""
    command = ["abupdate", "build", "--json", "--version", version, *options]
    with cache.locked("tests-build"):
        made = json.loads(run(*command, cwd=project, env=environment))
        slot = Path(made["tree"]).parents[1].name
        return {**made, "log": (cache.folder("logs") / f"{slot}.log").read_text()}


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


class Project:
    def __init__(self, scratch, template):
        self.folder, (self.environment, _) = scratch / "app", install(scratch)
        run("abupdate", "init", self.folder, "--template", template, env=self.environment)

    def build(self, version, *options):
        return build(self.folder, self.environment, version, *options)

    def bundle(self, version):
        return self.folder / f"mkosi.output/app_{version}.abu"

    def files(self, version):
        with open_bundle(str(self.bundle(version)), None) as bundle:
            return {entry.path.decode(): entry for entry in reader_of(bundle).manifest.entries}

    def delta(self, old, new):
        key = keys.load_private(self.folder / ".abupdate/development.key")
        write_delta(self.bundle(old), self.bundle(new), self.folder / "delta.abu", [key])
        return (self.folder / "delta.abu").stat().st_size

    def test(self, more):
        """Runs the project's own test, with further lines at its end."""
        put(self.folder, "test_rollback.py", (self.folder / "test_rollback.py").read_text() + more)
        assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=self.folder, env=self.environment)
