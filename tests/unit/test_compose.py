"""How a device judges its Compose services. The vm tier shows that systemd and Podman answer like this."""

import json

import pytest

from abupdate import compose
from abupdate.build.compose import images
from abupdate.errors import Error
from trees import put


def seen(state="running", *, restarts=0, health=None, result="success"):
    unit = {"SubState": state, "Result": result, "NRestarts": str(restarts)}
    unit |= {"ActiveEnterTimestampMonotonic": "1", "ExecMainExitTimestampMonotonic": "1"}
    check = {"Test": ["CMD", "check"]} if health else None
    status = {"Status": health, "Log": [{"Output": "no\nanswer"}]}
    return unit, {"Config": {"Healthcheck": check}, "State": {"Health": status}}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Each round has what is seen of the app and of the database. Returns how many were left unseen."""

    def run(*rounds):
        left = list(rounds)
        for name in ("app", "db"):
            put(
                tmp_path,
                f"{compose.RELEASE}/{name}/{compose.PLAN}",
                json.dumps({"variables": {}, "needed_files": []}),
            )
        monkeypatch.setattr(compose.time, "sleep", lambda seconds: None)
        monkeypatch.setattr(
            compose, "_observe", lambda plans: [(n, *s) for n, s in zip(plans, left.pop(0), strict=True)]
        )
        compose.wait(tmp_path, ["app", "db"])
        return len(left)

    return run


def test_a_service_may_crash_until_its_database_is_up(judge):
    early = [(seen("auto-restart", restarts=count), seen(health="starting")) for count in range(9)]
    assert judge(*early, (seen(restarts=9), seen(health="healthy"))) == 0
    late = [(seen("auto-restart", restarts=count), seen(health="healthy")) for count in range(9, 13)]
    with pytest.raises(Error, match="the service app keeps ending"):
        judge(*early, *late)


def test_one_that_has_finished_passes_and_one_that_is_unhealthy_or_has_failed_does_not(judge):
    assert judge((seen("start-pre"), seen()), (seen("exited"), seen())) == 0
    with pytest.raises(Error, match="the service db is unhealthy: no answer"):
        judge((seen(), seen(health="unhealthy")))
    with pytest.raises(Error, match="the service app has failed"):
        judge((seen("failed", result="exit-code"), seen()))


@pytest.mark.parametrize(
    ("target", "expected"), [("", ["golang:1.24", "team/tools", "ui"]), ("dev", ["docker", "golang:1.24"])]
)
def test_the_bases_of_a_dockerfile_are_those_that_its_target_needs(target, expected):
    dockerfile = """\
# syntax=docker/dockerfile:1
ARG VERSION=1.0
from --platform=$BUILDPLATFORM \\
    golang:${VERSION} AS Build
RUN <<EOF
from a import b
EOF
FROM build as dev
COPY --from=docker / /
FROM scratch
COPY --from=0 /a /a
COPY --chown=1 --from=ui /b /b
RUN --mount=type=bind,from=team/tools,target=/t true
"""
    assert images.bases(dockerfile, {"VERSION": "1.24"}, target) == expected
