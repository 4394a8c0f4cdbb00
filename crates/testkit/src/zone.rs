//! A real resolver for chosen names, and a client that asks for any name.

use std::fs;
use std::net::{IpAddr, TcpStream};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};

use crate::dns::{read_message, write_message};
use crate::{Net, eventually, receive, scratch};

/// dnsmasq, serving a few records. It runs on when this is dropped.
#[derive(Debug)]
pub struct Zone {
    log: String,
}

impl Zone {
    /// Serves port 53 of `address`. A record is a name, and another name or addresses with commas.
    pub fn serve(net: &Net, address: impl ToString, records: &[(&str, &str)]) -> Self {
        let (address, log) = (address.to_string(), scratch("queries"));
        let option = |(name, value): &(&str, &str)| match value.split(',').next() {
            Some(first) if first.parse::<IpAddr>().is_ok() => {
                format!(" --host-record={name},{value}")
            }
            _ => format!(" --cname={name},{value}"),
        };
        net.spawn(&format!(
            "dnsmasq --keep-in-foreground --conf-file=/dev/null --pid-file= --user=root --no-resolv --no-hosts \
             --local=/#/ --bind-interfaces --listen-address={address} --log-queries --log-facility={log}{}",
            records.iter().map(option).collect::<String>()
        ));
        let zone = Self { log };
        eventually("the resolver starts", || zone.queries().contains("started"));
        zone
    }

    /// Its log, which has every name that it was asked for.
    pub fn queries(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

/// A query for a name's IPv4 addresses, or for the type after it: ` AAAA`, ` DS` or ` DNSKEY`.
pub fn query(question: &str) -> Vec<u8> {
    let (name, kind) = match question.rsplit_once(' ') {
        Some((name, "AAAA")) => (name, TYPE::AAAA),
        Some((name, "DS")) => (name, TYPE::DS),
        Some((name, "DNSKEY")) => (name, TYPE::DNSKEY),
        _ => (question, TYPE::A),
    };
    let mut packet = Packet::new_query(fastrand::u16(..));
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new_unchecked(name);
    packet.questions = vec![Question::new(name, kind.into(), CLASS::IN.into(), false)];
    packet.build_bytes_vec().expect("memory takes anything")
}

/// The first address in a reply, or its code if that is an error, or else nothing.
pub fn outcome(reply: &[u8]) -> String {
    let reply = Packet::parse(reply).expect("not a DNS message");
    let address = reply.answers.iter().find_map(|record| match &record.rdata {
        RData::A(a) => Some(IpAddr::from(a.address.to_be_bytes())),
        RData::AAAA(aaaa) => Some(IpAddr::from(aaaa.address.to_be_bytes())),
        _ => None,
    });
    match (address, reply.rcode()) {
        (Some(address), _) => address.to_string(),
        (None, RCODE::NoError) => String::new(),
        (None, code) => format!("{code:?}"),
    }
}

/// The [`outcome`] of the next reply on a connection to a resolver.
#[track_caller]
pub fn next_outcome(stream: &TcpStream) -> String {
    outcome(&read_message(stream).expect("no reply"))
}

impl Net {
    /// The [`outcome`] of a [`query`] to `server`, over UDP.
    #[track_caller]
    pub fn ask(&self, server: impl ToString, question: &str) -> String {
        let socket = self.udp_to((server.to_string(), 53));
        socket.send(&query(question)).expect("cannot send");
        outcome(&receive(&socket).0)
    }

    /// [`Net::ask`] over TCP.
    #[track_caller]
    pub fn ask_over_tcp(&self, server: impl ToString, question: &str) -> String {
        let stream = self
            .connect((server.to_string(), 53))
            .expect("cannot connect");
        write_message(&stream, &query(question)).expect("cannot send");
        next_outcome(&stream)
    }
}
