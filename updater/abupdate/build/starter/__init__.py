"""`abupdate init`: a new appliance's project."""

import os
from pathlib import Path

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


def write_project(folder: Path, template: str | None = None) -> list[Path]:
    name = check_name("project's name", Path(os.path.abspath(folder)).name)
    files = {folder / path: source for path, source in _files(template).items()}
    if taken := [path for path in files if os.path.lexists(path)]:
        raise Error(f"{taken[0]} exists already", hint="Name a new folder.", code=Code.ALREADY_EXISTS)
    url = origin.public_url()
    requirement = f"abupdate @ {url}" if url else f"./{origin.WHEEL}"
    hostname = "-".join("".join(c if c.isalnum() else " " for c in name.lower()).split())
    for path, source in files.items():
        text = source.read_text().replace("@NAME@", name).replace("@HOSTNAME@", hostname)
        path.parent.mkdir(parents=True, exist_ok=True)
        # With the caller's umask, like their own files. The build tells that umask from mkosi.conf.
        path.touch(0o777 if text.startswith("#!") else 0o666)
        path.write_text(text.replace("@ORIGIN@", requirement))
    if url:
        return list(files)
    (folder / origin.WHEEL).write_bytes(origin.wheel())
    return [*files, folder / origin.WHEEL]
