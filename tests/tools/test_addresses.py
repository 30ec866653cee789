"""Checks of the policy as a pure function. Nothing here opens a socket."""

import pytest

from sotto_app.tools.addresses import AddressPolicy


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses_are_allowed(address):
    assert AddressPolicy().explain_refusal("tool", address) is None


@pytest.mark.parametrize(
    "address",
    [
        *("10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "fd00::1", "fec0::1"),
        *("::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_private_addresses_are_refused_however_they_are_written(address):
    assert "private" in AddressPolicy(loopback=True).explain_refusal("tool", address)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"])
def test_loopback_needs_its_flag(address):
    assert "loopback" in AddressPolicy().explain_refusal("tool", address)
    assert AddressPolicy(loopback=True).explain_refusal("tool", address) is None


@pytest.mark.parametrize(
    "address", ["169.254.1.1", "fe80::1%eth0", "::ffff:169.254.1.1", "0.0.0.0", "::", "224.0.0.1"]
)
def test_no_setting_allows_link_local_unspecified_or_multicast_addresses(address):
    policy = AddressPolicy.allowing(["0.0.0.0/0", "::/0", "tool"], loopback=True)
    assert policy.explain_refusal("tool", address)


def test_only_the_listed_networks_and_hosts_may_be_private():
    policy = AddressPolicy.allowing([" 10.1.0.0/16", "", "192.168.0.7", "CRM.internal."])
    assert policy.explain_refusal("tool", "10.1.2.3") is None
    assert policy.explain_refusal("tool", "::ffff:192.168.0.7") is None
    assert policy.explain_refusal("crm.internal", "10.2.0.1") is None
    assert policy.explain_refusal("other.crm.internal", "10.2.0.1")


@pytest.mark.parametrize("entry", ["10.0.0.0/33", "10.0.0.256", "http://crm", "crm:8080"])
def test_a_mistyped_entry_is_named(entry):
    with pytest.raises(ValueError, match=entry):
        AddressPolicy.allowing([entry])
