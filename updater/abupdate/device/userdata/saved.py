"""What is set aside, or kept for a rollback, as `status` and `abupdate data` show it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from abupdate import durable, log
from abupdate.device.record import records
from abupdate.device.record.records import AFTER, BEFORE, Records
from abupdate.device.record.this_boot import RUNTIME
from abupdate.disk.initrd import ETC_VERSION
from abupdate.errors import Code, Error
from abupdate.process import run


class Item(NamedTuple):
    name: str
    kind: str  # set-aside: as the release left them; rollback: as they were before it
    version: str | None
    folders: list[str]
    record: Path
    files: Path

    def describe(self, store: Records) -> dict[str, Any]:
        path = RUNTIME / "data" / self.files.relative_to(store.mount)
        return {**dict(zip(self._fields[:4], self, strict=False)), "path": str(path)}

    def size(self) -> int:
        """Some of it may be shared with the live folders."""
        words = run("du", "--summarize", "--bytes", self.files, check=False).stdout.split()
        return int(words[0]) if words else 0


def _saved(name: str, kind: str, record: Path, files: Path) -> Item:
    try:
        version, folders = records.read_about(record)
    except (Error, OSError) as error:
        log.ignored(f"reading the record of {name}", error)
        return Item(name, kind, None, [], record, files)  # it can still be read, and deleted
    return Item(
        name,
        kind,
        version or None,
        [f"/{path}" for path in folders if (files / path).exists()],
        record,
        files,
    )


def set_aside(store: Records) -> Iterator[Item]:
    for record in sorted(store.aside.glob("*-*"), key=lambda path: (path.name[:3], len(path.name), path)):
        if record.name.startswith("etc-"):
            version = None
            with log.ignoring(f"reading the version of {record.name}", OSError):
                version = (record / ETC_VERSION).read_text(errors="replace").strip() or None
            yield Item(record.name, "set-aside", version, ["/etc"], record, record / "upper")
        else:
            yield _saved(record.name, "set-aside", record, record / AFTER)


def items(store: Records) -> list[Item]:
    kept = (_saved(f"rollback-{k.new}", "rollback", k.path, k.path / BEFORE) for k in store.kept())
    return [*set_aside(store), *kept]


def named(store: Records, name: str) -> Item:
    known = {item.name: item for item in items(store)}
    if name not in known:
        hint = f"There is: {', '.join(known)}." if known else "Nothing is set aside."
        raise Error(f"no data has the name {name!r}", hint=hint, code=Code.NOT_FOUND)
    return known[name]


def delete(store: Records, names: list[str]) -> None:
    store.discard(*{named(store, name).record for name in names})
    if store.request is not None and not store.kept(store.request):
        store.set_request(None)
    durable.sync_filesystem(store.mount)


def limit_set_aside(store: Records, count: int) -> None:
    """Keeps the newest `count` of each kind. 0 keeps all."""
    for kind in ("data-", "etc-") if count else ():
        store.discard(*[item.record for item in set_aside(store) if item.name.startswith(kind)][:-count])
