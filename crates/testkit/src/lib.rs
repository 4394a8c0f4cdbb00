//! Sealed networks and a stand-in VMM for tests and benchmarks.
