//! `--prompt`: putting the server's questions to a person, or to a program.

use std::collections::VecDeque;
use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use nix::sys::termios::{FlushArg, tcflush};
use passt_control::{Answer, Answers, Choice, Client, Notice, Notices, Question};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

enum Input {
    /// `None` at the end, here and below.
    Server(std::result::Result<Option<Notice>, passt_control::Error>),
    Line(Option<io::Result<String>>),
}

/// Waits for the server and for standard input at once.
struct Prompt {
    inputs: Receiver<Input>,
    /// Each message has one line read.
    line_requests: Sender<()>,
    answers: Answers,
}

/// Serves until the server or standard input ends.
pub(crate) fn run(client: Client, is_json: bool) -> Result {
    let (notices, answers) = client.prompt()?;
    let prompt = Prompt::start(notices, answers);
    eprintln!("pesto: waiting for questions");
    match is_json {
        true => prompt.serve_program(),
        false => prompt.serve_person(),
    }
}

impl Prompt {
    fn start(mut notices: Notices, answers: Answers) -> Self {
        let ((from_server, inputs), (line_requests, requested)) =
            (mpsc::sync_channel(0), mpsc::channel());
        let from_user = from_server.clone();
        thread::spawn(move || while from_server.send(Input::Server(notices.receive())).is_ok() {});
        thread::spawn(move || {
            let mut lines = io::stdin().lines();
            (requested.iter()).try_for_each(|()| from_user.send(Input::Line(lines.next())))
        });
        Self {
            inputs,
            line_requests,
            answers,
        }
    }

    /// Every line of output is a question. They may be answered in any order.
    fn serve_program(mut self) -> Result {
        self.line_requests.send(())?;
        loop {
            match self.inputs.recv()? {
                Input::Server(notice) => match notice? {
                    Some(Notice::Question(question)) => {
                        writeln!(io::stdout(), "{}", serde_json::to_string(&question)?)?;
                    }
                    Some(Notice::TooLate(id)) => eprintln!("pesto: question {id} is not open"),
                    Some(Notice::Withdrawn(_)) => {}
                    None => return Ok(()),
                },
                Input::Line(None) => return Ok(()),
                Input::Line(Some(line)) => {
                    self.pass_on(line?.trim())?;
                    self.line_requests.send(())?;
                }
            }
        }
    }

    fn pass_on(&mut self, line: &str) -> Result {
        const FORM: &str = r#"write {"id": 1, "answer": "allow"}, or "once" or "deny""#;
        match serde_json::from_str(line) {
            Ok(answer) => self.answers.send(answer)?,
            Err(_) if line.is_empty() => {}
            Err(_) => eprintln!("pesto: {line:?} is not an answer: {FORM}"),
        }
        Ok(())
    }

    /// One question at a time. It stays until it is answered, also if it has expired, so that an
    /// answer never goes to a question which took its place.
    fn serve_person(mut self) -> Result {
        let (mut waiting, mut shown) = (VecDeque::new(), None);
        loop {
            if shown.is_none()
                && let Some(question) = waiting.pop_front()
            {
                self.show(&question)?;
                shown = Some(question);
            }
            match self.inputs.recv()? {
                Input::Server(notice) => match notice? {
                    Some(Notice::Question(question)) => waiting.push_back(question),
                    Some(Notice::Withdrawn(id)) => waiting.retain(|question| question.id != id),
                    Some(Notice::TooLate(_)) => {
                        eprintln!("pesto: the last answer came too late to count")
                    }
                    None => return Ok(()),
                },
                Input::Line(None) => return Ok(()),
                Input::Line(Some(line)) => match (shown.take(), choice(&line?)) {
                    (Some(Question { id, .. }), Some(answer)) => {
                        self.answers.send(Answer { id, answer })?
                    }
                    (Some(question), None) => waiting.push_front(question),
                    (None, _) => {}
                },
            }
        }
    }

    fn show(&self, question: &Question) -> Result {
        if io::stdin().is_terminal() {
            // What was typed before the question is no answer to it.
            tcflush(io::stdin(), FlushArg::TCIFLUSH)?;
        }
        write!(
            io::stdout(),
            "{question}: [a]llow, allow [o]nce, or [d]eny? "
        )?;
        io::stdout().flush()?;
        Ok(self.line_requests.send(())?)
    }
}

fn choice(line: &str) -> Option<Choice> {
    match &*line.trim().to_ascii_lowercase() {
        "a" | "allow" | "y" | "yes" => Some(Choice::Allow),
        "o" | "once" | "allow once" => Some(Choice::Once),
        "d" | "deny" | "n" | "no" => Some(Choice::Deny),
        _ => None,
    }
}
