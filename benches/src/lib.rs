//! Micro-benchmarks, in `benches/`. Run them with `cargo bench -p passt-benches [FILTER]`.
