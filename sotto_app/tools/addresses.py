"""The policy on which network addresses a tool or a webhook may reach."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

_NAT64 = IPv6Network("64:ff9b::/96")
_HOST_NAME = re.compile(r"([\w-]+\.)*[\w-]*[a-z_][\w-]*")


@dataclass(frozen=True, slots=True)
class AddressPolicy:
    """Public addresses are allowed, link-local ones never, and the rest only as listed here."""

    networks: tuple[IPv4Network | IPv6Network, ...] = ()
    hosts: frozenset[str] = frozenset()
    loopback: bool = False

    @classmethod
    def allowing(cls, entries: Iterable[str], *, loopback: bool = False) -> "AddressPolicy":
        """Build a policy that allows the listed networks (`10.0.0.0/8`), addresses and hosts."""
        networks, hosts = [], set()
        for entry in filter(None, map(str.strip, entries)):
            if _HOST_NAME.fullmatch(_normalize_host(entry)):
                hosts.add(_normalize_host(entry))
                continue
            try:
                networks.append(ip_network(entry, strict=False))
            except ValueError:
                raise ValueError(
                    f"{entry!r} is not a network, an address or a host name. "
                    "Write it like 10.0.0.0/8 or tools.internal, with no scheme or port."
                ) from None
        return cls(tuple(networks), frozenset(hosts), loopback)

    def explain_refusal(self, host: str, address: str) -> str | None:
        """Return why `host` may not be reached at `address`, or None if it may be."""
        ip = _unwrap_ipv4(ip_address(address))
        if ip.is_link_local:
            return f"{host} is at a link-local address, which tools may never use."
        if ip.is_multicast or ip.is_unspecified:
            return f"{host} is not the address of one machine."
        if _normalize_host(host) in self.hosts or any(ip in network for network in self.networks):
            return None
        if _is_public(ip) or (ip.is_loopback and self.loopback):
            return None
        kind = "loopback" if ip.is_loopback else "private"
        return f"{host} is at a {kind} address. To allow it, list it in SOTTO_ALLOWED_NETWORKS."


def _normalize_host(host: str) -> str:
    return host.lower().removesuffix(".")


def _unwrap_ipv4(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Return the IPv4 address that an IPv6 address embeds, or else the address unchanged."""
    if isinstance(ip, IPv4Address):
        return ip
    if ip in _NAT64:
        return IPv4Address(ip.packed[-4:])
    if ip.ipv4_mapped:
        return ip.ipv4_mapped
    return ip.sixtofour or ip


def _is_public(ip: IPv4Address | IPv6Address) -> bool:
    site_local = isinstance(ip, IPv6Address) and ip.is_site_local
    return ip.is_global and not ip.is_reserved and not site_local
