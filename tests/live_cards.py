"""Releases that differ only in their application."""

import app
from abupdate.build.image import disk_image
from abupdate.encode import pack
from cards import Releases, make_tree
from trees import put

# It looks at what is mounted, and not at its own release.
CHECK = {"usr/lib/abupdate/health.d/live": '#!/bin/sh\n! test -e "${0%/*}/../../../../opt/app/broken"\n'}
BROKEN = {"opt/app/broken": "it does not start"}


def files_of(number):
    return {
        **app.DECLARED,
        "usr/lib/abupdate/live": "/opt/app app.service\n/opt/db db.service\n/etc/app app.service\n",
        "usr/lib/os-release": f"IMAGE_VERSION={number}\n",
        "opt/app/version": str(number),
        "opt/db/version": "1",
        "etc/app/settings": "1",
        "run/.keep": "",
    }


class LiveReleases(Releases):
    def tree(self, number):
        tree = self.folder / str(number)
        if not tree.exists():
            make_tree(tree, 1, self.key, {**files_of(number), **self.more(number)})
            for name, text in {"bin/sh": "the host's runs in its place", **CHECK}.items():
                put(tree, name, text, 0o755)
            disk_image.fit_for_mkfs(tree, pack.describe(tree, version="1", compatible="box"))
        return tree
