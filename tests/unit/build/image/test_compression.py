"""The compressed image holds the raw one, holes and all."""

import os

import pytest
import zstandard

from abupdate.build.image.disk_image import MIB, compress
from trees import noise


@pytest.mark.parametrize("places", [[], [0], [5000, 3 * MIB + 1], [7 * MIB - 99]])
def test_it_gives_back_every_byte(tmp_path, places):
    with (image := tmp_path / "card.img").open("wb") as file:
        file.truncate(8 * MIB + 1)
        for place in places:
            os.pwrite(file.fileno(), noise(place, MIB + 100), place)
    compress(image, packed := tmp_path / "card.img.zst")
    assert zstandard.decompress(packed.read_bytes()) == image.read_bytes()
    assert zstandard.get_frame_parameters(packed.read_bytes()).has_checksum
