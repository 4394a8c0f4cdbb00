//! The control socket's server: who is served, and when.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use passt_linux::{ACCEPT_RETRY, Interest, Poller, Watcher, namespace_cookie};
use tracing::{debug, warn};

use crate::connection::Connection;
use crate::reply::Reply;
use crate::{Instance, Question};

/// The most clients connected at once.
const MAX_CLIENTS: usize = 32;
/// When there are that many, one that has been idle for this long makes room for another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// Clients' tokens count up from the next one.
const LISTENER_TOKEN: u64 = 0;

#[derive(Debug)]
struct Client {
    token: u64,
    connection: Connection,
    last_active: Instant,
}

/// Serves pesto clients without ever blocking.
///
/// No client waits for another, unless there are 32: then the one that has been idle for
/// longest makes room, once that is a second. The one client that gets questions, the prompt,
/// never does.
///
/// Whoever can connect is trusted, so make the socket with [`listen`](crate::listen).
#[derive(Debug)]
pub struct Server {
    listener: UnixListener,
    /// Our own set, which the caller's holds as one descriptor.
    poller: Poller,
    watcher: Watcher,
    /// The one that was active last is at the end.
    clients: Vec<Client>,
    last_token: u64,
    /// Set while the listener is not watched: when to accept clients again.
    deadline: Option<Instant>,
    has_refused: bool,
}

impl Server {
    /// Serves `listener`. `watcher` reports `token` whenever there is work.
    pub fn new(listener: UnixListener, watcher: &Watcher, token: u64) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let poller = Poller::new()?;
        watcher.add(&poller, token, Interest::READ)?;
        let watcher = poller.watcher(0);
        watcher.add(&listener, LISTENER_TOKEN, Interest::READ)?;
        let (clients, last_token) = (Vec::new(), LISTENER_TOKEN);
        Ok(Self {
            listener,
            poller,
            watcher,
            clients,
            last_token,
            deadline: None,
            has_refused: false,
        })
    }

    /// When to call [`Server::serve`] even if the token is not ready. `None` when idle.
    pub const fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Does one short step for each client that is ready. A failure costs only that client.
    pub fn serve(&mut self, instance: &mut impl Instance, now: Instant) {
        if let Err(error) = self.try_serve(instance, now) {
            debug!("Control socket: {error}");
        }
    }

    /// Whether a client gets questions.
    pub fn has_prompt(&self) -> bool {
        (self.clients.iter()).any(|client| client.connection.is_prompting())
    }

    /// Passes `question` to the prompt, if there is one. That is dropped if it reads nothing.
    pub fn ask(&mut self, question: Question) {
        self.notify(&Reply::Question(question));
    }

    /// Tells the prompt that the question with this `id` is over.
    pub fn withdraw(&mut self, id: u64) {
        self.notify(&Reply::Withdrawn(id));
    }

    fn notify(&mut self, line: &Reply) {
        self.clients.retain_mut(
            |Client {
                 token, connection, ..
             }| {
                !connection.is_prompting()
                    || (connection.notify(line))
                        .and_then(|()| self.watcher.modify(&*connection, *token, Interest::WRITE))
                        .inspect_err(|error| warn!("dropped pesto --prompt: {error}"))
                        .is_ok()
            },
        );
    }

    fn try_serve(&mut self, instance: &mut impl Instance, now: Instant) -> io::Result<()> {
        let events = self.poller.wait(Some(Duration::ZERO))?;
        for token in events.map(|event| event.token).collect::<Vec<_>>() {
            match token {
                LISTENER_TOKEN => self.accept(instance, now)?,
                token => self.step(token, instance, now)?,
            }
        }
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.wait_until(None)?;
        }
        Ok(())
    }

    fn accept(&mut self, instance: &impl Instance, now: Instant) -> io::Result<()> {
        let is_prompt = |client: &Client| client.connection.is_prompting();
        let idlest = usize::from(self.clients.first().is_some_and(is_prompt));
        if self.clients.len() == MAX_CLIENTS {
            let room_at = self.clients[idlest].last_active + IDLE_TIMEOUT;
            if now < room_at {
                return self.wait_until(Some(room_at));
            }
        }
        let socket = match self.listener.accept() {
            Ok((socket, _)) => socket,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return self.wait_until(Some(now + ACCEPT_RETRY)).and(Err(error)),
        };
        if instance.refuses_other_namespaces() && !self.admits(&socket) {
            return Ok(());
        }
        if self.clients.len() == MAX_CLIENTS {
            let idle = self.clients.remove(idlest).connection;
            idle.dismiss("this client was idle, and others were waiting; try again");
        }
        self.last_token += 1;
        let (token, connection) = (self.last_token, Connection::new(socket, instance)?);
        self.watcher.add(&connection, token, Interest::WRITE)?;
        self.clients.push(Client {
            token,
            connection,
            last_active: now,
        });
        Ok(())
    }

    /// Whether the client is known to be in our network namespace.
    fn admits(&mut self, client: &impl AsFd) -> bool {
        let reason = match (namespace_cookie(&self.listener), namespace_cookie(client)) {
            (Ok(ours), Ok(theirs)) if ours == theirs => return true,
            (Ok(_), Ok(_)) => "it is in another network namespace",
            _ => "it takes Linux 5.14 to tell it from the guest",
        };
        // The guest could fill the log otherwise.
        if !std::mem::replace(&mut self.has_refused, true) {
            warn!("refused a client of the control socket: {reason}");
        }
        false
    }

    fn step(&mut self, token: u64, instance: &mut impl Instance, now: Instant) -> io::Result<()> {
        let Some(index) = self.clients.iter().position(|client| client.token == token) else {
            return Ok(());
        };
        let mut client = self.clients.remove(index);
        // The guest may have connected before there were any rules.
        let is_admitted = !instance.refuses_other_namespaces() || self.admits(&client.connection);
        let next = if is_admitted {
            client.connection.step(instance)
        } else {
            Ok(None)
        };
        let has_set_rules = client.connection.take_has_set_rules();
        if has_set_rules {
            self.dismiss_all(
                Connection::is_listing_rules,
                "the rules have changed; try again",
            );
        }
        // There is memory for one set of new rules, and a stalled client must not hold it.
        if has_set_rules || client.connection.is_reloading() {
            self.dismiss_all(
                Connection::is_reloading,
                "another client has sent newer rules",
            );
        }
        if client.connection.is_prompting() {
            self.dismiss_all(Connection::is_prompting, "another prompt has taken over");
        }
        if let Ok(Some(interest)) = next {
            self.watcher.modify(&client.connection, token, interest)?;
            client.last_active = now;
            self.clients.push(client);
        }
        if self.deadline.is_some() && self.clients.len() < MAX_CLIENTS {
            self.wait_until(None)?;
        }
        next.map(drop)
    }

    fn dismiss_all(&mut self, is_meant: fn(&Connection) -> bool, reason: &str) {
        let meant = self
            .clients
            .extract_if(.., |client| is_meant(&client.connection));
        meant.for_each(|client| client.connection.dismiss(reason));
    }

    /// Keeps new clients waiting until `deadline`, or lets them in.
    fn wait_until(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        self.deadline = deadline;
        let interest = if deadline.is_some() {
            Interest::empty()
        } else {
            Interest::READ
        };
        self.watcher
            .modify(&self.listener, LISTENER_TOKEN, interest)
    }
}
