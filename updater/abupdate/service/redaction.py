"""Taking a device's secrets out of text that leaves it, such as the lines that an application has logged."""

import base64
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cached_property
from itertools import islice
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from abupdate import log, parsing
from abupdate.device.record.device import Device
from abupdate.device.setup import ownership, report_login
from abupdate.disk import initrd, layout

MARK = "(secret)"
_MOST_FILES, _LARGEST = 100, 64 * 1024  # in each folder at the top; as for the copy of the identity
_SHORTEST, _SHORTEST_PART = 4, 6
# The updater's own files on the state partition, which repeat what a report is meant to say.
_OPEN = (
    *("state.json*", "scrub.json", "*report.json*", "*.pub", "*.authorized_keys", "watch*", "clock-moved"),
    *(layout.DEVICE_ID, initrd.HOSTNAME, f"{initrd.MACHINE_ID}*", initrd.FAILURE_NOTE),
    *(initrd.UNFINISHED_BOOTS, initrd.RESET_REQUEST, ownership.FACTORY_COPY, layout.BACKUP_RESTORE),
)
# For the secrets that lie elsewhere, such as in an application's database.
_LABELLED = re.compile(
    r"(?i)((?:\bBearer|(?:Target|Gateway)Token|Authorization: *Basic) +"
    r"|(?:passw(?:or)?d|passphrase|secret|token|(?:api|access|secret)[_-]?key)(?:=|[\"'] *: *)"
    r"|(?:password|api[_-]?key): +)"
    r"(?:\"[^\"\n]*\"?|'[^'\n]*'?|\S+)"
)


def _files(top: Path) -> Iterator[Path]:
    yield top
    for folder, _, names in os.walk(top) if not top.is_symlink() else ():
        yield from (Path(folder, name) for name in sorted(names))


def _secrets_in(data: bytes) -> Iterator[str]:
    """The whole, each line, and each value of a file of settings."""
    text = "\n".join(parsing.all_lines_on_device(data)).strip()
    yield text
    for line in map(str.strip, text.splitlines()):
        values = [line, parsing.unquoted(re.split("[=:]", line, maxsplit=1)[-1].strip())]
        values += re.findall(r'"((?:[^"\\]|\\.)*)"(?! *:)', re.sub(r'"[\w -]*" *:', "", line))
        values += re.findall(r"://[^\s:@]*:(\S+)@", line)
        yield from (value for value in values if len(value) >= _SHORTEST_PART)


class Redactor:
    def __init__(self, device: Device) -> None:
        self._device = device

    def _found(self) -> Iterator[str]:
        device, config = self._device, self._device.config
        tops = [device.path(name) for name in (config.token_file, config.client_key) if name]
        tops += [top for top in device.state_folder.iterdir() if not any(fnmatch(top.name, o) for o in _OPEN)]
        for path in (path for top in tops for path in islice(_files(top), _MOST_FILES)):
            with log.ignoring("reading a secret"):
                if path.is_file() and path.stat().st_size <= _LARGEST:
                    yield from _secrets_in(path.read_bytes())
        for name in (report_login.FILE, layout.BACKUP_LOGIN):
            with log.ignoring("reading a login"):
                if login := report_login.load(device.state_folder, name):
                    yield from (
                        login.secret,
                        base64.b64encode(f"{login.user}:{login.secret}".encode()).decode(),
                    )
        for url in (config.server, config.report_to):
            with log.ignoring("reading a URL", ValueError):
                parts = urlsplit(url)
                values = [pair.partition("=")[2] for pair in parts.query.split("&")]
                values = [parts.password or "", *(value for value in values if len(value) >= _SHORTEST_PART)]
                yield from (*values, *map(unquote, values))

    @cached_property
    def _secrets(self) -> list[str]:
        found = {secret for secret in self._found() if len(secret) >= _SHORTEST}
        found |= {quote(secret, safe="", errors="replace") for secret in found}
        return sorted(found, key=lambda secret: (-len(secret), secret))

    def lines(self, lines: list[str]) -> list[str]:
        """A private key that spans several of them is taken out as a whole."""
        if not (text := "\n".join(lines)):
            return []
        for secret in self._secrets:
            text = text.replace(secret, MARK)
            # A line may have been cut off in the middle of one.
            if (start := secret[:_SHORTEST_PART]) in text:
                for rest in re.findall(f"(?=({re.escape(start)}.*))", text):
                    if secret.startswith(rest):
                        text = re.sub(f"(?m){re.escape(rest)}$", MARK, text)
        return _LABELLED.sub(rf"\1{MARK}", log.without_secrets(text)).split("\n")

    def text(self, text: str) -> str:
        return " ".join(self.lines([text]))
