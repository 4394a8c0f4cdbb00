//! Moving TCP connections to another engine.
