"""The pytest plugin: machines that are gone when their test ends."""

import itertools
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import cmp_to_key
from pathlib import Path
from typing import Any

import pytest

from abupdate.encode import pack
from abupdate.errors import Error
from abupdate.host import cache
from abupdate.release import envelope
from abupdate.release.bundle import open_bundle
from abupdate.release.extract import extract
from abupdate.release.version import compare
from abupdate.remote.ssh import Ssh
from abupdate.signing import keys
from abupdate.vm import Board, Machine, prepare_disk
from abupdate.vm.commands import signers_of
from abupdate.vm.real_device import RealDevice

_CONSOLES = pytest.StashKey[list[Path]]()
_FAILED = pytest.StashKey[bool]()
_FACTS = pytest.StashKey[dict[str, str]]()
_SHOWN = 6000  # characters from the end of a console's log


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the .img or .img.zst that the fixture 'device' starts from"
    parser.addoption("--abupdate-image", type=Path, metavar="PATH", help=text)
    parser.addini("abupdate_image", text, type="paths")
    parser.addoption("--abupdate-bundle", type=Path, metavar="PATH", help="the fixture 'new_bundle'")
    parser.addoption(
        "--abupdate-device", metavar="ssh://root@HOST", help="a flashed device, in place of QEMU"
    )
    parser.addoption(
        "--abupdate-power", metavar="COMMAND", default="", help="switches it; gets 'on' or 'off'"
    )
    parser.addoption("--abupdate-ssh-config", type=Path, metavar="FILE", help="in place of your own")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "abupdate_machine(**options): Machine's options for the fixture 'device'"
    )
    if config.getoption("--abupdate-power") and not config.getoption("--abupdate-device"):
        raise pytest.UsageError("--abupdate-power needs --abupdate-device")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if facts := config.stash.get(_FACTS, None):
        terminalreporter.section("abupdate's report on this device")
        for name, value in facts.items():
            terminalreporter.line(f"{name + ':':12} {value}")
        for outcome in ("passed", "failed", "error"):
            for report in terminalreporter.getreports(outcome):
                terminalreporter.line(f"{outcome.capitalize() + ':':12} {report.nodeid.rpartition('::')[2]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
        if call.excinfo and isinstance(error := call.excinfo.value, Error) and error.hint:
            report.sections.append(("abupdate's hint", error.hint))
        for console in item.stash.setdefault(_CONSOLES, []):
            report.sections.append((f"the end of {console}", console.read_text(errors="replace")[-_SHOWN:]))
    return report


@pytest.fixture(scope="session")
def abupdate_scratch() -> Iterator[Path]:
    """A folder for disk images, which are too large for a /tmp in memory."""
    with tempfile.TemporaryDirectory(prefix="abupdate-", dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def machines(
    request: pytest.FixtureRequest, tmp_path: Path, abupdate_scratch: Path
) -> Iterator[Callable[..., Machine]]:
    """Makes a machine from a disk, a board and Machine's options. If the test fails, its log is kept."""
    _require_qemu(request.config, "the fixture 'machines'")
    numbers = itertools.count(1)
    consoles: list[Path] = request.node.stash.setdefault(_CONSOLES, [])
    with ExitStack() as stack:

        def make(disk: Path, board: Board = Board.VIRT, **options: Any) -> Machine:
            work = Path(tempfile.mkdtemp(dir=abupdate_scratch))
            stack.callback(shutil.rmtree, work)
            consoles.append(console := tmp_path / f"console-{next(numbers)}.log")
            console.touch()
            return stack.enter_context(Machine(disk, work, board, console=console, **options))

        yield make
    if not request.node.stash.get(_FAILED, False):
        for console in consoles:
            console.unlink(missing_ok=True)
        consoles.clear()


def _require_qemu(config: pytest.Config, what: str) -> None:
    if config.getoption("--abupdate-device"):
        pytest.fail(f"{what} needs QEMU; run this test without --abupdate-device", pytrace=False)


def _by_version(config: pytest.Config, *patterns: str) -> list[Path]:
    """The project's files, the oldest release first."""

    def version(path: Path) -> str:
        return re.sub(r"\.(abu|img|img\.zst)$", "", path.name).rpartition("_")[2]

    found = [path for pattern in patterns for path in config.rootpath.glob(pattern)]
    return sorted(found, key=lambda path: cmp_to_key(compare)(version(path)))


def _newest_bundle(config: pytest.Config) -> Path | None:
    if named := config.getoption("--abupdate-bundle"):
        return Path(config.invocation_params.dir, named)
    return next(reversed(_by_version(config, "mkosi.output/*.abu")), None)


@pytest.fixture(scope="session")
def abupdate_test_key(pytestconfig: pytest.Config) -> keys.PrivateKey | None:
    """If the newest release is not signed yet, a key that stands in for the real one during this run."""
    bundle = _newest_bundle(pytestconfig)
    return keys.PrivateKey.generate() if bundle and not signers_of(bundle) else None


@pytest.fixture(scope="session")
def new_bundle(
    pytestconfig: pytest.Config, abupdate_test_key: keys.Signer | None, abupdate_scratch: Path
) -> Path:
    """The newest release that the project has built."""
    if not (bundle := _newest_bundle(pytestconfig)):
        pytest.fail("build a release, or name one with --abupdate-bundle", pytrace=False)
    if not abupdate_test_key:
        return bundle
    _require_qemu(pytestconfig, "a release that is not signed")
    envelope.add_signature(copy := Path(shutil.copy(bundle, abupdate_scratch)), abupdate_test_key)
    return copy


@pytest.fixture(scope="session")
def broken_bundle(new_bundle: Path, abupdate_scratch: Path) -> Path:
    """That release once more, with a health check that fails. No device trusts its key."""
    tree = abupdate_scratch / "broken"
    with open_bundle(str(new_bundle), None) as bundle:
        extract(bundle, tree)
        version, compatible = f"{bundle.header.version}.broken", bundle.header.compatible
    (check := tree / "usr/lib/abupdate/health.d/broken").parent.mkdir(0o755, exist_ok=True)
    check.write_text("#!/bin/sh\nexit 1\n")
    check.chmod(0o755)
    release = pack.describe(tree, version=version, compatible=compatible)
    path = abupdate_scratch / f"{compatible}_{version}.abu"
    pack.write_bundle(tree, release, path, [keys.PrivateKey.generate()], cache=cache.folder("blocks"))
    shutil.rmtree(tree)
    return path


@pytest.fixture(scope="session")
def abupdate_disk(
    pytestconfig: pytest.Config, abupdate_test_key: keys.Signer | None, abupdate_scratch: Path
) -> Path:
    """The image under test, prepared."""
    _require_qemu(pytestconfig, "the fixture 'abupdate_disk'")
    named = [pytestconfig.getoption("--abupdate-image"), *pytestconfig.getini("abupdate_image")]
    built = _by_version(pytestconfig, "shipped/*.img", "shipped/*.img.zst", "mkosi.output/*.img.zst")
    if not (images := [image for image in (*named, *built) if image]):
        pytest.fail("build an image, or name one with --abupdate-image", pytrace=False)
    image, trusted = pytestconfig.invocation_params.dir / images[0], abupdate_test_key
    return prepare_disk(
        image, abupdate_scratch / "card.img", trust=keys.public_of(trusted) if trusted else None
    )


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Iterator[Machine | RealDevice]:
    """A device that is freshly flashed with the image, and switched off; or the real one, as it is."""
    config = request.config
    if not (host := config.getoption("--abupdate-device")):
        mark = request.node.get_closest_marker("abupdate_machine")
        make, disk = map(request.getfixturevalue, ("machines", "abupdate_disk"))
        yield make(disk, **(mark.kwargs if mark else {}))
        return
    with ExitStack() as stack:
        try:
            link = Ssh(host, config.rootpath, config.getoption("--abupdate-ssh-config"))
            real = RealDevice(link, shlex.split(config.getoption("--abupdate-power")))
            stack.enter_context(real.under_test())
        except Error as error:
            pytest.exit(f"{error}. {error.hint}", pytest.ExitCode.USAGE_ERROR)
        if _FACTS not in config.stash:
            config.stash[_FACTS] = real.facts()
        yield real
        real.boot()
        config.stash[_FACTS] = real.facts()  # the test may have tried a boot set
