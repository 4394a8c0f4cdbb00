//! The binary messages of the pesto protocol: the greeting and the client's request.

use std::io::Read;

use passt_inany::{Addr, Family, Port};
use passt_rules::{Capabilities, Direction, Forward, ForwardTable, Policy, Protocol};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Instance, ProxyHosts, RuleEdit, Tables};

const MAGIC: [u8; 8] = *b"basil:s\0";
const VERSION: u32 = 2;
const NAME_SIZE: usize = 128;
const INTERFACE_SIZE: usize = 16;

/// In place of a table's id, ends the list of tables.
const END: u8 = 0;
/// In place of the first table's id, asks for the status. Our addition.
pub(crate) const STATUS_REQUEST: u8 = 0xff;
/// In place of the first table's id, precedes the length and text of a rules file. Our addition.
const POLICY_REQUEST: u8 = 0xfe;
/// In place of the first table's id, asks for questions. Lines of answers follow. Our addition.
pub(crate) const PROMPT_REQUEST: u8 = 0xfd;
/// In place of the first table's id, precedes two rules files, each after its length: the rules
/// to add and those to remove. Our addition.
const EDIT_REQUEST: u8 = 0xfc;
/// Before either request for rules, precedes the length and JSON of [`ProxyHosts`]. Our addition.
const PROXY_HOSTS: u8 = 0xfb;
/// The most text in a part that is parsed in one step.
const MAX_PART: usize = 128 << 10;
/// What a server says of a request that it does not know.
pub(crate) const UNKNOWN_TABLE: &str = "an unknown or repeated table";

const TCP: u8 = 6;
const UDP: u8 = 17;
/// Stands for a dual-stack listener, and for the default target.
const NO_ADDRESS: Addr = Addr::unspecified(Family::V6);

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Flags: u8 {
        const DUAL_STACK = 1;
        const BEST_EFFORT = 2;
        const AUTO = 4;
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    magic: [u8; 8],
    version: U32,
    name_size: U32,
    interface_size: U32,
}

/// Follows a table's id in the greeting.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TableHeader {
    name: [u8; NAME_SIZE],
    capabilities: U32,
    count: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Rule {
    listen: [u8; 16],
    target: [u8; 16],
    interface: [u8; INTERFACE_SIZE],
    first: U16,
    last: U16,
    to: U16,
    protocol: u8,
    flags: u8,
}

impl Rule {
    fn encode(rule: &Forward) -> Self {
        let mut flags = Flags::empty();
        flags.set(Flags::DUAL_STACK, rule.listen.is_none());
        flags.set(Flags::BEST_EFFORT, rule.best_effort);
        flags.set(Flags::AUTO, rule.auto);
        Self {
            listen: rule.listen.unwrap_or(NO_ADDRESS).octets(),
            target: rule.target.unwrap_or(NO_ADDRESS).octets(),
            interface: padded(rule.interface.as_deref().unwrap_or_default()),
            first: rule.first.0.into(),
            last: rule.last.0.into(),
            to: rule.to.0.into(),
            protocol: if rule.protocol == Protocol::Tcp {
                TCP
            } else {
                UDP
            },
            flags: flags.bits(),
        }
    }

    fn decode(&self) -> Result<Forward, Error> {
        let flags = Flags::from_bits(self.flags).ok_or(Error::Protocol("unknown rule flags"))?;
        let protocol = match self.protocol {
            TCP => Protocol::Tcp,
            UDP => Protocol::Udp,
            _ => return Err(Error::Protocol("a rule is neither TCP nor UDP")),
        };
        let listen = match (flags.contains(Flags::DUAL_STACK), Addr::from(self.listen)) {
            (false, addr) => Some(addr),
            (true, NO_ADDRESS) => None,
            (true, _) => return Err(Error::Protocol("a dual-stack rule has an address")),
        };
        let interface = self
            .interface
            .split(|byte| *byte == 0)
            .next()
            .unwrap_or_default();
        let interface = str::from_utf8(interface)
            .map_err(|_| Error::Protocol("an interface's name is not text"))?;
        let mut rule =
            Forward::same_ports(protocol, Port(self.first.get())..=Port(self.last.get()));
        rule.listen = listen;
        rule.interface = (!interface.is_empty()).then(|| interface.into());
        rule.target = Some(Addr::from(self.target)).filter(|addr| !addr.is_unspecified());
        rule.to = Port(self.to.get());
        rule.best_effort = flags.contains(Flags::BEST_EFFORT);
        rule.auto = flags.contains(Flags::AUTO);
        Ok(rule)
    }
}

fn padded<const SIZE: usize>(text: &str) -> [u8; SIZE] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

const fn table_id(direction: Direction) -> u8 {
    match direction {
        Direction::Inbound => 1,
        Direction::Outbound => 3,
    }
}

/// The table that `id` names, which must not be among those `seen` in this message.
fn next_table(id: u8, mut seen: impl Iterator<Item = Direction>) -> Result<Direction, Error> {
    let direction = Direction::ALL
        .into_iter()
        .find(|direction| table_id(*direction) == id);
    let fresh = direction.filter(|direction| !seen.any(|earlier| earlier == *direction));
    fresh.ok_or(Error::Protocol(UNKNOWN_TABLE))
}

fn append_rules(message: &mut Vec<u8>, rules: &[Forward]) {
    for rule in rules {
        message.extend(Rule::encode(rule).as_bytes());
    }
}

pub(crate) fn greeting(instance: &impl Instance) -> Vec<u8> {
    let hello = Hello {
        magic: MAGIC,
        version: VERSION.into(),
        name_size: (NAME_SIZE as u32).into(),
        interface_size: (INTERFACE_SIZE as u32).into(),
    };
    let mut message = hello.as_bytes().to_vec();
    for direction in Direction::ALL {
        let Some(capabilities) = instance.capabilities(direction) else {
            continue;
        };
        let rules = instance.forwards(direction);
        let header = TableHeader {
            name: padded(Tables::name(direction)),
            capabilities: capabilities.bits().into(),
            count: (rules.len() as u32).into(),
        };
        message.push(table_id(direction));
        message.extend(header.as_bytes());
        append_rules(&mut message, rules);
    }
    message.push(END);
    message
}

pub(crate) fn read_greeting(server: &mut impl Read) -> Result<Tables, Error> {
    let hello = Hello::read_from_io(&mut *server)?;
    let sizes = [hello.name_size, hello.interface_size].map(|size| size.get() as usize);
    if hello.magic != MAGIC {
        return Err(Error::Protocol("wrong greeting"));
    }
    if !(1..=VERSION).contains(&hello.version.get()) {
        return Err(Error::Version(hello.version.get()));
    }
    if sizes != [NAME_SIZE, INTERFACE_SIZE] {
        return Err(Error::Protocol("wrong name sizes"));
    }
    let mut tables = Vec::new();
    while let id @ 1.. = u8::read_from_io(&mut *server)? {
        let direction = next_table(id, tables.iter().map(ForwardTable::direction))?;
        let header = TableHeader::read_from_io(&mut *server)?;
        let capabilities = Capabilities::from_bits_truncate(header.capabilities.get());
        let mut table = ForwardTable::new(direction, capabilities);
        for _ in 0..header.count.get() {
            table.add(Rule::read_from_io(&mut *server)?.decode()?)?;
        }
        tables.push(table);
    }
    Ok(Tables(tables))
}

pub(crate) fn update(tables: &Tables) -> Vec<u8> {
    let mut message = Vec::new();
    for table in &tables.0 {
        message.push(table_id(table.direction()));
        message.extend((table.rules().len() as u32).to_be_bytes());
        append_rules(&mut message, table.rules());
    }
    message.push(END);
    message
}

pub(crate) fn policy_request(policy: &Policy, hosts: &ProxyHosts) -> Vec<u8> {
    [proxy_hosts(hosts), vec![POLICY_REQUEST], rules_file(policy)].concat()
}

pub(crate) fn edit_request(edit: &RuleEdit, hosts: &ProxyHosts) -> Vec<u8> {
    let [added, removed] = [&edit.added, &edit.removed].map(rules_file);
    [proxy_hosts(hosts), vec![EDIT_REQUEST], added, removed].concat()
}

fn proxy_hosts(hosts: &ProxyHosts) -> Vec<u8> {
    match serde_json::to_string(hosts) {
        Ok(text) if !hosts.is_empty() => [vec![PROXY_HOSTS], with_length(&text)].concat(),
        _ => Vec::new(),
    }
}

/// With the proxies' credentials.
fn rules_file(policy: &Policy) -> Vec<u8> {
    with_length(&format!("{policy:#}"))
}

fn with_length(text: &str) -> Vec<u8> {
    let len = u32::try_from(text.len()).unwrap_or(u32::MAX);
    [&len.to_be_bytes(), text.as_bytes()].concat()
}

/// What a client wants.
pub(crate) enum Request<'a> {
    Status,
    Update(Tables),
    Edit(Box<RuleEdit>, ProxyHosts),
    /// As much of the answers as has come.
    Prompt(&'a [u8]),
    /// The length of a rules file, and as much of it as has come.
    Policy {
        len: usize,
        start: &'a [u8],
        proxy_hosts: ProxyHosts,
    },
}

/// The checked request that `received` starts with, or `None` while it is incomplete.
///
/// A message that could only grow past two full tables or a full policy is an error at once.
pub(crate) fn parse_request<'a>(
    received: &'a [u8],
    instance: &impl Instance,
) -> Result<Option<Request<'a>>, Error> {
    match received {
        [STATUS_REQUEST, ..] => Ok(Some(Request::Status)),
        [PROMPT_REQUEST, rest @ ..] => Ok(Some(Request::Prompt(rest))),
        [POLICY_REQUEST | EDIT_REQUEST, ..] => parse_rules(received, ProxyHosts::default()),
        [PROXY_HOSTS, rest @ ..] => {
            let Some((text, rest)) = split_part(rest)? else {
                return Ok(None);
            };
            let hosts = serde_json::from_slice(text);
            parse_rules(
                rest,
                hosts.or(Err(Error::Protocol("malformed proxy hosts")))?,
            )
        }
        _ => Ok(parse_update(received, instance)?.map(Request::Update)),
    }
}

fn parse_rules(received: &[u8], hosts: ProxyHosts) -> Result<Option<Request<'_>>, Error> {
    match received {
        [] => Ok(None),
        [POLICY_REQUEST, rest @ ..] => parse_policy(rest, hosts),
        [EDIT_REQUEST, rest @ ..] => parse_edit(rest, hosts),
        _ => Err(Error::Protocol("proxy hosts without rules")),
    }
}

fn parse_policy(received: &[u8], proxy_hosts: ProxyHosts) -> Result<Option<Request<'_>>, Error> {
    let Ok((len, start)) = U32::read_from_prefix(received) else {
        return Ok(None);
    };
    let len = len.get() as usize;
    if len > Policy::MAX_TEXT {
        return Err(passt_rules::Error::PolicyFull.into());
    }
    Ok(Some(Request::Policy {
        len,
        start,
        proxy_hosts,
    }))
}

fn parse_edit(received: &[u8], hosts: ProxyHosts) -> Result<Option<Request<'_>>, Error> {
    let Some((added, rest)) = split_part(received)? else {
        return Ok(None);
    };
    let Some((removed, _)) = split_part(rest)? else {
        return Ok(None);
    };
    let mut edit = RuleEdit::default();
    edit.added.push_lines(added)?;
    edit.removed.push_lines(removed)?;
    Ok(Some(Request::Edit(edit.into(), hosts)))
}

/// A text that follows its length, and what comes after it.
type Part<'a> = (&'a [u8], &'a [u8]);

fn split_part(received: &[u8]) -> Result<Option<Part<'_>>, Error> {
    match U32::read_from_prefix(received) {
        Ok((len, _)) if len.get() as usize > MAX_PART => Err(Error::LongEdit),
        Ok((len, rest)) => Ok(rest.split_at_checked(len.get() as usize)),
        Err(_) => Ok(None),
    }
}

fn parse_update(received: &[u8], instance: &impl Instance) -> Result<Option<Tables>, Error> {
    let Some(sections) = split_update(received)? else {
        return Ok(None);
    };
    let mut tables = Vec::new();
    for (direction, rules) in sections {
        let capabilities = instance
            .capabilities(direction)
            .ok_or(Error::NoTable(direction))?;
        let mut table = ForwardTable::new(direction, capabilities);
        for rule in rules {
            table.add(rule.decode()?)?;
        }
        tables.push(table);
    }
    Ok(Some(Tables(tables)))
}

type Section<'a> = (Direction, &'a [Rule]);

/// Looks only at the counts, so that a message that trickles in is cheap.
fn split_update(mut rest: &[u8]) -> Result<Option<Vec<Section<'_>>>, Error> {
    let mut sections: Vec<Section> = Vec::new();
    while let Some((&id, after_id)) = rest.split_first() {
        if id == END {
            return Ok(Some(sections));
        }
        let direction = next_table(id, sections.iter().map(|section| section.0))?;
        let Ok((count, after_count)) = U32::read_from_prefix(after_id) else {
            break;
        };
        let count = count.get() as usize;
        if count > ForwardTable::MAX_RULES {
            return Err(passt_rules::Error::TooMany.into());
        }
        let Ok((rules, after_rules)) = <[Rule]>::ref_from_prefix_with_elems(after_count, count)
        else {
            break;
        };
        sections.push((direction, rules));
        rest = after_rules;
    }
    Ok(None)
}
