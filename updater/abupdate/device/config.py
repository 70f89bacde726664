"""abupdate.conf: a few settings, in the syntax of systemd's configuration files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import typed
from abupdate.errors import Error

RELEASE_FILE = "usr/lib/abupdate/abupdate.conf"
LOCAL_FILE = "etc/abupdate/abupdate.conf"


class Config(NamedTuple):
    keep: int = 2
    tries: int = 3
    auto_commit: bool = True
    health_deadline: int = 300
    commit_deadline: int = 3600
    download_reserve: int = 256 * 1024**2
    allow_run: bool = False
    setup_file: bool = True


def _at_least(low: int, parse: Callable[[str], int]) -> Callable[[str], int]:
    def checked(text: str) -> int:
        if (value := parse(text)) < low:
            raise ValueError(f"at least {low}")
        return value

    return checked


_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "Keep": ("keep", _at_least(2, typed.count)),
    "Tries": ("tries", _at_least(1, typed.count)),
    "AutoCommit": ("auto_commit", typed.boolean),
    "HealthDeadline": ("health_deadline", _at_least(1, typed.seconds)),
    "CommitDeadline": ("commit_deadline", _at_least(1, typed.seconds)),
    "DownloadReserve": ("download_reserve", typed.size),
    "AllowRun": ("allow_run", typed.boolean),
    "SetupFile": ("setup_file", typed.boolean),
}


def parse(name: str, data: bytes, config: Config) -> Config:
    """`config`, with what the file `name` sets."""
    known = {key.lower(): key for key in _SETTINGS}
    for number, line in typed.lines(data):
        if line.lower().replace(" ", "") == "[update]":
            continue
        key, equals, value = (part.strip() for part in line.partition("="))
        where = f"{name}, line {number}"
        if not equals:
            raise Error(f"{where}: cannot read {line[:60]!r}", hint="Write Setting=value, under [Update].")
        if key.lower() not in known:
            raise Error(f"{where}: unknown setting {key[:60]!r}", hint=f"There are: {', '.join(_SETTINGS)}.")
        if known[key.lower()] == "AllowRun" and name == f"/{LOCAL_FILE}":
            raise Error(f"{where}: only a release may set AllowRun", hint=f"It belongs in /{RELEASE_FILE}.")
        field, convert = _SETTINGS[known[key.lower()]]
        try:
            config = config._replace(**{field: convert(typed.unquoted(value))})
        except ValueError as error:
            raise Error(f"{where}: {key} cannot be {value[:60]!r}", hint=f"It must be {error}.") from None
    return config


def load(files: Iterable[tuple[str, Path]]) -> Config:
    """Reads the files that exist; later ones override. Each comes with its name on the device."""
    config = Config()
    for name, path in files:
        if path.is_file():
            config = parse(f"/{name}", path.read_bytes(), config)
    return config
