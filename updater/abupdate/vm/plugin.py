"""The pytest plugin: machines that are gone when their test ends."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from abupdate.errors import Error
from abupdate.vm import Board, Machine, prepare_disk

_CONSOLES = pytest.StashKey[list[Path]]()
_FAILED = pytest.StashKey[bool]()
_SHOWN = 6000  # characters from the end of a console's log


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "the .img or .img.zst that the fixture 'device' starts from"
    parser.addoption("--abupdate-image", type=Path, metavar="PATH", help=text)
    parser.addini("abupdate_image", text, type="paths")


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
    """Makes a machine from a prepared disk, and a board. If the test fails, its console's log is kept."""
    numbers = itertools.count(1)
    consoles: list[Path] = request.node.stash.setdefault(_CONSOLES, [])
    with ExitStack() as stack:

        def make(disk: Path, board: Board = Board.VIRT, *, write_log: Path | None = None) -> Machine:
            work = Path(tempfile.mkdtemp(dir=abupdate_scratch))
            stack.callback(shutil.rmtree, work)
            consoles.append(console := tmp_path / f"console-{next(numbers)}.log")
            console.touch()
            return stack.enter_context(Machine(disk, work, board, console=console, write_log=write_log))

        yield make
    if not request.node.stash.get(_FAILED, False):
        for console in consoles:
            console.unlink(missing_ok=True)
        consoles.clear()


@pytest.fixture(scope="session")
def abupdate_disk(pytestconfig: pytest.Config, abupdate_scratch: Path) -> Path:
    """The image under test, prepared."""
    named = [pytestconfig.getoption("--abupdate-image"), *pytestconfig.getini("abupdate_image")]
    if not (image := next(filter(None, named), None)):
        pytest.fail("name an image, with --abupdate-image or the setting abupdate_image", pytrace=False)
    return prepare_disk(pytestconfig.invocation_params.dir / image, abupdate_scratch / "card.img")


@pytest.fixture
def device(machines: Callable[..., Machine], abupdate_disk: Path) -> Machine:
    """A device that is freshly flashed with the image, and switched off."""
    return machines(abupdate_disk)
