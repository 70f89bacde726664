"""The files that mkosi has made, and bringing them into the output folder."""

from pathlib import Path

from abupdate import log
from abupdate.build.image import imager_manifest
from abupdate.build.mkosi.choices import Choices, Request
from abupdate.build.project import dates, lock, versions
from abupdate.errors import Code, Error
from abupdate.host import caller
from abupdate.process import run
from abupdate.release import envelope
from abupdate.release.bundle import open_bundle
from abupdate.signing import keys

_RELEASE = {"bundle": ".abu", "sbom": ".cdx.json"}
_IMAGE = {"image": ".img.zst", "block_map": ".img.bmap", "raw_image": ".img"}
_DEVELOPMENT = "-development"


def _id_of(bundle: Path) -> str:
    with log.ignoring(f"reading {bundle}"), open_bundle(str(bundle.absolute()), None) as opened:
        return opened.header.id
    return ""


class Results:
    def __init__(self, built: Path, request: Request, chosen: Choices) -> None:
        self._built, self._request, self._chosen = built, request, chosen
        self._stem = f"{request.compatible}_{request.version}"
        self.tree, self.bundle = built / "tree", built / f"{self._stem}.abu"
        self.id = _id_of(self.bundle)
        self._replaced = _id_of(request.output / self.bundle.name)

    def _images(self, version: str) -> list[Path]:
        stems = (f"{self._request.compatible}{mark}_{version}" for mark in ("", _DEVELOPMENT))
        names = (stem + suffix for stem in stems for suffix in (*_IMAGE.values(), imager_manifest.SUFFIX))
        return [path for name in names if (path := self._request.output / name).exists()]

    def protect_flashed(self) -> None:
        """Only another image for devices may take the place of one that cards may have."""
        version, is_flashable = (
            self._request.version,
            self._request.image and not self._chosen.development_key,
        )
        if self._replaced == self._chosen.memory.flashed.get(version) != self.id and not is_flashable:
            raise Error(
                f"this would replace release {version} in {self._request.output}, which cards may have",
                hint="Give it a new version.",
                code=Code.ALREADY_EXISTS,
            )

    def deliver(self, key: keys.Signer | None) -> dict[str, Path]:
        request = self._request
        if key:
            envelope.add_signature(self.bundle, key)
        if self._replaced != self.id:  # an image from an earlier build would not match the bundle
            for path in self._images(request.version):
                path.unlink()
        self._remove_predecessor()
        image_stem = (
            f"{request.compatible}{_DEVELOPMENT * bool(self._chosen.development_key)}_{request.version}"
        )
        files = {}
        for name, suffix in (_RELEASE | _IMAGE if request.image else _RELEASE).items():
            files[name] = request.output / f"{image_stem if name in _IMAGE else self._stem}{suffix}"
            run("mv", "-fT", "--", self._built / (self._stem + suffix), files[name])  # it keeps holes
        if request.image:
            images = files["image"], files["raw_image"]
            files["imager_manifest"] = imager_manifest.write(
                *images, name=request.compatible, version=request.version
            )
        caller.give(*files.values())
        for path in self._built.iterdir():  # what the project's scripts have left
            if path.name not in ("tree", lock.FILE, dates.FILE):
                run("cp", "-RPT", "--remove-destination", "--", path, request.output / path.name)
                caller.give(request.output / path.name, *(request.output / path.name).rglob("*"))
        return {**files, "tree": self.tree}

    def _remove_predecessor(self) -> None:
        """Development builds without a version would fill the disk. One with an image stays, for the VM."""
        request = self._request
        if not versions.is_made_up(request.version):
            return
        start, _, number = request.version.rpartition("^")
        last = f"{start}^{int(number) - 1}"
        stem = request.output / f"{request.compatible}_{last}"
        with log.ignoring("removing the last build"), open_bundle(f"{stem.absolute()}.abu", None) as bundle:
            if bundle.signers == [self._chosen.development_key] and not self._images(last):
                for suffix in _RELEASE.values():
                    Path(f"{stem}{suffix}").unlink()
