//! One guest behind a fence, and the DNS messages that it exchanges.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use passt_fence::dns::{DnsServer, PendingQueries};
use passt_fence::proxy::Scheme;
use passt_fence::{Decision, Fence, NewFlow, Proxy, QueryAction, Route};
use passt_inany::Endpoint;
use passt_rules::{HostView, Policy, Protocol};
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, ResourceRecord, TYPE};

pub(crate) const PROXY: &str = "192.0.2.1:3128";
pub(crate) const ID: u16 = 0x1234;

pub(crate) struct Guest {
    pub(crate) fence: Fence,
    pub(crate) pending: PendingQueries,
    pub(crate) host: HostView,
    pub(crate) now: Instant,
}

pub(crate) fn endpoint(text: &str) -> Endpoint {
    text.parse::<SocketAddr>().unwrap().into()
}

/// Rules are separated by commas.
pub(crate) fn policy(rules: &str) -> Policy {
    let mut policy = Policy::default();
    policy
        .push_lines(rules.replace(',', "\n").as_bytes())
        .unwrap();
    policy
}

pub(crate) fn proxy(scheme: Scheme, exemptions: &str) -> Proxy {
    let mut proxy = Proxy::new(scheme, vec![endpoint(PROXY)]);
    proxy.name = "proxy.test".parse().ok();
    exemptions
        .split_whitespace()
        .for_each(|rule| proxy.exempt(rule.parse().unwrap()));
    proxy
}

pub(crate) fn question(name: &str, kind: TYPE) -> Packet<'_> {
    let mut packet = Packet::new_query(ID);
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name);
    packet.questions = vec![Question::new(name, kind.into(), CLASS::IN.into(), false)];
    packet
}

pub(crate) fn bytes(packet: &Packet) -> Vec<u8> {
    packet.build_bytes_vec_compressed().unwrap()
}

/// An address record if `data` is an address, and else a CNAME.
pub(crate) fn record<'a>(name: &'a str, data: &'a str) -> ResourceRecord<'a> {
    let data = match data.parse() {
        Ok(IpAddr::V4(addr)) => RData::A(addr.into()),
        Ok(IpAddr::V6(addr)) => RData::AAAA(addr.into()),
        Err(_) => RData::CNAME(CNAME(Name::new_unchecked(data))),
    };
    ResourceRecord::new(Name::new_unchecked(name), CLASS::IN, 30, data)
}

pub(crate) fn answer(query: &[u8], records: &[(&str, &str)]) -> Vec<u8> {
    let mut reply = Packet::parse(query).unwrap().into_reply();
    reply.answers = records
        .iter()
        .map(|(name, data)| record(name, data))
        .collect();
    bytes(&reply)
}

pub(crate) fn address_in(reply: &[u8]) -> Option<String> {
    let reply = Packet::parse(reply).unwrap();
    assert_eq!(reply.id(), ID);
    reply.answers.iter().find_map(|record| match &record.rdata {
        RData::A(a) => Some(std::net::Ipv4Addr::from_bits(a.address).to_string()),
        _ => None,
    })
}

impl Guest {
    pub(crate) fn new(rules: &str) -> Self {
        Self::of(Fence::new(
            policy(rules),
            None,
            1,
            Fence::DEFAULT_TABLE_LIMIT,
        ))
    }

    pub(crate) fn behind(proxy: Proxy, rules: &str) -> Self {
        Self::of(Fence::new(
            policy(rules),
            Some(proxy),
            1,
            Fence::DEFAULT_TABLE_LIMIT,
        ))
    }

    pub(crate) fn of(fence: Fence) -> Self {
        let mut host = HostView::default();
        host.addresses = vec!["192.0.2.2/24".parse().unwrap()];
        Self {
            fence,
            pending: PendingQueries::new(DnsServer::Resolver),
            host,
            now: Instant::now(),
        }
    }

    pub(crate) fn send(&mut self, message: &[u8]) -> QueryAction {
        self.fence
            .judge_query(&mut self.pending, message.into(), self.now)
            .action
    }

    pub(crate) fn forwarded(&mut self, query: &Packet) -> Vec<u8> {
        match self.send(&bytes(query)) {
            QueryAction::Forward(sent) => sent,
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn own_reply(&mut self, query: &Packet) -> Vec<u8> {
        match self.send(&bytes(query)) {
            QueryAction::Reply(reply) => reply,
            other => panic!("{other:?}"),
        }
    }

    pub(crate) fn receive(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        self.fence
            .take_answer(&mut self.pending, message.into(), self.now)
    }

    /// The address that the guest gets for `name`, if the resolver would give these `records`.
    pub(crate) fn look_up(&mut self, name: &str, records: &[(&str, &str)]) -> Option<String> {
        address_in(&match self.send(&bytes(&question(name, TYPE::A))) {
            QueryAction::Forward(sent) => self.receive(&answer(&sent, records)).unwrap(),
            QueryAction::Reply(reply) => reply,
            QueryAction::Drop => panic!("{name} was dropped"),
        })
    }

    pub(crate) fn resolve(&mut self, name: &str, truth: &str) -> Option<String> {
        self.look_up(name, &[(name, truth)])
    }

    /// The synthetic address of `name`, whose query must not leave.
    pub(crate) fn synthetic(&mut self, name: &str) -> String {
        address_in(&self.own_reply(&question(name, TYPE::A))).unwrap()
    }

    pub(crate) fn judge(&mut self, protocol: Protocol, to: &str) -> Decision {
        self.fence
            .judge(NewFlow::new(protocol, endpoint(to)), &self.host, self.now)
    }

    pub(crate) fn route(&mut self, protocol: Protocol, to: &str) -> Option<Route> {
        let decision = self.judge(protocol, to);
        decision.is_allowed().then_some(decision.route)
    }

    pub(crate) fn reaches(&mut self, to: &str) -> bool {
        self.judge(Protocol::Tcp, to).is_allowed()
    }
}
