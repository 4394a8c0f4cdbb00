name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    # xtask takes QEMU 10 and the guest's kernel from Debian. Labs need a privileged container.
    container:
      image: rust:1-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: cargo xtask test
      - run: rustup target add x86_64-unknown-linux-musl && cargo xtask dist static
      - run: PASST_BIN_DIR=$PWD/target/x86_64-unknown-linux-musl/release cargo xtask test
      - run: cargo xtask old-kernel --apparmor
      - run: git config --global --add safe.directory "$PWD" && cargo xtask compat

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: cargo fmt --all --check
      - run: cargo clippy --locked --workspace --all-targets -- --deny warnings
      - run: cargo build --locked --manifest-path fuzz/Cargo.toml
      - run: RUSTDOCFLAGS="--deny warnings" cargo doc --locked --workspace --no-deps
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: cargo clippy --locked --workspace --target aarch64-unknown-linux-gnu -- --deny warnings

  cross:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup target add armv7-unknown-linux-gnueabihf {powerpc64le,riscv64gc,s390x}-unknown-linux-gnu
          cargo xtask cross

  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: cargo package --workspace
      - run: cargo xtask dist tarball deb rpm

  minimum-rust:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$version"
          cargo "+$version" check --locked --workspace
