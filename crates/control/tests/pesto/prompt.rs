//! The client that gets questions.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use passt_control::{Answer, Choice, Question};
use passt_rules::Protocol;

use crate::rig::Rig;

fn question(id: u64) -> Question {
    Question {
        id,
        protocol: Protocol::Tcp,
        name: Some("example.org".into()),
        address: None,
        port: 443,
    }
}

fn prompt(rig: &mut Rig) -> UnixStream {
    let mut client = rig.connect();
    rig.received(&client);
    client.write_all(&[0xfd]).unwrap();
    assert_eq!(rig.received(&client), b"\"prompting\"\n");
    client
}

#[test]
fn answers_may_come_in_pieces_and_a_malformed_one_ends_the_prompt() {
    let mut rig = Rig::new();
    let mut client = prompt(&mut rig);
    rig.instance.questions.push(question(7));
    for piece in [
        "{\"id\": 7, \"ans",
        "wer\": \"once\"}\r\n{\"id\":7,\"answer\":\"allow\"}\n",
    ] {
        client.write_all(piece.as_bytes()).unwrap();
        rig.settle();
    }
    assert_eq!(
        rig.instance.answers,
        [Answer {
            id: 7,
            answer: Choice::Once
        }]
    );
    assert_eq!(rig.received(&client), b"{\"too_late\":7}\n");
    client.write_all(&[b' '; 2000]).unwrap();
    assert!(rig.received(&client).starts_with(b"{\"refused\""));
    assert!(!rig.server.has_prompt());
}

#[test]
fn an_idle_prompt_makes_room_for_nobody_but_one_that_reads_nothing_is_dropped() {
    let mut rig = Rig::new();
    let _prompt = prompt(&mut rig);
    let mut others = Vec::new();
    for _ in 0..40 {
        others.push(rig.connect());
        rig.now += Duration::from_secs(2);
        rig.settle();
    }
    assert!(rig.server.has_prompt());
    for id in 0..20_000 {
        rig.server.ask(question(id));
        rig.settle();
    }
    assert!(!rig.server.has_prompt());
}
