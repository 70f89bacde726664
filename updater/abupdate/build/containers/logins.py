"""The registry logins of whoever runs the build, also under sudo."""

import base64
import json
import os
import pwd
import re
import shutil
from pathlib import Path
from typing import Any

from abupdate import parsing, progress
from abupdate.errors import Code, Error, printable
from abupdate.process import run

_DOCKER_HUB = "https://index.docker.io/v1/"  # the name under which Docker keeps the login of docker.io
_PATIENCE = 120  # a helper may ask for a passphrase


def _caller() -> int:
    return int(os.environ.get("SUDO_UID", os.getuid()))


def home() -> Path:
    return Path(pwd.getpwuid(_caller()).pw_dir) if "SUDO_UID" in os.environ else Path.home()


def _files() -> list[Path]:
    """In the order in which Podman asks them."""
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(named)]
    return [
        Path(os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{_caller()}"), "containers/auth.json"),
        Path(f"/run/containers/{_caller()}/auth.json"),
        home() / ".config/containers/auth.json",
        Path(os.environ.get("DOCKER_CONFIG", home() / ".docker"), "config.json"),
    ]


def _read(file: Path, server: str) -> tuple[dict[str, Any], str | None]:
    """The logins in a file, and the helper that it names for this server."""
    try:
        found = json.loads("\n".join(parsing.all_lines(file.read_bytes(), file)).strip() or "{}")
        helpers = found.get("credHelpers") or {}
        helper = helpers.get(server) or (server == "docker.io" and helpers.get(_DOCKER_HUB))
        logins = {name: login for name, login in (found.get("auths") or {}).items() if login.get("auth")}
        return logins, helper or found.get("credsStore")
    except (ValueError, AttributeError):
        hint = "Delete it, and run 'podman login' or 'docker login' again."
        raise Error(f"{file} is no file of registry logins", hint=hint, code=Code.INVALID_ARGUMENT) from None


def _ask(helper: str, server: str) -> dict[str, str] | None:
    """The helper lies outside the tool tree, and its keyring is the caller's, so skopeo cannot run it."""
    name, environment = f"docker-credential-{helper}", {**os.environ, "HOME": str(home())}
    # sudo has replaced the caller's PATH.
    environment["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{home()}/.local/bin:{home()}/bin"
    if not (program := shutil.which(name, path=environment["PATH"])):
        progress.warn(printable(f"there is no login for {server}, since {name} is not in the PATH"))
        return None
    command = [program, "get"]
    if (caller := _caller()) != os.getuid():
        user = pwd.getpwuid(caller)
        command = ["setpriv", f"--reuid={caller}", f"--regid={user.pw_gid}", "--init-groups", *command]
        environment |= {"USER": user.pw_name, "LOGNAME": user.pw_name}
        runtime = environment.setdefault("XDG_RUNTIME_DIR", f"/run/user/{caller}")
        environment.setdefault("DBUS_SESSION_BUS_ADDRESS", f"unix:path={runtime}/bus")
    asked = (_DOCKER_HUB if server == "docker.io" else server).encode()
    result = run(*command, stdin=asked, environment=environment, check=False, secret=True, timeout=_PATIENCE)
    try:
        answer = json.loads(result.stdout)
        user_name, secret = answer["Username"], answer["Secret"]
    except (ValueError, KeyError, TypeError):
        said = (result.stderr or result.stdout if result.returncode else b"").decode(errors="replace").strip()
        if "credentials not found" not in said:  # the image may be public, so the build goes on
            progress.warn(printable(f"{name} gave no login for {server}: {said[:200] or 'no answer'}"))
        return None
    if user_name == "<token>":
        return {"auth": base64.b64encode(b"<token>:").decode(), "identitytoken": secret}
    return {"auth": base64.b64encode(f"{user_name}:{secret}".encode()).decode()} if secret else None


def for_server(server: str) -> bytes:
    """An auth.json for skopeo. It has the stored logins of other servers too, which may be mirrors."""
    logins: dict[str, Any] = {}
    for file in filter(Path.exists, _files()):
        stored, helper = _read(file, server)
        if helper and server not in logins and (login := _ask(helper, server)):
            logins[server] = login
        for name, login in stored.items():
            host = re.sub(r"^https?://([^/]*).*", r"\1", name)
            logins.setdefault("docker.io" if host == "index.docker.io" else host, login)
    return json.dumps({"auths": logins}).encode()
