"""A Compose file, as Compose's own program reads it, but without any value that git ignores."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abupdate import compose, parsing, progress
from abupdate.build.project.ignored import Ignored
from abupdate.errors import Code, Error, printable
from abupdate.host.tools import Tools
from abupdate.process import Argument, run

# A tool tree of their own, which only projects with a Compose file need.
PACKAGES = ["buildah", "ca-certificates", "docker-compose", "netavark"]
NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
EXTENSION = "x-abupdate"
PROJECT = "compose"  # not the folder's name, with which a device's volumes would change

_LARGEST = 1 << 20
_VARIABLE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:?[-?+])?(?=([^}]*))")
_FILLED_ON_DEVICE = ("environment", "command", "entrypoint")
_BUILT_IN = {"PWD": ".", "HOME": "~", "COMPOSE_PROJECT_NAME": PROJECT}

Section = dict[str, Any]
Use = tuple[str, str]  # of a variable: an operator such as ":-", and the default


def find(project: Path) -> Path | None:
    return next((project / name for name in NAMES if (project / name).is_file()), None)


@dataclass(frozen=True)
class Model:
    file: Path
    git: Ignored
    config: Section  # with a placeholder for each variable that the device has to give
    written: Section  # merged, but with its variables and its x- keys
    uses: dict[str, dict[str, list[Use]]]  # by service and variable
    private_env_files: dict[str, dict[Path, bool]]  # by service; whether each is required

    @property
    def project(self) -> Path:
        return self.file.parent

    @property
    def services(self) -> dict[str, Section]:
        return dict(self.config.get("services") or {})

    def refusal(self, key: str, reason: str, hint: str) -> Error:
        return _refusal(self.file, f"{key}: {reason}", hint)

    def allow_only(self, key: str, section: Mapping[str, Any], known: Sequence[str]) -> None:
        for name in (name for name, value in section.items() if value and name not in known):
            raise self.refusal(f"{key}.{name}", "abupdate cannot do this on a device", "Take it out.")

    def secret_files(self) -> set[Path]:
        named = (secret.get("file") for secret in (self.written.get("secrets") or {}).values())
        found = {(self.project / name).resolve() for name in named if name}
        return found.union(*self.private_env_files.values())


def _refusal(file: Path, message: str, hint: str) -> Error:
    shown = compose.PLACEHOLDER.sub(r"${\1}", f"{file.name}: {message}")
    return Error(printable(shown), hint=printable(hint), code=Code.BAD_PROJECT)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts([inner for key, inner in value.items() if not key.startswith("x-")])
    elif isinstance(value, list):
        yield from (text for inner in value for text in _texts(inner))
    elif isinstance(value, str):
        yield value


def _uses(value: object) -> dict[str, list[Use]]:
    found: dict[str, list[Use]] = {}
    for match in (match for text in _texts(value) for match in _VARIABLE.finditer(text)):
        if name := match[1] or match[2]:
            operator = match[3] or "?"
            found.setdefault(name, []).append((operator, match[4] if operator.endswith("-") else ""))
    return found


class _Reader:
    def __init__(self, tools: Tools, file: Path, scratch: Path) -> None:
        self._tools, self._file, self._scratch = tools, file, scratch

    def config(
        self, files: Sequence[Path], *options: Argument, values: Mapping[str, str] | None = None
    ) -> tuple[str, str]:
        """Returns the JSON, and the warnings. Compose sees neither .env nor the caller's environment."""
        command: list[Argument] = [
            "env",
            "-C",
            self._file.parent,
            *(f"{k}={v}" for k, v in (values or {}).items()),
        ]
        command += ["docker-compose", f"--project-name={PROJECT}", "--env-file=/dev/null"]
        command += [*(f"--file={file}" for file in files), "config", "--format=json", *options]
        environment = {"DOCKER_CONFIG": str(self._scratch)}
        result = run(*self._tools.command(*command), environment=environment, check=False, secret=True)
        said = result.stderr.decode(errors="replace").replace(f"{self._file.parent}/", "")
        if result.returncode:
            cause = " ".join(line for line in said.splitlines() if "level=warning" not in line)
            hint = "See what 'docker compose config' says in a fresh clone."
            if "required variable" in cause:
                hint = (
                    "The build needs this value, so write it into the file, or into a .env that git tracks."
                )
            raise _refusal(self._file, f"Compose cannot read it: {cause[:500]}", hint)
        return result.stdout.decode(), said

    def dotenv(self, path: Path) -> dict[str, str]:
        # Compose takes neither UTF-16 nor a lone CR.
        (clean := self._scratch / "env").write_text("\n".join(parsing.all_lines(path.read_bytes(), path)))
        probe = {"services": {"probe": {"image": "probe", "env_file": str(clean)}}}
        (file := self._scratch / "probe.json").write_text(json.dumps(probe))
        try:
            found = json.loads(self.config([file])[0].replace("$$", "$"))["services"]["probe"]
        except Error:  # Compose would quote the line, which may hold a secret
            raise _refusal(path, "Compose cannot read it", "Write NAME=value on each line.") from None
        return {name: value for name, value in found.get("environment", {}).items() if value is not None}

    def with_env_files(self, kept: Mapping[str, list[Section]]) -> list[Path]:
        """A further Compose file, which leaves these services no other env_file."""
        lines = [f"  {json.dumps(name)}: {{env_file: !override {json.dumps(kept[name])}}}" for name in kept]
        (file := self._scratch / "override.yaml").write_text("\n".join(["services:", *lines]))
        return [file] if kept else []


def _files(file: Path, git: Ignored) -> list[Path]:
    """With the override that Compose would find, unless that is one laptop's own."""
    overrides = [file.with_name(f"{file.stem}.override{suffix}") for suffix in (".yml", ".yaml")]
    files = [file, *[path for path in overrides if path.is_file() and not git.has(path)][:1]]
    for path in files:
        if path.stat().st_size > _LARGEST:
            raise _refusal(path, "it is larger than 1 MiB", "Check that it is the right file.")
    return files


def _env_files(file: Path, name: str, service: Section) -> Iterator[Section]:
    for entry in service.get("env_file") or ():
        if "$" in entry["path"].removeprefix(str(file.parent)):
            raise _refusal(file, f"services.{name}.env_file: its path has a variable", "Write the path out.")
        yield {**entry, "path": str(file.parent / entry["path"])}


def read(tools: Tools, file: Path, git: Ignored) -> Model:
    file = file.parent.resolve() / file.name
    with tempfile.TemporaryDirectory() as scratch:
        return _read(_Reader(tools, file, Path(scratch)), file, git)


def _read(reader: _Reader, file: Path, git: Ignored) -> Model:
    files, dotenv = _files(file, git), file.with_name(".env")
    values = reader.dotenv(dotenv) if dotenv.is_file() else {}
    public, hidden = ({}, set(values)) if git.has(dotenv) else (values, set())
    if public:
        progress.say("The values in .env go into the release, since git does not ignore that file")
    public = _BUILT_IN | public
    written = json.loads(reader.config(files, "--no-interpolate", values={**public, "PWD": "/"})[0])

    uses, private, kept = {}, dict[str, dict[Path, bool]](), dict[str, list[Section]]()
    rest = {**written, "services": []}
    for name, service in (written.get("services") or {}).items():
        service, entries = dict(service), list(_env_files(file, name, service))
        health = service["healthcheck"] = dict(service.get("healthcheck") or {})
        filled = [health.pop("test", None), *(service.pop(key, None) for key in _FILLED_ON_DEVICE)]
        shipped = [e for e in entries if Path(e["path"]).is_file() and not git.has(Path(e["path"]))]
        filled += [Path(entry["path"]).read_text(errors="replace") for entry in shipped]
        private[name] = {Path(e["path"]): e.get("required", True) for e in entries if e not in shipped}
        kept |= {name: shipped} if private[name] else {}
        uses[name] = _uses(filled)
        rest["services"].append(service)

    # A port or an image has to be known now. The same variable then has that value everywhere.
    needed_now = _uses(rest).keys() - public.keys()
    for name in sorted(needed_now & hidden):
        raise _refusal(
            file,
            f"the build needs ${{{name}}}, but git ignores .env, so its value must not enter a release",
            "Write the value into the file. Only environment, command, entrypoint and a health check's test "
            "can take one from the device.",
        )
    on_device = {name for found in uses.values() for name in found} - needed_now - public.keys()
    for name, (operator, default) in ((n, use) for u in uses.values() for n in u for use in u[n]):
        if name in on_device and (operator.endswith("+") or "$" in default.replace("$$", "")):
            hint = f"Write ${{{name}}}, or ${{{name}:-default}} with a plain default."
            raise _refusal(file, f"a device cannot work out ${{{name}}} as it is used", hint)
    values = {name: compose.placeholder(name) for name in on_device} | public
    text, said = reader.config([*files, *reader.with_env_files(kept)], "--no-path-resolution", values=values)
    if unset := re.search(r'The \\?"(\w+)\\?" variable is not set', said):
        hint = "Write the value into the file, or into a .env that git tracks."
        raise _refusal(file, f"the build needs ${{{unset[1]}}}, which is not set", hint)
    model = Model(file, git, json.loads(text.replace("$$", "$")), written, uses, private)
    if not model.services:
        raise _refusal(file, "it has no service to run", "Add one, or take the file out of the project.")
    return model
