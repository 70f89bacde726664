"""What `init` writes has to work on another machine."""

import subprocess
import sys

import yaml

from abupdate import __version__


def test_a_project_from_a_checkout_carries_the_abupdate_that_its_ci_installs(cli, tmp_path):
    """And so does one from the abupdate that is installed in that way."""
    cli("init", tmp_path / "first")
    [wheel] = (
        line for line in (tmp_path / "first/requirements.txt").read_text().splitlines() if line[0] == "."
    )
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--target",
        tmp_path / "site",
        wheel,
    ]
    subprocess.run(pip, cwd=tmp_path / "first", check=True, capture_output=True)
    command = [tmp_path / "site/bin/abupdate", "init", tmp_path / "second"]
    subprocess.run(command, env={"PYTHONPATH": tmp_path / "site"}, check=True, capture_output=True)
    assert __version__ in wheel
    assert (tmp_path / "second" / wheel).stat().st_size > 0.99 * (tmp_path / "first" / wheel).stat().st_size
    assert (tmp_path / "second/mkosi.extra/usr/share/hello/index.html").exists()


def test_only_protected_jobs_have_secrets_and_they_run_nothing_of_the_project_s(cli, tmp_path):
    cli("init", tmp_path / "app")
    jobs = yaml.safe_load((tmp_path / "app/.github/workflows/release.yml").read_text())["jobs"]
    with_secrets = {name: job for name, job in jobs.items() if "secrets." in str(job)}
    assert with_secrets.keys() == {"publish", "promote", "rollout"}
    assert "SIGNING_KEY" not in str(jobs["rollout"])
    for name, job in with_secrets.items():
        scripts = " ".join(step.get("run", "") for step in job["steps"])
        assert [word for word in ("build", "baseline", "pytest", "sudo") if word in scripts] == []
        assert job["environment"] == ("rollout" if name == "rollout" else "release")
        assert "default_branch" in job["steps"][0]["with"]["ref"]
