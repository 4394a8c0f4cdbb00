//! `--ask` and `pesto --prompt`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, ChildStdout, Stdio};

use super::*;

pub(super) struct Prompt {
    pesto: Child,
    output: BufReader<ChildStdout>,
    errors: BufReader<ChildStderr>,
}

impl Prompt {
    /// Returns once the server knows of it.
    pub(super) fn start(options: &str) -> Self {
        let mut command = user_shell(&format!("exec pesto --prompt {options} control"));
        let command = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut pesto = command.spawn().unwrap();
        let output = BufReader::new(pesto.stdout.take().unwrap());
        let errors = BufReader::new(pesto.stderr.take().unwrap());
        let mut prompt = Self {
            pesto,
            output,
            errors,
        };
        assert_contains(&prompt.error(), &["waiting for questions"]);
        prompt
    }

    fn error(&mut self) -> String {
        (&mut self.errors).lines().next().unwrap().unwrap()
    }

    pub(super) fn question(&mut self) -> Value {
        serde_json::from_str(&(&mut self.output).lines().next().unwrap().unwrap()).unwrap()
    }

    fn shown(&mut self) -> String {
        String::from_utf8((&mut self.output).split(b'?').next().unwrap().unwrap()).unwrap()
    }

    fn say(&mut self, line: &str) {
        writeln!(self.pesto.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub(super) fn answer(&mut self, question: &Value, answer: &str) {
        self.say(&format!(
            r#"{{"id": {}, "answer": "{answer}"}}"#,
            question["id"]
        ));
    }
}

fn connect(guest: &Net, address: impl ToString) -> Task<std::io::Result<TcpStream>> {
    let (guest, address) = (guest.clone(), address.to_string());
    background(move || guest.connect((address, 7000)))
}

on_links!(answers_are_carried_out_and_remembered: tap Tap, stream Stream);

fn answers_are_carried_out_and_remembered(link: Link) {
    let zone = internet();
    let guest = steered(link, "--ask internet");
    assert_refused(&guest, FAR4, 7000);
    let (mut prompt, listener) = (Prompt::start("--json"), REMOTE.listen(("::", 7000)));
    let good = guest.ask(FORWARDER, "good.test");
    for answer in ["once", "allow"] {
        let connecting = connect(&guest, &good);
        let question = prompt.question();
        assert_eq!(
            (&question["protocol"], &question["name"], &question["port"]),
            (&"tcp".into(), &"good.test".into(), &7000.into())
        );
        prompt.say("allow");
        assert_contains(&prompt.error(), &["is not an answer"]);
        assert!(!connecting.is_finished());
        prompt.answer(&question, answer);
        chat(&(connecting.join().unwrap(), accept(&listener)));
    }
    chat(&(connect(&guest, &good).join().unwrap(), accept(&listener)));

    let bad = guest.ask(FORWARDER, "bad.test");
    let connecting = connect(&guest, &bad);
    let question = prompt.question();
    prompt.answer(&question, "deny");
    assert!(connecting.join().is_err() && connect(&guest, &bad).join().is_err());
    assert!(!zone.queries().contains("bad.test"));
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_person_is_asked_and_a_late_answer_goes_to_no_other_question() {
    lab(|| {
        internet();
        let guest = steered(Link::Tap, "--ask internet --ask-timeout 2");
        let (mut prompt, listener) = (Prompt::start(""), REMOTE.listen(("::", 7000)));
        let expiring = connect(&guest, OTHER4);
        assert_contains(&prompt.shown(), &[&format!("TCP to {OTHER4}, port 7000")]);
        assert_ne!(expiring.join().unwrap_err().kind(), ErrorKind::TimedOut);

        let connecting = connect(&guest, FAR4);
        prompt.say("a");
        assert_contains(&prompt.error(), &["too late"]);
        for reply in ["what", "O"] {
            assert_contains(&prompt.shown(), &[&FAR4.to_string()]);
            prompt.say(reply);
        }
        chat(&(connecting.join().unwrap(), accept(&listener)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_second_prompt_takes_over_and_its_end_denies_what_waits() {
    lab(|| {
        let guest = steered(Link::Tap, "--ask internet");
        let (mut first, _listener) = (Prompt::start("--json"), REMOTE.listen(("::", 7000)));
        let connecting = connect(&guest, FAR4);
        let question = first.question();
        let mut second = Prompt::start("--json");
        assert_eq!(second.question(), question);
        assert_contains(&first.error(), &["taken over"]);
        assert!(second.pesto.wait().unwrap().success());
        assert_ne!(connecting.join().unwrap_err().kind(), ErrorKind::TimedOut);
    });
}
