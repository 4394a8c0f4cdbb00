//! Parsing, classification and conversion.

use std::net::SocketAddr;

use passt_inany::{Addr, Endpoint, Family, ParseError, Prefix};

fn addr(text: &str) -> Addr {
    text.parse().unwrap()
}

fn prefix(text: &str) -> Prefix {
    text.parse().unwrap()
}

#[test]
fn an_address_has_one_spelling() {
    for text in ["127.0.0.1", "[127.0.0.1]", "::FFFF:7f00:1"] {
        assert_eq!(addr(text), Addr::loopback(Family::V4));
        assert_eq!(addr(text).to_string(), "127.0.0.1");
    }
    assert_ne!(addr("0.0.0.0"), addr("::"));
    assert_eq!("[::1".parse::<Addr>(), Err(ParseError::Addr));
}

#[test]
fn classes_hold_for_both_versions() {
    assert!(addr("127.9.9.9").is_loopback() && addr("::1").is_loopback());
    assert!(addr("169.254.1.1").is_link_local() && addr("fe80::1").is_link_local());
    for text in ["0.0.0.0", "::", "224.0.0.1", "ff02::1", "255.255.255.255"] {
        assert!(!addr(text).is_unicast(), "{text}");
    }
}

#[test]
fn prefixes_stay_within_their_version() {
    assert!(prefix("0.0.0.0/0").contains(addr("203.0.113.1")));
    assert!(!prefix("0.0.0.0/0").contains(addr("2001:db8::1")));
    assert!(!prefix("::/0").contains(addr("203.0.113.1")));
    assert!(!prefix("192.0.2.7/25").contains(addr("192.0.2.128")));
    assert_eq!(prefix("192.0.2.7/24").network(), addr("192.0.2.0"));
    assert_eq!(prefix("::ffff:10.0.0.0/104"), prefix("10.0.0.0/8"));
    let too_long = "10.0.0.0/33".parse::<Prefix>();
    assert_eq!(too_long, Err(ParseError::PrefixLen { max: 32 }));
}

#[test]
fn a_dual_stack_peer_becomes_plain_ipv4() {
    let peer: SocketAddr = "[::ffff:192.0.2.1]:80".parse().unwrap();
    let plain = SocketAddr::from(Endpoint::from(peer));
    assert_eq!(plain, "192.0.2.1:80".parse().unwrap());
}

#[test]
fn only_an_ipv4_subnet_with_room_has_a_broadcast_address() {
    let broadcast = |text: &str| text.parse::<Prefix>().unwrap().broadcast();
    assert_eq!(broadcast("10.1.2.3/22"), "10.1.3.255".parse().ok());
    for text in ["10.1.2.3/31", "10.1.2.3/32", "2001:db8::/16"] {
        assert_eq!(broadcast(text), None);
    }
}

#[test]
fn endpoints_parse_and_never_lose_a_scope() {
    use passt_inany::{Endpoint, ParseError, ScopedEndpoint};
    let shown = |text: &str| text.parse::<Endpoint>().map(|parsed| parsed.to_string());
    assert_eq!(shown("[::ffff:192.0.2.7]:80").unwrap(), "192.0.2.7:80");
    assert_eq!(shown("192.0.2.7"), Err(ParseError::Endpoint));
    assert_eq!(shown("[fe80::1%2]:80"), Err(ParseError::Scope));
    let scoped: ScopedEndpoint = "[fe80::1%2]:80".parse().unwrap();
    assert_eq!((scoped.scope, &*scoped.to_string()), (2, "[fe80::1%2]:80"));
}
