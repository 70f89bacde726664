"""The smallest trees that a device would take, with named keys."""

from abupdate.release import record
from abupdate.signing import keys
from trees import bundle_of, noise, put

CHANNEL = "Channel=https://example.com/stable\n"


class Systems:
    def __init__(self, folder):
        self.folder = folder

    def key(self, name):
        if not (path := self.folder / f"{name}.key").exists():
            keys.generate(path)
        return path

    def public(self, name):
        return keys.public_of(keys.load_private(self.key(name)))

    def fingerprint(self, name):
        return keys.fingerprint(self.public(name))

    def tree(self, version, trusts=("main",), files=None, *, stated=True, **fields):
        """`fields` are those of its record. Unless that is `stated`, it is as from an older abupdate."""
        tree = self.folder / f"tree-{version}"
        contents = {
            "usr/lib/modules/6.1/vmlinuz": noise("kernel", 200_000) + version.encode(),
            "usr/lib/modules/6.1/initrd": "initrd",
            "etc/abupdate/abupdate.conf": CHANNEL,
            record.FILE: record.Record(**fields).encode() if stated else None,
        }
        for name in trusts:
            contents[f"{keys.TRUSTED_FOLDER}/{self.fingerprint(name)}.pub"] = keys.encode_public(
                self.public(name)
            )
        for name, content in {**contents, **(files or {})}.items():
            if content is not None:
                put(tree, name, content)
        return tree

    def bundle(self, version, *arguments, signer="main", **options):
        """Made without any check."""
        tree, path = self.tree(version, *arguments, **options), self.folder / f"box_{version}.abu"
        return bundle_of(tree, path, keys.load_private(self.key(signer)), version=version)
