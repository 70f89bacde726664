"""What the set-up files that are meant for Raspberry Pi OS ask for."""

from dataclasses import dataclass, field
from pathlib import Path

from abupdate import parsing
from abupdate.device.setup import form as forms
from abupdate.device.setup.wifi import Network

PASSWORD = "a user and a password: only root can log in, with an SSH key"
KEYBOARD = "the keyboard layout"


@dataclass
class Found:
    """Nothing in it has been checked yet."""

    settings: list[tuple[str, str]] = field(default_factory=list)  # by their names in setup.txt
    networks: list[Network] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # what has been asked for in vain

    def add_key(self, key: str) -> None:
        """A comment such as DOMAIN\\nick comes out of YAML with a line break, which must not cost the key."""
        is_sound = key.isprintable() and not parsing.is_garbled(key)
        self.settings.append(("SSHKey", key.strip() if is_sound else " ".join(key.split()[:2])))

    def form(self, zones: Path) -> forms.Form:
        """A bad value costs no other: a network does without its country, and the others without it."""
        form = forms.of(dict.fromkeys(self.settings), zones)
        for network in dict.fromkeys(self.networks):
            needed = [("WifiName", network.name), ("WifiPassword", network.password)]
            needed += [("WifiHidden", "yes")] if network.hidden else []
            whole = forms.of(
                [*needed, ("WifiCountry", network.country)] if network.country else needed, zones
            )
            form.mistakes += whole.mistakes
            form.networks += whole.networks or forms.of(needed, zones).networks
        return form
