"""Running a boot set through the firmware's model on every board, to find the lines that do nothing."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from abupdate import progress
from abupdate.build.boot import base_trees, hats
from abupdate.build.boot.config_txt import FOLDER, Setting, Text
from abupdate.build.boot.drivers import Drivers
from abupdate.build.project.findings import Finding
from abupdate.errors import Code, Error
from abupdate.pi import directives, firmware
from abupdate.pi.boards import PiBoard
from abupdate.pi.config import Line, Problem
from abupdate.pi.fdt import Node, Tree, pack

_WAYS_OUT = {
    "there is no overlay": f"Check its name, add its source to {FOLDER}/overlays/, or use Raspberry Pi's "
    "kernel, with the profile own-kernel, as a camera needs.",
    "the firmware reads only": "Put some parameters on a dtparam= line below it.",
    "watchdog takes": "Take the line out. Without the watchdog, a release that hangs would not fall back.",
    "GPIO": "Choose another pin, or switch the other off.",
}


def check(
    files: Mapping[str, bytes],
    texts: Mapping[str, Text],
    settings: Sequence[Setting],
    boards: Sequence[PiBoard],
    drivers: Drivers,
) -> list[Finding]:
    """`files` is the firmware partition, by lower-case names. A line that serves some boards only warns."""
    reasons: dict[Line, dict[str, str]] = defaultdict(dict)
    devices: list[tuple[Line, Node]] = []

    def origin(line: Line) -> Line | None:
        return texts[line.file].lines[line.number - 1][1] if line.file in texts else None

    for board in boards:
        ways = {tuple(s.applies(board, wired=wired) for s in settings): wired for wired in (True, False)}
        for wired in ways.values():
            handover = _boot(files, board, wired=wired)
            # Where every filter holds at once, lines clash that no device would see together.
            for problem in [*handover.problems, *_unwired(handover), *(() if wired else _clashes(handover))]:
                if line := origin(problem.line):
                    reasons[line].setdefault(board.title, problem.reason)
            for path, cause in handover.switched_on.items():
                node, line = handover.tree[path], origin(cause)
                if line and node.string("compatible"):
                    devices.append((line, node))

    unread = {
        (line, key) for line, node in devices for key in hats.UNREAD if f"unread,{key}" in node.properties
    }
    for line, key in sorted(unread, key=str):
        progress.warn(f"{line.file}, line {line.number}: Linux's driver ignores {key}. {hats.UNREAD[key]}")
    findings = drivers.check(devices)
    for setting in settings:
        if failed := reasons.get(setting.line):
            reached = {b.title for b in boards if setting.applies(b, wired=True)}
            findings += _judge(setting.line, failed, everywhere=reached <= failed.keys())
    return findings


def _boot(files: Mapping[str, bytes], board: PiBoard, *, wired: bool) -> firmware.Handover:
    try:
        return firmware.boot(lambda name: files.get(name.lower()), board, wired=wired)
    except firmware.DoesNotBoot as error:
        raise Error(
            f"a {board.title} would not boot: {error}",
            hint=f"Check {FOLDER}/config.txt, and the files beside it.",
            code=Code.BAD_PROJECT,
        ) from None


def _judge(line: Line, failed: dict[str, str], *, everywhere: bool) -> list[Finding]:
    if not everywhere:
        progress.warn(
            f"{line.file}, line {line.number}: '{line.text}' has no effect on the {', '.join(failed)}. "
            "To say that this is meant, put it under a filter such as [pi4]"
        )
        return []
    # The Pi 4 has the most hardware, so its reason is the least likely to hide another.
    reason = failed.get("Pi 4 B") or next(iter(failed.values()))
    hint = next((text for start, text in _WAYS_OUT.items() if reason.startswith(start)), "")
    return [Finding.of(line, reason, hint or "Correct the line, or take it out.")]


def _unwired(handover: firmware.Handover) -> Iterator[Problem]:
    for path, line in handover.switched_on.items():
        if path.startswith(f"{base_trees.STAND_INS}/"):
            yield Problem(line, f"the device tree has no bus {path.split('/')[2]}")


def _clashes(handover: firmware.Handover) -> Iterator[Problem]:
    """Linux gives a pin to the first driver that asks, and the second fails."""
    tree, holders = handover.tree, dict[int, Node]()
    for path, line in handover.switched_on.items():
        # A second overlay for the same pin has replaced the first one's node.
        if not all(map(tree.by_phandle, tree[path].cells("pinctrl-0"))):
            yield Problem(line, f"GPIO for {tree[path].name} is taken by a later line")
    for node in tree.root.walk():
        for pin in _pins(tree, node) if node.enabled else ():
            if (other := holders.setdefault(pin, node)) is not node:
                causes = [
                    handover.switched_on[n.path] for n in (node, other) if n.path in handover.switched_on
                ]
                if causes:
                    last = max(causes, key=lambda line: line.number)
                    yield Problem(last, f"GPIO {pin} would belong to both {other.name} and {node.name}")
    if (bus := tree.labelled("i2c_arm")) and not bus.enabled:
        for line in handover.lines:
            switches = line.name in directives.PARAMETER and re.search(
                r"(^|,)i2c(_arm|1)?(=(on|1|yes|true))?(,|$)", line.value
            )
            if switches or line in (handover.switched_on.get(chip.path) for chip in bus.children):
                yield Problem(line, "GPIO 2 and 3 lose their I2C bus to a later line")


def _pins(tree: Tree, node: Node) -> set[int]:
    """Those of the header's controller that the node takes when its driver starts."""
    pins, gpio = set(), tree.labelled("gpio")
    for phandle in node.cells("pinctrl-0") if node.string("pinctrl-names") == "default" else ():
        if (group := tree.by_phandle(phandle)) and group.parent is gpio:
            for part in group.walk():
                pins |= set(part.cells("brcm,pins"))
                pins |= {int(name[4:]) for name in part.strings("pins") if re.fullmatch("gpio[0-9]+", name)}
    return pins


# Of the settings that only the Pi 5's firmware knows, which is in its EEPROM.
_PI5_ONLY = re.compile(
    r"usb_max_current_enable|os_check|pciex4_reset|enable_rp1_uart|over_voltage_delta|psu_max_current"
    r"|set_reboot_(arg1|order)"
)


def unknown_settings(settings: Sequence[Setting], programs: Sequence[bytes]) -> list[Finding]:
    """The firmware ignores a name that it does not know. It holds each that it does know, as a string."""
    known = b"".join(programs).lower()
    return [
        Finding.of(setting.line, "the firmware has no such setting", "Check its spelling.")
        for setting in settings
        if pack(name := setting.line.name.partition(":")[0].lower()) not in known
        if name != "include" and not _PI5_ONLY.fullmatch(name)
        if not any(heading.startswith(("[pi5", "[cm5")) for heading in setting.filters)
    ]
