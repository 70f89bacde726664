"""Which modules serve a node, and which of them udev would not load."""

import pytest

from abupdate.build.boot.drivers import Drivers
from abupdate.pi.config import Line
from abupdate.pi.fdt import Node
from trees import put

DEPENDENCIES = """\
kernel/clock.ko:
kernel/namesake.ko:
kernel/climate.ko:
kernel/uart.ko:
kernel/uart-i2c.ko: kernel/uart.ko
kernel/uart-spi.ko: kernel/uart.ko
updates/widget.ko:
"""
ALIASES = """\
alias of:N*T*Cacme,clock clock
alias i2c:clock namesake
alias i2c:climate climate
alias of:N*T*Cacme,uart uart
alias i2c:uart uart_i2c
alias spi:uart uart_spi
"""


@pytest.mark.parametrize(
    ("bus", "chip", "unannounced"),
    [
        ("i2c", "clock", set()),
        ("i2c", "climate", {"climate"}),
        ("i2c", "uart", {"uart_i2c"}),
        ("spi", "uart", set()),
        ("spi", "clock", {"clock"}),
        ("soc", "widget", {"widget"}),
    ],
)
def test_a_driver_without_the_alias_that_udev_gets_is_noted(tmp_path, capsys, bus, chip, unannounced):
    for row in DEPENDENCIES.splitlines():
        put(tmp_path, row.partition(":")[0], b"")
    put(tmp_path, "updates/widget.ko", b"acme,widget".ljust(128, b"\0"))
    for name, text in {"vmlinuz": "", "modules.dep": DEPENDENCIES, "modules.alias": ALIASES}.items():
        put(tmp_path, name, text)
    node = Node("chip@1", parent=Node(f"{bus}@1"))
    node.set("compatible", f"acme,{chip}")

    drivers = Drivers(tmp_path)
    drivers.check([(Line("config.txt", 1, "dtoverlay=hat"), node)])
    assert capsys.readouterr().err == ""
    assert drivers.unannounced == unannounced <= drivers.used
