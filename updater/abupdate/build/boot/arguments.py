"""Adding to the kernel's arguments, which a release keeps in one file."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from abupdate.boot import entries
from abupdate.pi import firmware
from abupdate.pi.boards import PiBoard

# Of what Raspberry Pi's trees ask for. Not cgroup_disable=memory, under which no unit has a memory limit.
_KEPT = ("coherent_pool=", "pci=", "reboot=", "snd_bcm2835.")
_MINI_UART = "8250.nr_uarts=1"  # the firmware would add this for enable_uart=1


def add(tree: Path, words: Iterable[str]) -> None:
    with (tree / entries.ARGUMENTS_FILE.decode()).open("a") as file:
        file.writelines(f'\n"{word}"' if " " in word else f"\n{word}" for word in words)


def add_those_of_trees(tree: Path, card: Mapping[str, bytes], boards: Sequence[PiBoard]) -> None:
    """A boot entry's arguments replace the tree's bootargs, on which Raspberry Pi's kernel relies.

    One entry serves every board, so what any board switches on is on. The release's own arguments win.
    """
    words = {_MINI_UART}
    for board in boards:
        given = firmware.boot(lambda name: card.get(name.lower()), board).tree["/chosen"].string("bootargs")
        last = {word.partition("=")[0]: word for word in given.split() if word.startswith(_KEPT)}
        words |= set(last.values())
    words -= {f"{word[:-1]}0" for word in words if word.endswith("=1")}
    file = tree / entries.ARGUMENTS_FILE.decode()
    own = {word.partition("=")[0] for word in entries.kernel_arguments(file.read_bytes()).split()}
    add(tree, sorted(word for word in words if word.partition("=")[0] not in own))
