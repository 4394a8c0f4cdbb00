//! Clients of the control socket that send anything, stall, and hang up.
//!
//! The rules in force are always valid tables, the server comes to rest, and
//! afterwards a real client is served and shown those rules.

#![no_main]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../crates/control/tests/pesto/rig.rs"]
mod rig;

use std::io::Write;
use std::time::Duration;

use arbitrary::Arbitrary;
use passt_control::{Client, Instance, Question};
use passt_fuzz::frames::address;
use passt_fuzz::{Blob, Damage, Sample, Size, Steps, pick, sealed_target, without_leaks};
use passt_inany::Addr;
use passt_rules::{Direction, ForwardTable, Protocol};

use crate::rig::Rig;

#[derive(Arbitrary, Debug)]
struct Rule {
    listen: Option<(bool, u8)>,
    target: Option<(bool, u8)>,
    interface: Option<Blob<16>>,
    first: Size,
    span: u8,
    to: Size,
    tcp: bool,
    flags: u8,
}

impl Rule {
    fn bytes(&self) -> Vec<u8> {
        let octets = |addr: Option<(bool, u8)>| {
            addr.map_or([0; 16], |(v6, index)| {
                Addr::from(address(v6, index)).octets()
            })
        };
        let mut interface = self
            .interface
            .as_ref()
            .map_or(Vec::new(), |name| name.0.clone());
        interface.resize(16, 0);
        let ports = [
            self.first.get(),
            self.first.get() + usize::from(self.span),
            self.to.get(),
        ];
        let ports = ports.map(|port| (port as u16).to_be_bytes());
        let rest = [
            if self.tcp { 6 } else { 17 },
            self.flags & 6 | u8::from(self.listen.is_none()),
        ];
        [
            &octets(self.listen)[..],
            &octets(self.target),
            &interface,
            ports.as_flattened(),
            &rest,
        ]
        .concat()
    }
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// The last client sends a table.
    Table {
        id: u8,
        rules: Vec<Rule>,
        damage: Damage,
    },
    End,
    Status,
    Policy(Blob<64>, Damage),
    Edit([Blob<32>; 2], Damage),
    Prompt,
    Answer(u8, Damage),
    /// The instance has a question for the prompt.
    Ask(u8),
    Raw(Blob<64>),
    Connect,
    Read(u8),
    HangUp(u8),
    Wait {
        seconds: u8,
    },
}

fn message(step: Step) -> Vec<u8> {
    match step {
        Step::Table { id, rules, damage } => {
            let mut bytes = vec![pick(&[1, 3], id)];
            bytes.extend((rules.len() as u32).to_be_bytes());
            bytes.extend(rules.iter().flat_map(Rule::bytes));
            damage.apply(bytes)
        }
        Step::Status => vec![0xff],
        Step::Policy(text, damage) => {
            let text = [&b"deny "[..], &text.0].concat();
            damage.apply([&[0xfe][..], &(text.len() as u32).to_be_bytes(), &text].concat())
        }
        Step::Edit(files, damage) => {
            let mut bytes = vec![0xfc];
            for file in files {
                let text = [&b"allow "[..], &file.0].concat();
                bytes.extend((text.len() as u32).to_be_bytes());
                bytes.extend(text);
            }
            damage.apply(bytes)
        }
        Step::Prompt => vec![0xfd],
        Step::Answer(id, damage) => {
            damage.apply(format!("{{\"id\":{id},\"answer\":\"once\"}}\n").into())
        }
        Step::Raw(bytes) => bytes.0,
        _ => vec![0],
    }
}

fn assert_valid(instance: &impl Instance) {
    for direction in Direction::ALL {
        let mut table = ForwardTable::new(direction, instance.capabilities(direction).unwrap());
        for rule in instance.forwards(direction) {
            table.add(rule.clone()).expect("a bad rule is in force");
        }
    }
}

sealed_target!(check: (Sample, u8, Steps<Step>));

fn check((sample, flows, steps): (Sample, u8, Steps<Step>)) {
    without_leaks(|| {
        let mut rig = Rig::new();
        rig.instance.flows = flows.into();
        let mut clients = vec![rig.connect()];
        for step in steps.0 {
            let count = clients.len();
            match step {
                // More would fill the backlog, and block us.
                Step::Connect if count < 12 => clients.push(rig.connect()),
                Step::Read(which) => drop(rig.received(&clients[usize::from(which) % count])),
                Step::HangUp(which) if count > 1 => {
                    drop(clients.remove(usize::from(which) % count))
                }
                Step::Wait { seconds } => rig.now += Duration::from_secs(seconds.into()),
                Step::Ask(id) => {
                    let question = Question {
                        id: id.into(),
                        protocol: Protocol::Tcp,
                        name: Some("example.org".into()),
                        address: None,
                        port: 443,
                    };
                    rig.instance.questions.push(question.clone());
                    rig.server.ask(question);
                }
                // The server may have hung up.
                step => drop(clients[count - 1].write(&message(step))),
            }
            rig.settle();
            assert_valid(&rig.instance);
        }
        drop(clients);
        rig.settle();
        assert_eq!(rig.server.deadline(), None, "the server is not idle");
        if !sample.is_chosen() {
            return;
        }
        let client = rig
            .with(Client::connect)
            .expect("the next client is not served");
        for direction in Direction::ALL {
            assert_eq!(
                client.tables().rules(direction),
                rig.instance.forwards(direction)
            );
        }
    });
}
