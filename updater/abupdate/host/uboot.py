"""Making Debian's U-Boot fit to run with nobody at its console."""

import re

from abupdate.errors import Code, Error


def unattended(binary: bytes) -> bytes:
    """U-Boot, changed so that it never waits for a key, and resets where it would stop at its prompt.

    This edits the default environment inside the binary. A uboot.env file would count only
    on the first MMC device, which is not the boot disk on every board.
    """
    found = list(re.finditer(rb"bootcmd=bootflow scan[^\0]*\0(?:[^\0]+\0)+(?=\0)", binary))
    if len(found) != 1:
        raise Error(
            "this U-Boot has no default environment of the known form",
            hint="Use Debian 13's U-Boot.",
            code=Code.BUILD_FAILED,
        )
    old = found[0]
    values = dict(item.split(b"=", 1) for item in old[0].split(b"\0")[:-1])
    values[b"bootcmd"] += b";reset"
    values[b"bootdelay"] = b"-2"
    # Network boot would run unsigned code. Dropping it also makes the room for the changes above.
    targets = values[b"boot_targets"].split()
    values[b"boot_targets"] = b" ".join(target for target in targets if target not in (b"pxe", b"dhcp"))
    del values[b"pxefile_addr_r"]
    new = b"".join(b"%s=%s\0" % item for item in values.items())
    assert len(new) <= len(old[0])
    return binary[: old.start()] + new.ljust(len(old[0]), b"\0") + binary[old.end() :]
