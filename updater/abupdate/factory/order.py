"""What one card is to get: the settings of setup.txt, and secret files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from abupdate import parsing
from abupdate.device.setup import form as forms
from abupdate.device.setup import report_login
from abupdate.device.setup.address import DHCP
from abupdate.device.setup.form import Form
from abupdate.device.setup.secrets import Secret
from abupdate.disk.layout import BACKUP_LOGIN
from abupdate.errors import Code, Error


@dataclass(frozen=True)
class Order:
    place: str  # for messages
    form: Form
    secrets: list[Secret]

    @property
    def backup_login(self) -> report_login.Login | None:
        name = f"{self.place}: {BACKUP_LOGIN}"
        files = (secret.data for secret in self.secrets if secret.path == Path(BACKUP_LOGIN))
        return next((report_login.in_lines(parsing.all_lines(data, name), name) for data in files), None)

    @classmethod
    def of(cls, settings: Iterable[tuple[str, str]], secrets: list[Secret], place: str) -> "Order":
        """Of two values for a setting the later counts, but SSH keys add up."""
        pairs = list(settings)
        if any(name == "Timezone" for name, _ in pairs):
            hint = "Set Timezone= in the project's mkosi.conf, or in a setup.txt on the card."
            raise Error(f"{place}: a time zone cannot be provisioned", hint=hint, code=Code.INVALID_ARGUMENT)
        single = [pair for pair in dict(pairs).items() if pair[0] != "SSHKey"]
        form = forms.of([*single, *(pair for pair in pairs if pair[0] == "SSHKey")], zones=Path())
        if form.mistakes:
            raise Error(
                f"{place}: {form.mistakes[0]}", hint="No card has been changed.", code=Code.INVALID_ARGUMENT
            )
        return cls(place, form, list({secret.path: secret for secret in secrets}.values()))


def check_distinct(orders: Iterable[Order]) -> None:
    """Two devices with one name or one address would take each other's traffic."""
    first: dict[tuple[str, str], Order] = {}
    for order in orders:
        static = order.form.address.address if order.form.address else DHCP
        # Without the prefix, which is the number that a spreadsheet counts up when a cell is dragged down.
        own = {"Hostname": order.form.hostname, "Address": "" if static == DHCP else static.partition("/")[0]}
        own["backup login"] = login.user if (login := order.backup_login) else ""  # it could read the other's
        for name, value in own.items():
            if value and (earlier := first.setdefault((name, value), order)) is not order:
                raise Error(
                    f"{order.place}: it has the {name} of {earlier.place}",
                    hint="Each row needs one of its own. Devices on separate networks can have a sheet each.",
                    code=Code.INVALID_ARGUMENT,
                )
