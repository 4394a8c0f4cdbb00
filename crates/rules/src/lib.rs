//! Port forwarding rules, address translation and outbound policy.
