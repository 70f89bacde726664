"""Which kernel modules a release keeps."""

import pytest

from abupdate.build.boot import kernel
from abupdate.errors import Error
from trees import put

DEPENDENCIES = """\
kernel/drivers/gpu/drm/amd/amdgpu/amdgpu.ko: kernel/drivers/gpu/drm/ttm.ko kernel/drivers/gpu/drm/drm.ko
kernel/drivers/gpu/drm/ttm.ko:
kernel/drivers/gpu/drm/drm.ko:
kernel/drivers/gpu/drm/vc4/vc4.ko: kernel/drivers/gpu/drm/drm.ko
kernel/drivers/spi/spi-rockchip.ko:
kernel/drivers/tty/both.ko:
kernel/drivers/atm/usb-modem.ko: kernel/drivers/atm/helper.ko
kernel/drivers/atm/helper.ko:
kernel/drivers/atm/late.ko:
kernel/drivers/net/ethernet/intel/igb/igb.ko:
kernel/drivers/net/ethernet/intel/ice/ice.ko:
"""
ALIASES = """\
# Aliases extracted from modules themselves.
alias of:N*T*Cbrcm,bcm2835-vc4 vc4
alias of:N*T*Crockchip,rk3399-spi spi_rockchip
alias of:N*T*Cmarvell,uart both
alias of:N*T*Cbrcm,uart both
alias usb:v1234p* usb_modem
"""


@pytest.fixture
def dropped(tmp_path):
    def find(keep=b""):
        put(tmp_path, kernel.KEEP_FILE, keep)
        files = {"dep": DEPENDENCIES, "alias": ALIASES, "softdep": "softdep usb_modem post: late\n"}
        for name, text in {**files, "builtin": "kernel/fs/proc.ko\n"}.items():
            put(tmp_path, f"modules.{name}", text)
        return {path.stem for path in kernel.unwanted_modules(tmp_path, tmp_path)}

    return find


def test_what_a_pi_can_have_stays_with_all_that_it_needs(dropped):
    assert dropped() == {"amdgpu", "ttm", "spi-rockchip", "ice"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_maker_adds_modules_back(dropped, encoding):
    assert dropped("# ours\r\nAMDGPU\r\n spi-rockchip.ko, proc  # why\r\n".encode(encoding)) == {"ice"}


def test_a_misspelt_module_is_named(dropped):
    with pytest.raises(Error, match="line 2: the kernel has no module 'amdgup'"):
        dropped(b"ice\namdgup\n")


def test_the_driver_of_a_chip_in_config_txt_stays(dropped, tmp_path):
    dropped()
    assert {path.stem for path in kernel.unwanted_modules(tmp_path, tmp_path, ["amdgpu"])} == {
        "spi-rockchip",
        "ice",
    }


def test_the_names_to_compile_are_those_that_the_kernel_lacks(dropped, tmp_path):
    dropped()
    put(tmp_path, kernel.KEEP_FILE, "ice\nproc\nRTC-rv3028.ko\n")
    assert kernel.lacking_modules(tmp_path, tmp_path) == {"rtc_rv3028": f"/{kernel.KEEP_FILE}, line 3"}
