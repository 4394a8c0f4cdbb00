//! The addresses and aliases that a server's answer gives to a name.

use std::time::Duration;

use passt_inany::Addr;
use passt_rules::Name;
use zerocopy::FromBytes;

use crate::dns::message::{
    CLASS_IN, Header, Question, RCODE, TYPE_A, TYPE_AAAA, TYPE_CNAME, TYPE_HTTPS, TYPE_SVCB,
    is_same_name, to_name,
};
use crate::dns::record::{Record, name_at, records};
use crate::dns::svcb::Service;

/// The longest chain of CNAMEs that is followed.
const MAX_CNAMES: usize = 16;

/// What a server said of the name in question, each item with its time to live.
#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) rcode: u16,
    /// The addresses at the end of its chain of CNAMEs, with those that SVCB records hint at.
    pub(crate) addresses: Vec<(Addr, Duration)>,
    /// The targets of those CNAME and SVCB records, which a client may look up next.
    pub(crate) targets: Vec<(Name, Duration)>,
}

impl Answer {
    /// Records about other names are ignored, and so is all that follows a broken one.
    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let (header, body) = Header::read_from_prefix(message).ok()?;
        let mut answer = Self {
            rcode: header.flags.get() & RCODE,
            ..Self::default()
        };
        if let Some((question, rest)) = Question::split_off(body).filter(|_| header.questions == 1)
        {
            let all = records(message, message.len() - rest.len());
            let section = all.take(header.answers.get().into());
            let records: Vec<_> = section
                .filter(|record| record.header.class == CLASS_IN)
                .collect();
            let owner = answer.follow_cnames(question.wire_name, &records, message);
            for record in records
                .iter()
                .filter(|record| is_same_name(&record.owner, &owner))
            {
                answer.read(record, message);
            }
        }
        Some(answer)
    }

    /// Returns the name at the end of the chain.
    fn follow_cnames(&mut self, wire_name: &[u8], records: &[Record], message: &[u8]) -> Vec<u8> {
        let mut owner = wire_name.to_vec();
        for _ in 0..MAX_CNAMES {
            let mut cnames = records
                .iter()
                .filter(|record| record.header.kind == TYPE_CNAME);
            let Some(record) = cnames.find(|record| is_same_name(&record.owner, &owner)) else {
                break;
            };
            let Some((target, _)) = name_at(message, record.data.start) else {
                break;
            };
            self.add_target(&target, record);
            owner = target;
        }
        owner
    }

    fn read(&mut self, record: &Record, message: &[u8]) {
        let data = &message[record.data.clone()];
        let addresses = match record.header.kind.get() {
            TYPE_A => <[u8; 4]>::try_from(data)
                .map(Addr::from)
                .into_iter()
                .collect(),
            TYPE_AAAA => <[u8; 16]>::try_from(data)
                .map(Addr::from)
                .into_iter()
                .collect(),
            TYPE_SVCB | TYPE_HTTPS => {
                Service::parse(record, message).map_or(Vec::new(), |service| {
                    self.add_target(&service.target, record);
                    service.hints(message)
                })
            }
            _ => Vec::new(),
        };
        self.addresses
            .extend(addresses.into_iter().map(|addr| (addr, ttl(record))));
    }

    fn add_target(&mut self, wire_name: &[u8], record: &Record) {
        let name = to_name(wire_name).filter(|name| !name.as_str().is_empty());
        self.targets.extend(name.map(|name| (name, ttl(record))));
    }
}

fn ttl(record: &Record) -> Duration {
    Duration::from_secs(record.header.ttl.get().into())
}
