//! The tables of resolved and stand-in addresses, up to their limits.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use passt_fence::dns::{Answer, Query, Resolved, StandIns};

const SHARED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

fn answer(name: &str, address: Ipv4Addr, ttl: u64) -> Answer {
    let mut query = vec![0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend([0, 0, 1, 0, 1]);
    let mut answer = Answer::parse(&Query::parse(&query).unwrap().answer(Some(address))).unwrap();
    answer.addresses[0].1 = Duration::from_secs(ttl);
    answer
}

fn names(table: &Resolved, address: Ipv4Addr, now: Instant) -> Vec<String> {
    let names = table.names(address.into(), now);
    names.map(|name| name.to_string()).collect()
}

#[test]
fn an_address_lasts_for_its_ttl_but_ten_minutes_at_least() {
    let (mut table, start) = (Resolved::default(), Instant::now());
    table.insert(&answer("long.test", SHARED, 3600), start);
    table.insert(&answer("short.test", SHARED, 0), start);
    table.insert(&answer("long.test", SHARED, 1), start);
    let after = |seconds| names(&table, SHARED, start + Duration::from_secs(seconds));
    assert_eq!(after(599), ["long.test", "short.test"]);
    assert_eq!(after(600), ["long.test"]);
    assert_eq!(after(3600), [""; 0]);
}

#[test]
fn a_wildcard_does_not_push_out_its_neighbours() {
    let (mut table, now) = (Resolved::default(), Instant::now());
    table.insert(&answer("good.test", SHARED, 0), now);
    for number in 0..1000 {
        table.insert(&answer(&format!("n{number}.pages.test"), SHARED, 0), now);
    }
    let names = names(&table, SHARED, now);
    assert_eq!(names.len(), Resolved::MAX_NAMES);
    assert_eq!(names[0], "n999.pages.test");
    assert_eq!(names.last().unwrap(), "good.test");
}

#[test]
fn a_full_table_forgets_the_oldest_lookup() {
    let (mut table, now) = (Resolved::default(), Instant::now());
    let address = |number| Ipv4Addr::from_bits(0x0a00_0000 + number);
    let limit = Resolved::MAX_PAIRS as u32;
    for number in (0..limit).chain([0, limit]) {
        table.insert(&answer("a.test", address(number), 0), now);
    }
    let known = [0, 1, 2, limit].map(|number| names(&table, address(number), now).len());
    assert_eq!(known, [1, 0, 1, 1]);
}

#[test]
fn a_name_in_use_keeps_its_stand_in_while_the_range_wraps() {
    let mut table = StandIns::default();
    let name = |number: u32| format!("n{number}.test").parse().unwrap();
    let [kept, stale] = [0, 1].map(|number| table.address(&name(number)));
    for number in 2..140_000 {
        let address = table.address(&name(number));
        assert!(StandIns::covers(address.into()) && address != kept);
        if number % 10_000 == 0 {
            assert_eq!(table.address(&name(0)), kept);
        }
        if number == 100_000 {
            assert_eq!(table.name(stale.into()), None);
        }
    }
    assert_eq!(**table.name(kept.into()).unwrap(), name(0));
    assert!(
        !StandIns::covers([198, 20, 0, 0].into()) && !StandIns::covers([198, 17, 255, 255].into())
    );
}
