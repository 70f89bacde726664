"""Making an image of a bundle, for QEMU's generic machines. It runs in the tool tree.

python3 -m abupdate.build.image.from_bundle BUNDLE IMAGE [--version V] [--trust KEY]
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from abupdate.build.image import disk_image
from abupdate.errors import Error, explain
from abupdate.release import opening
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.service.access import Access


def _make(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.image.parent) as work, open_bundle(args.bundle, None) as bundle:
        extract(bundle, tree := Path(work, "tree"))
        (firmware := Path(work, "firmware")).mkdir()
        release = opening.reader_of(bundle).manifest
        release = disk_image.fit_for_mkfs(tree, replace(release, version=args.version or release.version))
        disk_image.make_image_as_set(args.image, tree, release, firmware)
    if args.trust:
        with Access(args.image).locked("build") as device:
            device.state.keys = [args.trust]
            device.save_state()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("bundle")
    parser.add_argument("image", type=Path)
    parser.add_argument("--version", help="in place of the bundle's")
    parser.add_argument("--trust", help="in hex, in place of the release's keys")
    try:
        _make(parser.parse_args())
    except (Error, OSError) as failure:
        sys.exit(f"{explain(failure)}. {explain(failure).hint}")
