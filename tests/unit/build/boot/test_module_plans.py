"""Finding a driver in a kernel's source, and deciding whether a finished kernel can take it."""

import pytest

from abupdate.host.modules.plan import Plan, Refused
from abupdate.host.modules.source import Chip, Source
from trees import put

FILES = {
    "drivers/chips/Makefile": """
obj-$(CONFIG_GAS) += gas.o
gas-y := gas-core.o \\
         gas-table.o  # and a comment.o
obj-$(CONFIG_GAS_I2C)\t+= gas_i2c.o
obj-$(CONFIG_GAS_SPI) += gas_spi.o
obj-$(CONFIG_CLOCK) += rtc-clock.o
obj-$(CONFIG_LIBRARY) += library.o
obj-$(CONFIG_SWITCH) += switch.o
obj-$(CONFIG_RADIO) += radio.o
obj-$(CONFIG_PC_CARD) += pc-card.o
obj-$(CONFIG_NEEDY) += needy.o
obj-$(CONFIG_FAMILY) += family.o
family-objs := family-core.o
family-$(CONFIG_FAMILY_NEW) += family-new.o
""",
    "drivers/chips/Kconfig": """
config GAS
\ttristate "Gas"
\tselect GAS_I2C if I2C
\tselect GAS_SPI if SPI
\thelp
\t  select nothing, since this is only help.
config GAS_I2C
\ttristate
config GAS_SPI
\ttristate
config LIBRARY
\ttristate "Library"
if LIBRARY
config CLOCK
\ttristate "Clock"
endif # LIBRARY
config SWITCH
\tbool "Switch"
config RADIO
\ttristate "Radio"
config PC_CARD
\ttristate "Card"
\tdepends on X86 || COMPILE_TEST
config NEEDY
\ttristate "Needy"
\tselect SWITCH
""",
    "drivers/chips/gas_i2c.c": 'struct i2c_driver d; { .compatible = "acme,gas" },',
    "drivers/chips/gas_spi.c": 'struct spi_driver d; { .compatible = "acme,gas" },',
    "drivers/chips/rtc-clock.c": 'struct i2c_driver d; struct i2c_device_id ids[] = { { "clock" }, { } };',
    "drivers/chips/library.c": 'const char *name = "clock";',
    "drivers/chips/switch.c": '{ .compatible = "switch" },',
    "drivers/chips/family-core.c": '{ .compatible = "acme,old" },',
    "drivers/chips/family-new.c": '{ .compatible = "acme,new" },',
    "include/linux/net.h": "struct device {\n\tint a;\n#if IS_ENABLED(CONFIG_RADIO)\n\tint b;\n#endif\n};\n",
    "include/linux/gas.h": "struct gas {\n\tint a;\n};\n#if IS_ENABLED(CONFIG_GAS)\nint gas(void);\n#endif\n",
}
KERNEL = {"I2C": "y", "SPI": "y", "FAMILY": "m"}


def settle(asked):
    """What Kconfig makes of the file above."""
    on = set(asked) - {"GAS_I2C", "GAS_SPI", "PC_CARD"} - (set() if "LIBRARY" in asked else {"CLOCK"})
    on |= {"GAS_I2C", "GAS_SPI"} if "GAS" in on else set()
    return KERNEL | dict.fromkeys(on, "m") | ({"SWITCH": "y"} if "NEEDY" in on else {})


@pytest.fixture
def plan(tmp_path):
    for name, text in FILES.items():
        put(tmp_path, name, text)
    return Plan(Source(tmp_path), KERNEL, settle)


def names(plan):
    return [target.name for target in plan.targets]


@pytest.mark.parametrize("bus", ["i2c", "spi"])
def test_a_hidden_option_comes_with_the_one_that_selects_it(plan, bus):
    assert plan.driver(Chip(("acme,newer-gas", "acme,gas"), bus)).name == f"gas_{bus}"
    assert names(plan) == ["gas", "gas_i2c", "gas_spi"]


def test_a_driver_is_found_by_the_chips_bare_name_and_brings_what_it_depends_on(plan):
    assert plan.driver(Chip(("acme,clock",), "i2c")).name == "rtc_clock"
    assert names(plan) == ["library", "rtc_clock"]


def test_what_linux_lacks_or_the_kernel_has_is_not_compiled(plan):
    assert plan.driver(Chip(("acme,clock",), "")) is None
    assert plan.named("comment") is None
    assert plan.driver(Chip(("acme,old",), "")).name == "family"
    assert names(plan) == []


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("switch", "CONFIG_SWITCH can only be built into the kernel"),
        ("needy", "which CONFIG_SWITCH would change"),
        ("radio", "which CONFIG_RADIO would change"),
        ("pc_card", "needs CONFIG_X86, which"),
    ],
)
def test_what_a_finished_kernel_cannot_take_is_refused_and_leaves_the_rest(plan, name, reason):
    plan.named("library")
    with pytest.raises(Refused, match=f"{name} .*{reason}"):
        plan.named(name)
    assert plan.added == {"LIBRARY": "m"}


def test_a_part_that_debian_left_out_of_its_module_is_refused(plan):
    with pytest.raises(Refused, match="family is in Debian's kernel, but without CONFIG_FAMILY_NEW"):
        plan.driver(Chip(("acme,new",), ""))
