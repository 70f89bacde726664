"""The file by which Raspberry Pi Imager 2 learns that an image takes its settings.

For an image that is chosen with "Use custom", it offers none.
"""

import json
import time
from pathlib import Path

SUFFIX = ".rpi-imager-manifest"  # Imager opens such a file on a double click
_TAG = "abupdate"


def write(image_zst: Path, raw_image: Path, *, name: str, version: str) -> Path:
    """Writes it beside the image. That must be in its final place, since Imager takes no relative path."""
    packed = image_zst.stat()
    image = {
        "name": f"{name} {version}",
        "description": "Takes a host name, a time zone, Wi-Fi, and SSH keys for root",
        "icon": "",
        "url": image_zst.resolve().as_uri(),
        "image_download_size": packed.st_size,
        "extract_size": raw_image.stat().st_size,
        # Imager skips an empty one. It would mean hashing gigabytes of holes, and zstd has its own checksum.
        "extract_sha256": "",
        "release_date": time.strftime("%Y-%m-%d", time.gmtime(packed.st_mtime)),
        "init_format": "cloudinit",
        "devices": [_TAG],
    }
    # Imager's first step is the choice of a board, from this list.
    board = {"name": "Raspberry Pi", "description": f"For {name}", "tags": [_TAG], "default": True}
    path = image_zst.with_name(image_zst.name.removesuffix(".img.zst") + SUFFIX)
    path.write_text(json.dumps({"imager": {"devices": [board]}, "os_list": [image]}, indent=2) + "\n")
    return path
