//! ARP, NDP, DHCP and DHCPv6 for one guest: request in, reply out.
