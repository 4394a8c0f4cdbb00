//! The tables of resolved and synthetic addresses, up to their limits.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use passt_fence::proxy::Scheme;
use passt_fence::{Fence, Reason, Route};
use passt_rules::Protocol::Tcp;

use crate::guest::{Guest, policy, proxy};

const LIMIT: usize = 256 << 10;

fn proxied(seed: u128) -> Guest {
    Guest::of(Fence::new(
        policy(""),
        Some(proxy(Scheme::Socks5h, "")),
        seed,
        LIMIT,
    ))
}

#[test]
fn a_wildcard_does_not_push_out_its_neighbours() {
    let mut guest = Guest::new("allow tcp:good.test:22, allow tcp:*.pages.test:443");
    guest.resolve("good.test", "203.0.113.1");
    for number in 0..1000 {
        guest.resolve(&format!("n{number}.pages.test"), "203.0.113.1");
    }
    assert!(guest.reaches("203.0.113.1:22"));
    assert_eq!(
        guest.judge(Tcp, "203.0.113.1:443").name.unwrap().as_str(),
        "n999.pages.test"
    );
}

#[test]
fn a_full_table_forgets_the_oldest_lookup_that_is_not_in_use() {
    let mut guest = Guest::of(Fence::new(policy("allow *.test"), None, 1, LIMIT));
    let address = |number: u32| Ipv4Addr::from_bits(0x0b00_0000 + number).to_string();
    let mut open = Vec::new();
    for number in 0..3000 {
        let [alias, target] = ["a", "b"].map(|start| format!("{start}{number:060}.test"));
        guest.look_up(&alias, &[(&alias, &target), (&target, &address(number))]);
        open.extend((number == 0).then(|| guest.judge(Tcp, "11.0.0.0:22")));
        assert!(guest.fence.table_memory() <= LIMIT);
    }
    let known = [0, 1, 2500, 2999].map(|number| guest.reaches(&(address(number) + ":22")));
    assert_eq!(known, [true, false, true, true]);
}

#[test]
fn a_synthetic_address_is_never_given_out_twice() {
    let mut guest = proxied(1);
    // Leaves 4096 addresses of the first range, so that it runs out.
    let routes = [
        "198.19.0.0/16",
        "198.18.128.0/17",
        "198.18.64.0/18",
        "198.18.32.0/19",
        "198.18.16.0/20",
    ];
    guest
        .fence
        .set_routes(&routes.map(|route| route.parse().unwrap()));
    let [kept, stale] = ["kept.test", "stale.test"].map(|name| guest.synthetic(name));
    let mut given = HashSet::from([kept.clone(), stale.clone()]);
    for number in 0..6000 {
        let address = guest.synthetic(&format!("n{number}.test"));
        let octets = address.parse::<Ipv4Addr>().unwrap().octets();
        assert!(
            matches!(
                octets,
                [198, 18, ..16, 1..=254] | [240..=254, _, _, 1..=254]
            ),
            "{address}"
        );
        assert!(given.insert(address) && guest.fence.table_memory() <= LIMIT);
        if number % 100 == 0 {
            assert_eq!(guest.synthetic("kept.test"), kept);
        }
    }
    assert_eq!(
        guest.judge(Tcp, &(stale + ":22")).reason,
        Some(Reason::UnknownAddress)
    );
    assert_eq!(guest.route(Tcp, "198.19.0.1:22"), Some(Route::Tunnel));
}

#[test]
fn each_run_has_its_own_synthetic_addresses() {
    let firsts: HashSet<_> = (0..20)
        .map(|seed| proxied(seed).synthetic("a.test"))
        .collect();
    assert_eq!(firsts.len(), 20);
    let beside_a_tunnel = |seed| {
        let mut guest = proxied(seed);
        guest.fence.set_routes(&["198.18.0.0/16".parse().unwrap()]);
        guest.synthetic("a.test")
    };
    assert_eq!(
        (0..20).map(beside_a_tunnel).collect::<HashSet<_>>().len(),
        20
    );
}

#[test]
fn a_name_moves_when_the_host_gains_a_route_to_its_address() {
    let mut guest = proxied(1);
    assert!(guest.synthetic("a.test").starts_with("198."));
    guest
        .fence
        .set_routes(&["0.0.0.0/0", "198.18.0.0/15"].map(|route| route.parse().unwrap()));
    assert!(guest.synthetic("a.test").starts_with('2'));
}
