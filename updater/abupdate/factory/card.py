"""Writing an order onto a card's state partition."""

import os
import uuid

from abupdate import durable
from abupdate.device.backup import record as backups
from abupdate.device.record.device import Device
from abupdate.device.setup import identity, ownership, report_login
from abupdate.device.setup.secrets import OWN, Secret
from abupdate.disk import initrd, layout
from abupdate.errors import Code, Error
from abupdate.factory.order import Order
from abupdate.signing import keys, ssh

# A release has this file if it reads all that is written here.
MARK = "usr/lib/abupdate/provisioning"


class Card:
    def __init__(self, device: Device) -> None:
        self._device, self._state = device, device.state_folder
        if not device.state_is_persistent:
            hint = "Flash the card anew."
            raise Error("the state partition cannot be mounted", hint=hint, code=Code.STATE_UNAVAILABLE)
        if not (device.tree(device.default) / MARK).exists():
            raise Error(
                f"release {device.default.version} is from an abupdate that knows no provisioning",
                hint="Flash an image that this abupdate has built.",
                code=Code.UNSUPPORTED_FORMAT,
            )

    def _read(self, name: str) -> str:
        return path.read_text().strip() if (path := self._state / name).exists() else ""

    def _once(self, name: str, data: bytes) -> str:
        if not self._read(name):
            durable.write(self._state / name, data, private=True)
        return self._read(name)

    @property
    def number(self) -> str:
        """Tells it from every other card, once it has been named."""
        return self._read(layout.CARD)

    @property
    def device_id(self) -> str:
        return self._read(layout.DEVICE_ID)

    @property
    def takes_backups(self) -> bool:
        return bool(self._device.config.backup_to)

    @property
    def backup_password(self) -> str:
        return self._read(layout.BACKUP_PASSWORD)

    def prepare_backups(self, password: str, *, restore: bool) -> None:
        self._once(layout.BACKUP_PASSWORD, f"{password}\n".encode())
        if restore and not (self._state / layout.BACKUP_MARK).exists():
            backups.set_request(self._device, backups.Request())

    def _check_backup_login(self, order: Order) -> None:
        kind = {"s3": "s3", "rest": "basic"}.get(self._device.config.backup_to.partition(":")[0])
        given = order.backup_login or report_login.load(self._state, layout.BACKUP_LOGIN)
        if kind and (not given or given.kind != kind):
            raise Error(
                f"{order.place}: the card's backups need a login of their own, which starts with {kind}:",
                hint=f"Use --file {layout.BACKUP_LOGIN}=FILE, or a column text:{layout.BACKUP_LOGIN}.",
                code=Code.INVALID_ARGUMENT,
            )

    def name(self) -> dict[str, str]:
        """Gives it what it would make at its first boot, unless it has that. Returns it, for the books."""
        public = keys.public_of(identity.host_key(self._state, create=True))
        return {
            "card": self._once(layout.CARD, f"{uuid.uuid4()}\n".encode()),
            "machine_id": self._once(initrd.MACHINE_ID, f"{uuid.uuid4().hex}\n".encode()),
            "ssh_host_key": ssh.public_line(public),
            "ssh_fingerprint": ssh.fingerprint(public),
            "release": self._device.default.version,
        }

    def _owner(self, secret: Secret) -> tuple[int, int]:
        return secret.ids(self._device.path("/etc/passwd"))

    def check(self, order: Order) -> None:
        """Raises for all that `write` would refuse."""
        self._check_backup_login(order)
        owners: dict[str, str] = {}
        paths = {secret.path for secret in order.secrets}
        for secret in order.secrets:
            self._owner(secret)
            top, path, problem = secret.path.parts[0], self._state / secret.path, ""
            if top in OWN or top.removesuffix(".pub") in OWN:
                problem = "abupdate uses that name"
            elif owners.setdefault(top, secret.owner) != secret.owner:
                problem = f"its folder belongs to {owners[top]}, and no other user can enter that"
            elif (
                path.resolve() != self._state.resolve() / secret.path
                or path.is_dir()
                or paths & set(secret.path.parents)
            ):
                problem = "a link, a file or a folder is in the way"
            if problem:
                raise Error(
                    f"cannot write {secret.path}: {problem}",
                    hint="Choose another path.",
                    code=Code.INVALID_ARGUMENT,
                )

    def write(self, order: Order) -> None:
        """The device ID comes last, so a card that has one has all the rest."""
        factory = ownership.begin(self._state)  # has a copy of what a factory reset is to bring back
        for secret in order.secrets:
            for folder in (self._state / name for name in reversed(secret.path.parents[:-1])):
                folder.mkdir(0o700, exist_ok=True)
                os.chown(folder, *self._owner(secret))
            durable.write(path := self._state / secret.path, secret.data, private=True)
            os.chown(path, *self._owner(secret))
            if factory and ownership.is_set_up(secret.path):
                ownership.copy_file(secret.path, self._state, factory)
        for place in filter(None, (factory, self._state)):
            if order.form.hostname:
                durable.write(place / initrd.HOSTNAME, f"{order.form.hostname}\n".encode(), private=True)
            identity.keep(order.form, place)
