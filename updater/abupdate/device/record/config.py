"""abupdate.conf: a few settings, in the syntax of systemd's configuration files."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import parsing
from abupdate.errors import Code, Error, explain

RELEASE_FILE = "usr/lib/abupdate/abupdate.conf"
LOCAL_FILE = "etc/abupdate/abupdate.conf"


class Config(NamedTuple):
    keep: int = 2
    tries: int = 3
    auto_commit: bool = True
    health_deadline: int = 300
    commit_deadline: int = 3600
    download_reserve: int = 256 * 1024**2
    keep_set_aside: int = 0
    allow_run: bool = False
    allow_push: bool = False
    allow_urgent: bool = True
    setup_file: bool = True
    channel: str = ""
    hawkbit: str = ""
    device_id: str = ""
    automatic: str = "install"
    check_interval: int = 6 * 3600
    reboot_window: parsing.WeeklyTimes = ()
    live_window: parsing.WeeklyTimes | None = None  # None leaves it to the reboot window
    network_check: bool = True
    usb: bool = False
    metrics_file: str = "/run/abupdate/metrics/abupdate.prom"
    report_to: str = ""
    report_region: str = ""
    backup_to: str = ""
    backup_interval: int = 86400
    backup_rate_limit: int = 256 * 1024
    token_file: str = ""
    token_kind: str = ""
    ca_file: str = ""
    client_certificate: str = ""
    client_key: str = ""
    rate_limit: int = 0
    download_limit: int = 0
    network_timeout: int = 60

    @property
    def server(self) -> str:
        return self.channel or self.hawkbit


def _at_least(low: int, parse: Callable[[str], int]) -> Callable[[str], int]:
    def checked(text: str) -> int:
        if (value := parse(text)) < low:
            raise ValueError(f"at least {low}")
        return value

    return checked


def _like(pattern: str, form: str) -> Callable[[str], str]:
    """Or empty, which takes back what an earlier file has set."""

    def checked(text: str) -> str:
        if text and not (text.isprintable() and re.fullmatch(pattern, text)):
            raise ValueError(form)
        return text

    return checked


def _token_kind(text: str) -> str:
    kinds = {"": "", "bearer": "Bearer", "target": "TargetToken", "gateway": "GatewayToken"}
    if (name := text.lower().removesuffix("token")) not in kinds:
        raise ValueError("bearer, target or gateway")
    return kinds[name]


def _automatic(text: str) -> str:
    if text.lower() not in ("check", "download", "install"):
        raise ValueError("check, download or install")
    return text.lower()


def _limit(text: str) -> int:
    return parsing.size(text.removesuffix("/s") or "0")


def _rate(text: str) -> int:
    # Links are sold in bits, and downloads shown in bytes.
    if re.search(r"(b|(?i:bits?))(/s|ps)?$", text):
        raise ValueError(
            "in bytes a second, such as 32K or 32KB/s; a small b may mean bits, which are an eighth"
        )
    return _limit(text)


def _backup_rate(text: str) -> int:
    if 0 < (rate := _rate(text)) < 1024:
        raise ValueError("at least 1K, or 0 for no limit")
    return rate


_URL = r"(?i:https?)://(?:[^/?#\[\]\s]+|\[[0-9a-fA-F:.]+\](?::[0-9]+)?)/[^?#\s]*[^/?#\s]/?(?:\?\S*)?"
_FOLDER_URL = r"(?i:https?)://(?:[^/?#\[\]\s]+|\[[0-9a-fA-F:.]+\](?::[0-9]+)?)(?:/[^?#\s]*)?(?:\?\S*)?"
_HOST, _FOLDERS = r"(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?", r"(?:/[\w.~+-]*)*"
_path = _like(r"/.*[^/]", "a file's path, starting with /")
check_device_id = _like(r"\w[\w.:@+-]{0,255}", "a name of letters, digits and . _ : @ + -")
# These may hold a secret, if only by mistake.
_NEVER_SHOWN = {
    "Channel",
    "HawkBit",
    "ReportTo",
    "ReportRegion",
    "BackupTo",
    "TokenFile",
    "TokenKind",
    "ClientKey",
}

_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "Keep": ("keep", _at_least(2, parsing.count)),
    "Tries": ("tries", _at_least(1, parsing.count)),
    "AutoCommit": ("auto_commit", parsing.boolean),
    "HealthDeadline": ("health_deadline", _at_least(1, parsing.seconds)),
    "CommitDeadline": ("commit_deadline", _at_least(1, parsing.seconds)),
    "DownloadReserve": ("download_reserve", parsing.size),
    "KeepSetAside": ("keep_set_aside", lambda text: _at_least(1, parsing.count)(text) if text else 0),
    "AllowRun": ("allow_run", parsing.boolean),
    "AllowPush": ("allow_push", parsing.boolean),
    "AllowUrgent": ("allow_urgent", parsing.boolean),
    "SetupFile": ("setup_file", parsing.boolean),
    "Channel": ("channel", _like(_URL, "a URL that ends with the channel, as https://example.com/stable")),
    "HawkBit": ("hawkbit", _like(_URL, "a URL that ends with the tenant, as https://example.com/DEFAULT")),
    "DeviceID": ("device_id", check_device_id),
    "Automatic": ("automatic", _automatic),
    "CheckInterval": ("check_interval", _at_least(10, parsing.seconds)),
    "RebootWindow": ("reboot_window", parsing.weekly_times),
    "LiveWindow": ("live_window", lambda text: parsing.weekly_times(text) if text else None),
    "NetworkCheck": ("network_check", parsing.boolean),
    "USB": ("usb", parsing.boolean),
    "MetricsFile": ("metrics_file", _path),
    "ReportTo": (
        "report_to",
        _like(
            _FOLDER_URL,
            "the URL of a bucket or a folder, as https://BUCKET.s3.eu-west-1.amazonaws.com/reports",
        ),
    ),
    "ReportRegion": ("report_region", _like(r"[A-Za-z0-9-]{1,60}", "a bucket's region, such as eu-west-1")),
    "BackupTo": (
        "backup_to",
        _like(
            rf"(?:s3|rest):https?://{_HOST}{_FOLDERS}|sftp://(?:\w[\w.-]*@)?{_HOST}{_FOLDERS}|usb:[\w.-]{{1,16}}",
            "s3:https://HOST/BUCKET, rest:https://HOST, sftp://HOST/FOLDER or usb:LABEL, with no password",
        ),
    ),
    "BackupInterval": ("backup_interval", _at_least(3600, parsing.seconds)),
    "BackupRateLimit": ("backup_rate_limit", _backup_rate),
    "TokenFile": ("token_file", _path),
    "TokenKind": ("token_kind", _token_kind),
    "CAFile": ("ca_file", _path),
    "ClientCertificate": ("client_certificate", _path),
    "ClientKey": ("client_key", _path),
    "RateLimit": ("rate_limit", _rate),
    "DownloadLimit": ("download_limit", _limit),
    "NetworkTimeout": ("network_timeout", _at_least(1, parsing.seconds)),
}


def _start_of(text: str) -> str:
    """Enough to recognise a line by, and too little of a token or a URL."""
    word = re.split(r"[^A-Za-z\[\]]", text)[0][:20]
    return repr(word if word == text else f"{word}...")


def _apply(config: Config, name: str, number: int, line: str) -> Config:
    def mistake(text: str, hint: str) -> Error:
        return Error(f"{name}, line {number}: {text}", hint=hint, code=Code.BAD_SETTING)

    parsing.check_line(line, name, number)
    key, equals, value = (part.strip() for part in line.partition("="))
    if not equals:
        raise mistake(f"cannot read {_start_of(line)}", "Write Setting=value, under [Update].")
    if key.lower() == "reportlogin":
        raise mistake(
            "a login is no setting", "Give it to each card, with 'abupdate provision' or setup.txt."
        )
    if not (setting := next((known for known in _SETTINGS if known.lower() == key.lower()), None)):
        raise mistake(f"unknown setting {_start_of(key)}", f"There are: {', '.join(_SETTINGS)}.")
    if setting in ("AllowRun", "AllowPush") and name == f"/{LOCAL_FILE}":
        raise mistake(f"only a release may set {setting}", f"It belongs in /{RELEASE_FILE}.")
    field, convert = _SETTINGS[setting]
    try:
        return config._replace(**{field: convert(parsing.unquoted(value))})
    except ValueError as error:
        shown = "that" if setting in _NEVER_SHOWN else repr(value[:60])
        raise mistake(f"{key} cannot be {shown}", f"It must be {error}.") from None


def _server_kept(line: str) -> str:
    """Earlier releases read curly quotes and no-break spaces in Windows-1252, and no URL ends in those.

    No update could bring this line back, so the bad bytes around its value do not cost it.
    """
    match = re.fullmatch(r"(?i)[\s\ufffd]*(Channel|HawkBit)[\s\ufffd]*=[\s\ufffd]*([!-~]+)[\s\ufffd]*", line)
    return f"{match[1]}={match[2]}" if match else line


def parse(name: str, data: bytes, config: Config, ignored: list[str] | None = None) -> Config:
    """`config`, with what the file `name` sets. With `ignored`, a bad line is noted there and left out."""
    for number, line in parsing.lines(data, name) if ignored is None else parsing.stored_lines(data):
        if line.lower().replace(" ", "") == "[update]":
            continue
        try:
            config = _apply(config, name, number, _server_kept(line))
        except Error as error:
            if ignored is None:
                raise
            ignored.append(f"{error}, so the line is ignored. {error.hint}")
    return config


def load(files: Iterable[tuple[str, Path]], ignored: list[str] | None = None) -> Config:
    """Reads the files that exist; later ones override. Each comes with its name on the device.

    A device passes `ignored`, since no update could fix a file that stopped its updater.
    """
    config = earlier = Config()
    for name, path in files:
        earlier = config
        try:
            config = parse(f"/{name}", path.read_bytes(), config, ignored) if path.is_file() else config
        except (Error, OSError) as error:
            if ignored is None:
                raise
            ignored.append(f"/{name} is ignored: {explain(error)}")
    if not (config.channel and config.hawkbit):
        return config
    both, hint = "both Channel= and HawkBit= are set", "Leave one of them empty."
    if ignored is None:
        raise Error(both, hint=hint, code=Code.BAD_SETTING)
    # The release's own choice is the one that an update can change.
    ignored.append(f"{both}, so {'Channel' if earlier.hawkbit else 'HawkBit'}= is ignored. {hint}")
    return config._replace(channel="") if earlier.hawkbit else config._replace(hawkbit="")
