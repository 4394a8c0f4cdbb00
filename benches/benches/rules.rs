//! Outbound rules: their memory, the longest step of a reload, and the cost of a verdict.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use divan::Bencher;
use fastrand::Rng;
use passt_inany::{Endpoint, Port};
use passt_rules::{Format, HostView, Loader, Name, Policy, Protocol, Review, Subject, Translation};

/// What the control socket reads in one step.
const SLICE: usize = 8192;

fn name(number: usize) -> String {
    format!("host-{number}.example.org")
}

/// Makes the rule with that number.
type Line = fn(usize) -> String;

const NAMES: Line = |number| format!("deny {}", name(number));
/// Each has to be found an exception to the last rule, which is the most work for a review.
const EXCEPTIONS: Line = |number| match number + 1 {
    Policy::MAX_RULES => "deny .example.org".into(),
    _ => format!("allow {}", name(number)),
};
const ADDRESSES: Line =
    |number| format!("deny {}", Ipv4Addr::from_bits(0x0a00_0000 + number as u32));
const PORTS: Line = |number| format!("deny tcp:any:{}", number + 1);
const PORT_RANGES: Line = |number| format!("deny tcp:any:{}-{}", number / 2 + 1, number + 1);

fn host() -> HostView {
    let mut host = HostView::default();
    host.addresses = vec!["192.0.2.2/24".parse().expect("it is a prefix")];
    host
}

/// Loads rules as the control socket does, and returns the longest step too.
fn reload(line: Line, count: usize) -> (Policy, Duration) {
    let text: String = (0..count).map(|number| line(number) + "\n").collect();
    let (mut longest, mut start) = (Duration::ZERO, Instant::now());
    let mut end_step = || {
        longest = longest.max(start.elapsed());
        start = Instant::now();
    };
    let mut loader = Loader::new(Policy::default(), usize::MAX);
    for slice in text.as_bytes().chunks(SLICE) {
        loader
            .feed(Format::Rules, slice)
            .expect("the rules are valid");
        end_step();
    }
    let (mut review, host) = (Review::new(loader.finish()), host());
    while !review.step(&host, &Translation::default()) {
        end_step();
    }
    (review.finish().0, longest)
}

#[divan::bench(args = [1, Policy::MAX_RULES])]
fn verdict_among_names(bencher: Bencher, rules: usize) {
    let (policy, host, mut rng) = (reload(NAMES, rules).0, host(), Rng::with_seed(1));
    let to = Endpoint::new(Ipv4Addr::new(203, 0, 113, 1).into(), Port(443));
    bencher
        .with_inputs(|| {
            name(rng.usize(..2 * rules))
                .parse::<Name>()
                .expect("it is a name")
        })
        .bench_local_refs(|name| policy.judge(&Subject::new(Protocol::Tcp, to).named(name), &host));
}

fn verdict_by_port(bencher: Bencher, policy: &Policy) {
    let (host, mut rng) = (host(), Rng::with_seed(1));
    let addr = Ipv4Addr::new(203, 0, 113, 1).into();
    bencher.bench_local(|| {
        policy.allows(
            Protocol::Tcp,
            Endpoint::new(addr, Port(rng.u16(1..))),
            &host,
        )
    });
}

#[divan::bench(args = [1, 60_000])]
fn verdict_among_ports(bencher: Bencher, rules: usize) {
    verdict_by_port(bencher, &reload(PORTS, rules).0);
}

#[divan::bench(args = [1, 60_000])]
fn verdict_among_port_ranges(bencher: Bencher, rules: usize) {
    verdict_by_port(bencher, &reload(PORT_RANGES, rules).0);
}

fn main() {
    for (kind, line, count) in [
        ("names", NAMES, Policy::MAX_RULES),
        ("exceptions", EXCEPTIONS, Policy::MAX_RULES),
        ("addresses", ADDRESSES, Policy::MAX_RULES),
        ("ports", PORTS, 60_000),
        ("port ranges", PORT_RANGES, 60_000),
    ] {
        let mut runs = [(); 5].map(|()| reload(line, count));
        runs.sort_by_key(|(_, longest)| *longest);
        let (policy, longest) = &runs[runs.len() / 2];
        let bytes = policy.memory() / count;
        println!("{count} {kind}: {bytes} bytes each, longest step of a reload {longest:.1?}");
    }
    divan::Divan::default()
        .sample_count(2000)
        .config_with_args()
        .main();
}
