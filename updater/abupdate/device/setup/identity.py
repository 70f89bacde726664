"""What a set-up leaves on the state partition."""

from pathlib import Path

from abupdate import durable
from abupdate.device.setup import address, wifi
from abupdate.device.setup.form import Form
from abupdate.disk.layout import DEVICE_ID

SSH_KEYS, WIFI = "root.authorized_keys", "wifi.conf"
# The initrd hands this to systemd, whose network generator makes it a .network file.
_ADDRESS = "credentials/network.network.10-{}-static"


def keep(form: Form, state: Path) -> None:
    if form.ssh_keys:
        file = state / SSH_KEYS
        keys = dict.fromkeys([*(file.read_text().splitlines() if file.exists() else []), *form.ssh_keys])
        durable.write(file, "\n".join([*keys, ""]).encode(), private=True)
    if form.networks:
        durable.write(state / WIFI, wifi.configuration(*form.networks), private=True)
    if form.address:
        (file := state / _ADDRESS.format(form.address.interface)).parent.mkdir(0o700, exist_ok=True)
        set_address(form.address, file)
    if form.device_id:
        durable.write(state / DEVICE_ID, f"{form.device_id}\n".encode(), private=True)
    durable.sync_filesystem(state)


def set_address(static: address.Address, file: Path) -> None:
    if static.address == address.DHCP:
        file.unlink(missing_ok=True)
    else:
        durable.write(file, address.configuration(static))
        file.chmod(0o644)
