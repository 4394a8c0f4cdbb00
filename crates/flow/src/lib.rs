//! A bounded table of two-sided flows, with a keyed hash and deadlines.
