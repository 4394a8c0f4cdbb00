//! One inspected connection, driven by the calling contract.

use std::time::Duration;

use passt_fence::inspect::{Inspector, Next};
use passt_fence::{Decision, Reason};
use passt_rules::Protocol;

use crate::guest::Guest;

/// Stands in `delivered` where the engine would run a handshake with the proxy.
pub(crate) const TUNNEL: &str = "<tunnel>";

pub(crate) struct Stream<'a> {
    guest: &'a Guest,
    flow: Decision,
    pub(crate) inspector: Inspector,
    waiting: Vec<u8>,
    pub(crate) delivered: Vec<u8>,
    /// How much of that was never copied.
    pub(crate) unread: usize,
    pub(crate) names: Vec<String>,
    /// The names that an audit would have denied.
    pub(crate) audited: Vec<String>,
    pub(crate) refusal: Option<Reason>,
}

impl<'a> Stream<'a> {
    pub(crate) fn open(guest: &'a mut Guest, to: &str) -> Self {
        let flow = guest.judge(Protocol::Tcp, to);
        assert!(flow.is_allowed(), "{to}");
        Self {
            inspector: guest.fence.inspector(&flow, true).unwrap(),
            guest,
            flow,
            waiting: Vec::new(),
            delivered: Vec::new(),
            unread: 0,
            names: Vec::new(),
            audited: Vec::new(),
            refusal: None,
        }
    }

    pub(crate) fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.waiting.extend(bytes.as_ref());
        self.advance(false)
    }

    pub(crate) fn respond(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        for len in 0..=bytes.as_ref().len() {
            self.inspector.read_response(&bytes.as_ref()[..len], false);
        }
        assert!(!self.inspector.wants_response());
        self.advance(false)
    }

    pub(crate) fn wait(&mut self, millis: u64) -> &mut Self {
        self.inspector
            .on_timer(self.guest.now + Duration::from_millis(millis));
        self.advance(false)
    }

    pub(crate) fn end(&mut self) -> &mut Self {
        self.advance(true)
    }

    /// What has been delivered since the last call.
    pub(crate) fn text(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.delivered)).into()
    }

    fn advance(&mut self, has_ended: bool) -> &mut Self {
        let Guest {
            fence, host, now, ..
        } = self.guest;
        while self.refusal.is_none() {
            match self.inspector.next() {
                Next::Send(bytes) => {
                    // A socket may take only a part.
                    let len = bytes.len().div_ceil(2);
                    self.delivered.extend(&bytes[..len]);
                    self.inspector.sent(len);
                }
                Next::Judge(claim) => {
                    let decision = fence.judge_claim(&self.flow, claim, host, *now);
                    self.names
                        .extend(decision.name.iter().map(|name| name.to_string()));
                    let audited = decision.audited.and(decision.name.as_ref());
                    self.audited.extend(audited.map(|name| name.to_string()));
                    self.refusal = decision.reason;
                    self.inspector.allow(decision.mode, decision.proxy_name());
                }
                Next::OpenTunnel => {
                    self.delivered.extend(TUNNEL.bytes());
                    self.inspector.tunnel_opened();
                }
                Next::Refuse(reason) => self.refusal = Some(reason),
                Next::Read | Next::Pass(_) if self.waiting.is_empty() && has_ended => {
                    self.inspector.finish();
                }
                Next::AwaitResponse => break,
                _ if self.waiting.is_empty() => break,
                Next::Read => {
                    let taken = self.inspector.push(&self.waiting, *now);
                    self.waiting.drain(..taken);
                }
                Next::Pass(most) => self.pass(most),
                Next::Done => self.pass(u64::MAX),
            }
        }
        self
    }

    fn pass(&mut self, most: u64) {
        let len = most.min(self.waiting.len() as u64);
        self.delivered.extend(self.waiting.drain(..len as usize));
        self.unread += len as usize;
        self.inspector.passed(len);
    }
}

/// Why a stream of `bytes` is refused, which must be the same however they are split.
///
/// If it is not, it must arrive whole.
pub(crate) fn refusal(guest: &mut Guest, to: &str, bytes: impl AsRef<[u8]>) -> Option<Reason> {
    let bytes = bytes.as_ref();
    let shown = format!("{to}: {:.120}", bytes.escape_ascii().to_string());
    let mut rng = fastrand::Rng::with_seed(bytes.len() as u64);
    let outcomes = [bytes.len(), 1, 3, 50, 2000].map(|longest| {
        let (mut stream, mut rest) = (Stream::open(guest, to), bytes);
        while !rest.is_empty() {
            let len = if longest == bytes.len() {
                longest
            } else {
                rng.usize(1..=longest)
            };
            stream.send(rest.split_off(..len.min(rest.len())).unwrap());
        }
        stream.end();
        assert!(bytes.starts_with(&stream.delivered), "changed: {shown}");
        stream.refusal.or_else(|| {
            assert!(stream.delivered == bytes, "cut: {shown}");
            None
        })
    });
    assert_eq!(outcomes, [outcomes[0]; 5], "{shown}");
    outcomes[0]
}
