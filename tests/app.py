"""An application whose every release migrates its SQLite database, and cannot read a later one's."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

DECLARED = {"usr/lib/abupdate/trial-data": "/var/lib/app\n/home/kiosk/.app\n"}


def start(root, release, note=None):
    """Returns the notes."""
    folder, home = Path(root, "var/lib/app"), Path(root, "home/kiosk/.app")
    for path in (folder, home):
        path.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "app.db", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        [schema] = database.execute("PRAGMA user_version").fetchone()
        for found in (schema, *(int(path.name) for path in home.iterdir())):
            assert found <= release, f"release {release} has met the data of release {found}"
        if schema < release:
            change = f"ALTER TABLE notes{schema} RENAME TO notes{release}"
            change = change if schema else f"CREATE TABLE notes{release} (text)"
            database.executescript(f"BEGIN; {change}; PRAGMA user_version={release}; COMMIT")
            (home / str(release)).touch()
        if note:
            database.execute(f"INSERT INTO notes{release} VALUES (?)", [note])
        return [text for [text] in database.execute(f"SELECT text FROM notes{release}")]


def notes(root):
    """The database's schema and its notes, read without a write."""
    path = Path(root, "var/lib/app/app.db")
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        [schema] = database.execute("PRAGMA user_version").fetchone()
        return schema, [text for [text] in database.execute(f"SELECT text FROM notes{schema}")]


if __name__ == "__main__":
    print(*start("/", int(sys.argv[1]), *sys.argv[2:]))
