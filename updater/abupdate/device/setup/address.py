"""A static address, and systemd-networkd's configuration for it."""

import ipaddress
import re
from typing import NamedTuple

_MATCHES = {"wired": ["Type=ether", "Kind=!*"], "wifi": ["WLANInterfaceType=station"]}
DHCP = "dhcp"


class Address(NamedTuple):
    address: str  # or DHCP, which takes an earlier one back
    gateway: str
    dns: str
    interface: str


def check_address(text: str) -> str:
    if text.lower() == DHCP:
        return DHCP
    try:
        own = ipaddress.ip_interface(text.replace(" ", "")) if "/" in text and "%" not in text else None
    except ValueError:
        own = None
    if own is None:
        raise ValueError("an address with the length of its prefix, such as 192.168.1.50/24, or dhcp")
    ends = own.network.network_address, own.network.broadcast_address
    if own.version == 4 and own.network.prefixlen < 31 and own.ip in ends:
        raise ValueError("the device's own, and neither the first nor the last of its network")
    return str(own)


def _host(text: str) -> str:
    if "%" in text:
        raise ValueError(text)
    return str(ipaddress.ip_address(text))


def check_gateway(text: str) -> str:
    try:
        return _host(text)
    except ValueError:
        raise ValueError("an address, such as 192.168.1.1") from None


def check_dns(text: str) -> str:
    try:
        return " ".join(map(_host, re.split(r"[\s,;]+", text)))
    except ValueError:
        raise ValueError("one address or several, such as 192.168.1.1") from None


def check_interface(text: str) -> str:
    name = text.lower().replace("-", "")
    if (name := {"ethernet": "wired", "eth0": "wired", "wlan0": "wifi"}.get(name, name)) not in _MATCHES:
        raise ValueError("wired or wifi")
    return name


def is_reachable(address: Address) -> bool:
    """Whether the gateway lies in the address's network."""
    gateway = ipaddress.ip_address(address.gateway)
    return gateway.is_link_local or gateway in ipaddress.ip_interface(address.address).network


def configuration(address: Address) -> bytes:
    values = {"Address": address.address, "Gateway": address.gateway, "DNS": address.dns or address.gateway}
    lines = ["[Match]", *_MATCHES[address.interface], "", "[Network]"]
    return "\n".join([*lines, *(f"{name}={text}" for name, text in values.items() if text), ""]).encode()
