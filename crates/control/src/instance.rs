//! What the server needs from the program that it controls.

use std::fmt::Display;
use std::ops::Range;

use passt_rules::{Capabilities, Direction, Forward, HostView, Policy, Translation};

use crate::{Answer, Flow, ProxyHosts, Question, Quota, RuleEdit, Runtime};

/// Outbound rules that a client has sent.
#[derive(Debug)]
pub struct NewRules {
    /// All of them, classified, and with the isolation of those in force.
    pub policy: Policy,
    /// How they differ from those in force, unless they replace them all.
    pub edit: Option<RuleEdit>,
    /// The proxies that the client's rules name.
    pub proxy_hosts: ProxyHosts,
}

/// A running passt or pasta, as the [`Server`](crate::Server) sees it.
pub trait Instance {
    /// What rules of that direction may use, or `None` if there can be no such rules.
    fn capabilities(&self, direction: Direction) -> Option<Capabilities>;

    /// The rules in force.
    fn forwards(&self, direction: Direction) -> &[Forward];

    /// Replaces all rules, or none. They have been checked; the error is shown to the user.
    fn set_forwards(
        &mut self,
        inbound: &[Forward],
        outbound: &[Forward],
    ) -> Result<(), impl Display>;

    /// The configuration, as distinct names such as `guest_address_v4`, with their values.
    fn configuration(&self) -> Vec<(&'static str, String)>;

    /// The link, the sandbox and the resolvers.
    fn runtime(&self) -> Runtime;

    /// The outbound policy.
    fn policy(&self) -> &Policy;

    /// How many flows and lookups the rules at `places` have decided.
    fn policy_counts(&self, places: Range<usize>) -> Vec<u64>;

    /// What is left to each rule that has a quota.
    fn quotas(&self) -> Vec<Quota>;

    /// The host, by which new rules are [classified](Policy::classify).
    fn host(&self) -> &HostView;

    /// The guest's special addresses, for warnings about new rules.
    fn translation(&self) -> &Translation;

    /// The most that new rules may take beside those in force, as [`Policy::memory`] counts.
    fn memory_for_rules(&self) -> usize;

    /// Puts `rules` in force and ends the flows that they deny, or tells the user why not.
    fn set_policy(&mut self, rules: NewRules) -> Result<(), String>;

    /// The questions that wait for an answer, for a prompt that takes over from another.
    fn questions(&self) -> Vec<Question>;

    /// Carries `answer` out. Returns whether its question still waited.
    fn answer(&mut self, answer: Answer) -> bool;

    /// Whether clients must be in the listener's network namespace, because the guest
    /// could reach the socket's file. This also ends connections that were made earlier.
    fn refuses_other_namespaces(&self) -> bool;

    /// Event counts by name.
    fn counters(&self) -> impl Iterator<Item = (&'static str, u64)>;

    /// Live flows, each with a cursor that resumes the walk after it.
    ///
    /// The server takes a few at a time, so the iterator should be lazy.
    fn flows(&self, after: Option<u64>) -> impl Iterator<Item = (u64, Flow)>;
}
