"""Keeping Debian's units as their packages have left them.

mkosi runs `systemctl preset-all`, which enables every unit that no preset names. That suits a project's own.
But a package enables what it needs as it installs, and the rest of its units are optional.
"""

from pathlib import Path

from abupdate.build.image.packaged import Packaged

_FILE = "99-abupdate-packages.preset"  # the first match counts, so any other preset overrules it


def _is_the_projects(tree: Path, scope: str, name: str, packaged: Packaged) -> bool:
    """Also if it replaces a package's unit, or gives it an [Install] section."""
    folders = [tree / top / "systemd" / scope for top in ("etc", "usr/local/lib", "usr/lib")]
    units = [folder / name for folder in folders]
    drop_ins = [path for folder in folders for path in (folder / f"{name}.d").glob("*.conf")]
    return any(
        path.is_file()
        and not path.is_symlink()
        and not packaged.has(path)
        and b"[Install]" in path.read_bytes()
        for path in (*units, *drop_ins)
    )


def write(tree: Path, packaged: Packaged) -> None:
    for scope in ("system", "user"):
        lines = ["# As their packages, or the project's scripts, have left them.\n"]
        lines += [
            f"ignore {path.name}\n"
            for path in sorted((tree / "usr/lib/systemd" / scope).iterdir())
            if path.is_file() and not path.is_symlink() and b"[Install]" in path.read_bytes()
            if not _is_the_projects(tree, scope, path.name, packaged)
        ]
        (folder := tree / f"usr/lib/systemd/{scope}-preset").mkdir(exist_ok=True)
        (folder / _FILE).write_text("".join(lines))
