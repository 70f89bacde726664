"""Booting a built image in QEMU, and driving it from outside."""

from abupdate.vm.boards import Board
from abupdate.vm.disk import prepare_disk
from abupdate.vm.machine import Boot, Machine, Reply

__all__ = ["Board", "Boot", "Machine", "Reply", "prepare_disk"]
