"""What a set-up leaves on the state partition."""

from pathlib import Path
from typing import TYPE_CHECKING

from abupdate import durable, log
from abupdate.device.setup import address, report_login, wifi
from abupdate.device.setup.form import Form
from abupdate.disk.layout import DEVICE_ID, HOST_KEY
from abupdate.errors import Code, Error

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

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
    if form.report_login:
        durable.write(state / report_login.FILE, f"{form.report_login}\n".encode(), private=True)
    if form.device_id:
        durable.write(state / DEVICE_ID, f"{form.device_id}\n".encode(), private=True)
    durable.sync_filesystem(state)


def host_key(state: Path, *, create: bool) -> "Ed25519PrivateKey":
    """With `create`, one is made if there is none, as on a device on which sshd has never run."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    path, encodings = state / HOST_KEY, serialization.Encoding
    if not path.exists() or not path.stat().st_size:
        if not create:
            hint = "Boot or provision the card first."
            raise Error("this device has no SSH host key", hint=hint, code=Code.STATE_UNAVAILABLE)
        new, form = Ed25519PrivateKey.generate(), serialization.PrivateFormat.OpenSSH
        durable.write(
            path, new.private_bytes(encodings.PEM, form, serialization.NoEncryption()), private=True
        )
    try:
        key = serialization.load_ssh_private_key(path.read_bytes().strip() + b"\n", None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        hint = "Delete it, and the device makes another."
        raise Error(f"{HOST_KEY} on the state partition is no Ed25519 key", hint=hint, code=Code.BAD_KEY)
    if create and not (shown := state / f"{HOST_KEY}.pub").exists():
        public = key.public_key().public_bytes(encodings.OpenSSH, serialization.PublicFormat.OpenSSH)
        with log.ignoring("writing the public host key"):
            durable.write(shown, public + b"\n", private=True)
    return key


def set_address(static: address.Address, file: Path) -> None:
    if static.address == address.DHCP:
        file.unlink(missing_ok=True)
    else:
        durable.write(file, address.configuration(static))
        file.chmod(0o644)
