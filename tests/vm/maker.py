"""What a maker does at a workstation."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from abupdate.host import cache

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
        return {**made, "log": (cache.folder("logs") / "build.log").read_text()}


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
