"""The key that signs a build when no other is given."""

from pathlib import Path

from abupdate import progress
from abupdate.signing import keys

PATH = Path(".abupdate/development.key")


def folder(project: Path) -> Path:
    """For all that stays out of git."""
    (private := project / PATH.parent).mkdir(0o700, exist_ok=True)
    (private / ".gitignore").write_text("*\n")
    return private


def ensure(project: Path) -> keys.PrivateKey:
    path = folder(project) / PATH.name
    return keys.load_private(path) if path.exists() else keys.generate(path)


def public(project: Path) -> bytes | None:
    return keys.public_of(keys.load_private(project / PATH)) if (project / PATH).exists() else None


def warn(what: str = "this build trusts, and is signed with,") -> None:
    rule = "*" * 78
    progress.say(
        f"{rule}\nWARNING: {what} a DEVELOPMENT KEY:\n"
        f"{PATH} (kept out of git). Whoever has that file can update\n"
        f"these devices. To ship, run 'abupdate keygen' and build with --key.\n{rule}"
    )
