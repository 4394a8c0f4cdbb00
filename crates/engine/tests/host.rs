//! An embedded engine follows its host by its own turns, with no second process or thread.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, process};

use nix::poll::{PollFd, PollFlags, poll};
use passt_engine::autoconf::Network;
use passt_engine::inany::{Addr, Family};
use passt_engine::{Builder, Config, Engine, Event, HostOptions};

fn engine(resolv_conf: &Path, config: Config) -> Engine {
    let mut options = HostOptions::default();
    options.resolv_conf = resolv_conf.into();
    let builder = Builder::from_host(config, options).unwrap();
    builder.without_link().build().unwrap()
}

/// Waits as a caller with its own loop would: for the descriptor, or the deadline.
fn await_resolv_conf(engine: &mut Engine) {
    loop {
        let limit = Instant::now() + Duration::from_secs(30);
        let wait = engine.next_deadline().unwrap_or(limit).min(limit);
        let wait = wait.saturating_duration_since(Instant::now()).as_millis() as u16;
        poll(&mut [PollFd::new(engine.as_fd(), PollFlags::POLLIN)], wait).unwrap();
        assert!(Instant::now() < limit, "nothing woke us");
        engine.poll().unwrap();
        if std::iter::from_fn(|| engine.next_event())
            .any(|event| matches!(event, Event::ResolvConf(_)))
        {
            return;
        }
    }
}

#[test]
fn the_resolvers_are_followed_and_an_isolated_guest_gets_a_forwarder() {
    let path = env::temp_dir().join(format!("passt-engine-resolv-{}", process::id()));
    let [first, second]: [Addr; 2] =
        ["203.0.113.1", "203.0.113.2"].map(|text| text.parse().unwrap());
    fs::write(&path, format!("nameserver {first}\n")).unwrap();
    let mut config = Config::default();
    config.policy.isolate();
    let (mut open, mut isolated) = (engine(&path, Config::default()), engine(&path, config));
    let forwarder = |engine: &Engine| engine.config().translation.aliases[Family::V4].dns_forward;
    assert_eq!(open.config().guest.dns, [first]);
    assert_eq!(
        (forwarder(&open), forwarder(&isolated)),
        (None, Some(first))
    );

    for (domain, replace) in [("a.test", true), ("b.test", false)] {
        let written = if replace {
            path.with_extension("new")
        } else {
            path.clone()
        };
        fs::write(&written, format!("nameserver {second}\nsearch {domain}\n")).unwrap();
        fs::rename(written, &path).unwrap();
        await_resolv_conf(&mut open);
        await_resolv_conf(&mut isolated);
        assert_eq!(open.config().guest.dns, [second]);
        assert_eq!(open.config().guest.search, [domain]);
        // What it was told earlier still leads to the host's resolvers.
        assert_eq!(isolated.config().guest.dns, [first]);
    }
    fs::remove_file(path).unwrap();
}

#[test]
fn what_the_caller_has_set_is_kept() {
    let mut config = Config::default();
    let network = Network::new("192.0.2.7/24".parse().unwrap(), "192.0.2.1".parse().ok());
    config.guest.families.v4 = Some(network);
    config.guest.dns = vec!["203.0.113.53".parse().unwrap()];
    config.guest.search = vec!["example.org".into()];
    config.udp_timeout = Duration::from_secs(7);
    let kept = engine(Path::new("/dev/null"), config.clone()).config();
    let given = kept.guest.families.v4.unwrap();
    assert_eq!(
        (given.address, given.gateway),
        (network.address, network.gateway)
    );
    assert_eq!(
        (kept.guest.dns, kept.guest.search),
        (config.guest.dns, config.guest.search)
    );
    assert_eq!(kept.udp_timeout, config.udp_timeout);
}
