//! The product as outsiders get it: as packages, and as single crates.

mod crates;
mod outside;
mod packages;
mod tools;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const CARGO: &str = env!("CARGO");
