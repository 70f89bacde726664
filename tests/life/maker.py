"""The maker, who builds releases, keeps the keys, and runs the channel."""

import shutil
from dataclasses import replace
from unittest import mock

import zstandard

import live_cards
from abupdate.build import gate
from abupdate.build.image import disk_image
from abupdate.encode import pack
from abupdate.publish import publish
from abupdate.release import record
from abupdate.signing import keys
from cards import SIZES, make_tree
from pi_cards import SET, set_of
from trees import put

FAILING_CHECK = {"usr/lib/abupdate/health.d/app": "#!/bin/sh\necho unwell; exit 1\n"}


def public(key_file):
    return keys.public_of(keys.load_private(key_file))


class Maker:
    def __init__(self, work, site, report_host):
        self._work, self._site, self._report_host = work, site, report_host
        self.keys = [self._new_key(0)]  # the files of those that the next release trusts and is signed by
        self.settings, self.boot_set, self._retired = {}, 1, []
        # By the release's number.
        self.bundles, self.trusted, self.contents = {}, {}, {}
        self.has_urged = False
        self._system = 1  # the release whose files outside the application the next may keep

    def _new_key(self, number):
        keys.generate(path := self._work / f"{number}.key")
        return path

    @property
    def newest(self):
        return max(self.bundles, default=0)

    def _tree(self, number, programs, settings, application=None):
        settings = {
            "Channel": f"{self._site.url}/stable",
            "ReportTo": self._report_host.url,
            "DeviceID": "pole-7",
            "RebootWindow": "always",
            **self.settings,
            **settings,
        }
        if application is None:
            self._system = number
        contents = (*programs.values(), *(application or {}).values())
        self.contents[number] = {*contents, *(f"{n}={v}" for n, v in settings.items())}
        files = {
            **live_cards.files_of(number),
            **{f"{SET}/{name}": content for name, content in set_of(self.boot_set).items()},
            **{
                f"{keys.TRUSTED_FOLDER}/{path.stem}.pub": keys.public_pem(keys.load_private(path))
                for path in self.keys
            },
            "usr/lib/abupdate/abupdate.conf": "".join(f"{n}={v}\n" for n, v in settings.items()),
            record.FILE: record.Record(gives_up=tuple(self._retired)).encode(),
            "sys/.keep": "",
            "etc/passwd": "root:x:0:0::/:\n",
            "usr/lib/abupdate/requests": "release secret app-token app\n",
            **(application or {}),
        }
        tree = make_tree(self._work / "tree", self._system, keys.load_private(self.keys[-1]), files)
        for name, text in {"bin/sh": "the host's runs in its place", **live_cards.CHECK, **programs}.items():
            put(tree, name, text, 0o755)
        if self._system == 1:
            disk_image.fit_for_mkfs(tree, pack.describe(tree, version="1", compatible="box"))
        return tree

    def flash(self, path, strategy):
        """Release 1, which is also published."""
        tree = self._tree(1, {}, {})
        release = pack.describe(tree, version="1", compatible="box")
        loader = put(self._work, "firmware/config.txt", "")
        disk_image.make_image(
            path, tree, release, firmware=loader.parent, boot_loader=loader, sizes=SIZES, strategy=strategy
        )
        self._publish_tree(1, tree, deltas=0)

    def slip(self, programs=None, settings=None):
        """Past the checks of `publish`, as by an earlier abupdate. It is the device that is being tested."""
        with mock.patch.object(gate, "check_release", lambda release: release.traits()):
            self.release(programs, settings)

    def release(self, programs=None, settings=None, *, application=None, **options):
        """With `application`, only that changes, by these further files."""
        number = self.newest + 1
        self._publish_tree(number, self._tree(number, programs or {}, settings or {}, application), **options)
        return number

    def _publish_tree(self, number, tree, **options):
        self.bundles[number], self.trusted[number] = self._work / f"{number}.abu", list(self.keys)
        release = pack.describe(tree, version=str(number), compatible="box")
        signers = list(map(keys.load_private, self.keys))
        with mock.patch.object(pack, "_compress", zstandard.compress):  # the real level takes far longer
            pack.write_bundle(tree, release, self.bundles[number], signers)
        shutil.rmtree(tree)
        self.publish(self.bundles[number], **options)

    def publish(self, release, *, withdraw=False, rollout=None, deltas=0, urgent=None, with_data=None):
        """No device runs a release any more whose keys the maker has all dropped."""
        request = publish.Request(self._site.folder, "stable", list_only=True)
        listed = publish.publish(request, print).listed.releases if self.newest > 1 else []
        request = replace(
            request,
            list_only=False,
            release=str(release),
            key=list(map(str, self.keys)),
            trust=sorted(self._work.glob("*.key.pub")),
            abandon=[r.version for r in listed if set(self.trusted[int(r.version)]).isdisjoint(self.keys)],
            withdraw=withdraw or any(r.withdrawn and r.version == str(release) for r in listed),
            rollout=rollout,
            deltas=deltas,
            urgent=urgent,
            recall=with_data is not None,
            with_data=with_data,
        )
        self.has_urged |= bool(urgent)
        publish.publish(request, print)

    def add_key(self):
        self.keys.append(self._new_key(self.newest))

    def drop_old_keys(self, committed):
        """As the docs say: only once the device has committed a release that trusts a later one."""
        known = {path for number in committed for path in self.trusted[number]}
        while known & set(self.keys[1:]):
            self._retired.append(f"key:{keys.fingerprint(public(self.keys.pop(0)))}")
