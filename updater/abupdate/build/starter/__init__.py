"""`abupdate init`: a new appliance's project."""

import os
from pathlib import Path

from abupdate import parsing
from abupdate.build.compose import model
from abupdate.build.mkosi import workspace
from abupdate.build.starter import origin
from abupdate.errors import Code, Error
from abupdate.release.version import check_name

# Stored under other names, so that no tool takes them for this repository's own.
_FILES = {
    "mkosi.conf": "mkosi.conf",
    "postinst": "mkosi.postinst.chroot",
    "gitignore": ".gitignore",
    "requirements.txt": "requirements.txt",
    "rollback.py": "test_rollback.py",
    "workflow.yml": ".github/workflows/release.yml",
    "install.yml": ".github/actions/install/action.yml",
}
_OUR_REQUIREMENTS = "abupdate-requirements.txt"


def _files(template: str | None) -> dict[str, Path]:
    """Each file of the project, with its source."""
    stored = Path(__file__).with_name("files")
    files = {path: stored / name for name, path in _FILES.items()}
    if template:
        del files[_FILES["postinst"]]
        own = stored / template
    else:
        [profiles] = (path for path in workspace.sources() if path.name == "mkosi.profiles")
        own = profiles / "example"
    for path in sorted(own.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            name = str(path.relative_to(own))
            files[_FILES.get(name, name)] = path
    return files


def _beside_own(files: dict[Path, Path], folder: Path) -> dict[Path, Path]:
    """For a folder that has its application, and may well have a requirements.txt for that."""
    skipped = ("app", "compose.yaml", ".gitignore")
    files = {
        path: source for path, source in files.items() if path.relative_to(folder).parts[0] not in skipped
    }
    if os.path.lexists(requirements := folder / _FILES["requirements.txt"]):
        files[folder / _OUR_REQUIREMENTS] = files.pop(requirements)
    return files


def _extend_ignored(folder: Path) -> Path:
    """The development key must stay out of git, and a .env that git does not track out of releases."""
    path = folder / ".gitignore"
    own = parsing.all_lines(path.read_bytes(), path) if path.exists() else []
    more = [line for line in _files("compose")[".gitignore"].read_text().splitlines() if line not in own]
    path.write_text("\n".join([*own[: None if own and own[-1] else -1], *more, ""]))
    return path


def write_project(folder: Path, template: str | None = None) -> list[Path]:
    name = check_name("project's name", Path(os.path.abspath(folder)).name)
    adopted = model.find(folder) if template in (None, "compose") else None
    files = {folder / path: source for path, source in _files("compose" if adopted else template).items()}
    if adopted:
        files = _beside_own(files, folder)
    if taken := [path for path in files if os.path.lexists(path)]:
        hint = "Move it out of the way." if adopted else "Name a new folder."
        raise Error(f"{taken[0]} exists already", hint=hint, code=Code.ALREADY_EXISTS)
    ours = _OUR_REQUIREMENTS if folder / _OUR_REQUIREMENTS in files else _FILES["requirements.txt"]
    url = origin.public_url()
    requirement = f"abupdate @ {url}" if url else f"./{origin.WHEEL}"
    hostname = "-".join("".join(c if c.isalnum() else " " for c in name.lower()).split())
    for path, source in files.items():
        text = source.read_text().replace("@NAME@", name).replace("@HOSTNAME@", hostname)
        path.parent.mkdir(parents=True, exist_ok=True)
        # With the caller's umask, like their own files. The build tells that umask from mkosi.conf.
        path.touch(0o777 if text.startswith("#!") else 0o666)
        text = text.replace("@ORIGIN@", requirement)
        path.write_text(text.replace(" requirements.txt", f" {ours}") if path.suffix == ".yml" else text)
    written = [*files, *([_extend_ignored(folder)] if adopted else [])]
    if url:
        return written
    (folder / origin.WHEEL).write_bytes(origin.wheel())
    return [*written, folder / origin.WHEEL]
