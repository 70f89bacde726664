"""Booting a built image in QEMU, and driving it from outside."""

from abupdate.vm.boards import Board
from abupdate.vm.disk import prepare_disk
from abupdate.vm.guest_agent import Boot, Interrupted, Job, Reply
from abupdate.vm.keyholders import TPM_ARGUMENT
from abupdate.vm.machine import Machine

__all__ = ["TPM_ARGUMENT", "Board", "Boot", "Interrupted", "Job", "Machine", "Reply", "prepare_disk"]
