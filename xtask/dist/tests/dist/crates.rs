//! What each published crate contains, and what it pulls in.

use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{CARGO, WORKSPACE};

fn cargo(arguments: &str) -> String {
    let sh = Shell::new().unwrap();
    sh.change_dir(WORKSPACE);
    let arguments = arguments.split(' ');
    cmd!(sh, "{CARGO} --offline {arguments...}").read().unwrap()
}

fn published() -> Vec<Value> {
    let metadata = cargo("metadata --no-deps --format-version=1");
    let mut metadata: Value = serde_json::from_str(&metadata).unwrap();
    let mut packages: Vec<Value> = serde_json::from_value(metadata["packages"].take()).unwrap();
    packages.retain(|package| package["publish"].is_null());
    assert!(!packages.is_empty());
    packages
}

/// Everything that is linked into `packages`, and their features.
fn dependencies(packages: &[&str]) -> String {
    let packages = packages.join(" --package ");
    cargo(&format!(
        "tree --edges normal --prefix none --format {{lib}}:{{f}} --package {packages}"
    ))
}

#[test]
fn every_crate_has_its_metadata_readme_and_licences() {
    for package in published() {
        let name = &package["name"];
        for field in ["description", "license", "readme", "rust_version"] {
            assert!(package[field].is_string(), "{name} lacks {field}");
        }
        for field in ["keywords", "categories"] {
            let count = package[field].as_array().unwrap().len();
            assert!((1..=5).contains(&count), "{name} has {count} {field}");
        }
        let manifest = std::path::Path::new(package["manifest_path"].as_str().unwrap());
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
            assert!(
                manifest.with_file_name(file).is_file(),
                "{name} lacks {file}"
            );
        }
    }
}

#[test]
fn libraries_pull_in_no_option_parser_or_logger() {
    let packages = published();
    let libraries: Vec<_> = packages
        .iter()
        .filter(|package| package["targets"][0]["kind"][0] == "lib")
        .filter_map(|package| package["name"].as_str())
        .filter(|name| *name != "passt-daemon")
        .collect();
    let tree = dependencies(&libraries);
    assert!(tree.contains("passt_engine:"), "{tree}");
    for unwanted in ["clap", "subscriber", "logger", "anyhow"] {
        assert!(!tree.contains(unwanted), "{unwanted} in {tree}");
    }
}

#[test]
fn addresses_and_checksums_need_no_standard_library() {
    let tree = dependencies(&["passt-inany", "passt-checksum"]);
    let features = tree.lines().filter_map(|line| line.split_once(':'));
    assert!(
        !features
            .flat_map(|(_, list)| list.split(','))
            .any(|name| name == "std"),
        "{tree}"
    );
}

#[test]
fn the_programs_link_no_generator_of_manuals() {
    let tree = dependencies(&["passt", "pasta", "pesto", "passt-repair"]);
    assert!(tree.contains("clap:"), "{tree}");
    assert!(
        !tree.contains("clap_mangen") && !tree.contains("clap_complete"),
        "{tree}"
    );
}
