"""Taking out the keys that packages have made as they installed, for each device to make its own."""

from pathlib import Path

from abupdate.build.project import public_files
from abupdate.build.project.discarded import PACKAGE_KEYS, SNAKEOIL_CERTIFICATE

LIST = "usr/lib/abupdate/package-keys"  # for abupdate-package-keys.service


def take_out(tree: Path) -> None:
    named = public_files.read(tree / public_files.FILE)
    found = [path for pattern in PACKAGE_KEYS for path in sorted(tree.glob(pattern)) if not path.is_symlink()]
    found = [path for path in found if not named.match(path.relative_to(tree))]
    for path in found:
        path.unlink()
        path.with_name(f"{path.name}.pub").unlink(missing_ok=True)
        if path.stem == (certificate := tree / SNAKEOIL_CERTIFICATE).stem:
            certificate.unlink(missing_ok=True)
            for link in certificate.parent.glob("*.[0-9]"):  # OpenSSL's, by the hash of its subject
                if link.is_symlink() and link.readlink().name == certificate.name:
                    link.unlink()
    if found:
        (tree / LIST).write_text("".join(f"/{path.relative_to(tree)}\n" for path in found))
