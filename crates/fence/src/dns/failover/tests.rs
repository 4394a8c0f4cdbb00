use super::*;

/// Resolver `v` is a VPN's, and `p` a public one.
struct Rig {
    health: Health<char>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let (mut health, now) = (Health::default(), Instant::now());
        health.set(&['v', 'p']);
        Self { health, now }
    }

    /// A new query, and whom it is sent to at once.
    fn query(&mut self, transport: Transport) -> (Failover<char>, String) {
        let mut query = Failover::new(&mut self.health, transport, self.now);
        let asked = self.after(Duration::ZERO, &mut query);
        (query, asked)
    }

    /// Whom `query` asks after `pause`; `!` is the held reply, and `x` the error.
    fn after(&mut self, pause: Duration, query: &mut Failover<char>) -> String {
        self.now += pause;
        let steps = std::iter::from_fn(|| match query.step(&mut self.health, self.now) {
            Step::Ask(resolver) => Some(resolver),
            Step::DeliverHeld => Some('!'),
            Step::Unreachable => Some('x'),
            Step::Wait(_) | Step::Done => None,
        });
        steps.collect()
    }

    fn lose_one(&mut self) {
        let (mut query, _) = self.query(Transport::Udp);
        self.after(REPLY_TIMEOUT, &mut query);
        let handling = query.on_reply(&mut self.health, 'p', Reply::Answer);
        assert_eq!(handling, Handling::Deliver);
    }
}

#[test]
fn only_several_silences_in_a_row_demote() {
    let mut rig = Rig::new();
    for _ in 0..5 {
        rig.lose_one();
        rig.lose_one();
        assert_eq!(rig.query(Transport::Udp).1, "v");
        rig.health.on_reply('v');
    }
    (0..3).for_each(|_| rig.lose_one());
    assert_eq!(rig.query(Transport::Udp).1, "vp");
}

#[test]
fn a_dead_resolver_is_tried_again_within_seconds_over_either_transport() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| rig.lose_one());
    for (transport, recheck) in [(Transport::Udp, "vp"), (Transport::Tcp, "v")] {
        rig.now += SLOW;
        assert_eq!(rig.query(transport).1, recheck);
        assert_eq!(rig.query(transport).1, "p");
    }
    rig.health.on_reply('v');
    assert_eq!(rig.query(Transport::Udp).1, "v");
}

#[test]
fn a_demoted_resolver_is_heard_even_if_it_is_slow() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| rig.lose_one());
    rig.now += SLOW;
    let (mut query, _) = rig.query(Transport::Udp);
    query.on_reply(&mut rig.health, 'p', Reply::Negative);
    assert_eq!(rig.after(REPLY_TIMEOUT, &mut query), "v!");
    rig.now += 3 * REPLY_TIMEOUT;
    let step = query.step(&mut rig.health, rig.now);
    assert!(matches!(step, Step::Wait(_)), "{step:?}");
    query.on_reply(&mut rig.health, 'v', Reply::Answer);
    assert_eq!(rig.query(Transport::Udp).1, "v");
}

#[test]
fn no_such_name_waits_for_an_earlier_resolver_that_is_slow() {
    for answers_at_last in [true, false] {
        let mut rig = Rig::new();
        let (mut query, _) = rig.query(Transport::Udp);
        assert_eq!(rig.after(REPLY_TIMEOUT, &mut query), "p");
        let handling = query.on_reply(&mut rig.health, 'p', Reply::Negative);
        assert_eq!(handling, Handling::Hold);
        assert_eq!(rig.after(Duration::ZERO, &mut query), "v");
        assert_eq!(rig.after(4 * REPLY_TIMEOUT, &mut query), "");
        if answers_at_last {
            let handling = query.on_reply(&mut rig.health, 'v', Reply::Answer);
            assert_eq!(handling, Handling::Deliver);
        }
        let expected = if answers_at_last { "" } else { "!" };
        assert_eq!(rig.after(SLOW, &mut query), expected);
    }
}

#[test]
fn failures_go_on_at_once_and_the_last_is_passed_on() {
    let mut rig = Rig::new();
    let (mut query, _) = rig.query(Transport::Udp);
    for (resolver, next) in [('v', "p"), ('p', "!")] {
        query.on_reply(&mut rig.health, resolver, Reply::Failure);
        assert_eq!(rig.after(Duration::ZERO, &mut query), next);
    }
    let (mut query, _) = rig.query(Transport::Tcp);
    for (resolver, next) in [('v', "p"), ('p', "x")] {
        query.on_error(resolver);
        assert_eq!(rig.after(Duration::ZERO, &mut query), next);
    }
}

#[test]
fn tcp_goes_to_the_resolver_that_has_just_served_udp() {
    let mut rig = Rig::new();
    let (mut query, _) = rig.query(Transport::Udp);
    query.on_reply(&mut rig.health, 'v', Reply::Failure);
    assert_eq!(rig.query(Transport::Tcp).1, "p");
    assert_eq!(rig.query(Transport::Udp).1, "v");
    rig.now += SLOW;
    assert_eq!(rig.query(Transport::Tcp).1, "v");
}

#[test]
fn replies_are_told_apart_by_their_header() {
    let reply = |flags, code, answers| Reply::of(&[0, 0, flags, code, 0, 1, 0, answers]);
    assert_eq!(reply(0x81, 0x80, 1), Reply::Answer);
    assert_eq!(reply(0x83, 0x80, 0), Reply::Answer, "truncated");
    assert_eq!(reply(0x81, 0x80, 0), Reply::Negative);
    assert_eq!(reply(0x81, 0x83, 0), Reply::Negative);
    assert_eq!(reply(0x81, 0x82, 0), Reply::Failure);
    assert_eq!(reply(0x81, 0x85, 0), Reply::Failure);
}
