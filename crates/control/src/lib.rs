//! The pesto and passt-repair protocols.
