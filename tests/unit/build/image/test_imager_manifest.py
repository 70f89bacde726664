"""The manifest for Raspberry Pi Imager 2."""

import json
import os
from pathlib import Path
from urllib.parse import unquote

from abupdate.build.image import imager_manifest
from trees import put


def test_imager_is_told_where_the_image_is_and_that_it_takes_settings(tmp_path, monkeypatch):
    packed, raw = put(tmp_path, "my out/app_1.2.img.zst", "packed"), put(tmp_path, "app.img", "")
    os.truncate(raw, 5 << 30)
    monkeypatch.chdir(tmp_path)
    path = imager_manifest.write(packed.relative_to(tmp_path), raw, name="app", version="1.2")
    assert path == Path("my out/app_1.2.rpi-imager-manifest")
    manifest = json.loads(path.read_text())
    [board], [image] = manifest["imager"]["devices"], manifest["os_list"]
    assert (unquote(image["url"]), " " in image["url"]) == (f"file://{packed}", False)
    assert (image["name"], image["init_format"]) == ("app 1.2", "cloudinit")
    assert (image["image_download_size"], image["extract_size"]) == (6, 5 << 30)
    assert image["devices"] == board["tags"]  # or Imager would hide the image
