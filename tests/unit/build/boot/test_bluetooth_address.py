"""The address that a board without one gets. btmgmt is played here: QEMU has no such controller."""

import os
import subprocess

import pytest

from released import CHECKOUT
from trees import put

BTMGMT = """#!/bin/sh
[ -p /dev/stdin ] || exit 9
shift 2
case $1 in
config) printf '\\tsupported options: public-address\\n\\tmissing options: %s\\n' "$MISSING" ;;
info) [ -z "$MISSING" ] && printf '\\taddr %s version 7 manufacturer 15\\n' "$ADDRESS" ;;
*) echo "$*" >>"$0.log" ;;
esac
"""
DERIVED = "public-addr B8:27:EB:F4:BE:1A"


@pytest.mark.parametrize(
    ("address", "missing", "done"),
    [
        ("", "public-address", [DERIVED]),
        ("43:45:C0:00:1F:AC", "", ["power off", DERIVED]),
        ("43:43:A1:12:1F:AC", "", ["power off", DERIVED]),
        ("AA:AA:AA:AA:AA:AA", "", ["power off", DERIVED]),
        ("DC:A6:32:43:43:01", "", []),
    ],
)
def test_only_a_shared_address_is_replaced(tmp_path, address, missing, done):
    put(tmp_path, "btmgmt", BTMGMT, 0o755)
    log, serial = put(tmp_path, "btmgmt.log", ""), put(tmp_path, "serial", "00000000685e14b0\0")
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "ADDRESS": address, "MISSING": missing}
    script = CHECKOUT / "mkosi.extra/usr/lib/abupdate/set-bluetooth-address"
    subprocess.run([script, "0", serial], env=environment, check=True)
    assert log.read_text().splitlines() == done
