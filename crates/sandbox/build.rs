//! Names the architectures that have the system calls from before `openat`, `ppoll` and the like.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(legacy_calls)");
    let arch = std::env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default();
    if ["x86_64", "arm", "powerpc64", "s390x"].contains(&&*arch) {
        println!("cargo::rustc-cfg=legacy_calls");
    }
}
