//! What the host's network looks like, and when it changes.
