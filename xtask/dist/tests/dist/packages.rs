//! The `.deb` and the tarball, made of the binaries under test.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use passt_testkit::*;
use xshell::Shell;

const DIST: &str = env!("CARGO_BIN_EXE_passt-dist");
const PROGRAMS: [&str; 4] = ["passt", "pasta", "pesto", "passt-repair"];

#[test]
#[ignore = "needs root, for a lab"]
fn the_packages_work_where_they_are_unpacked() {
    let needed = [
        Path::new(crate::WORKSPACE),
        Path::new(DIST).parent().unwrap(),
    ];
    let needed = needed.map(|folder| (folder.canonicalize().unwrap(), File::open(folder).unwrap()));
    lab(|| {
        // The lab has its own /tmp and /run, where the checkout may be.
        for (path, folder) in needed.iter().filter(|(path, _)| !path.exists()) {
            let source = format!("/proc/{}/fd/{}", std::process::id(), folder.as_raw_fd());
            sh(&format!(
                "mkdir -p {path:?}; mount --no-canonicalize --bind {source} {path:?}"
            ));
        }
        // A debug build is over the limit even without its symbols.
        sh(&format!(
            "strip {BIN}/*; umask 077; '{DIST}' --bin-dir {BIN} --out-dir out --size-limit 30
             umask 022; mkdir elsewhere; tar -xf out/*.tar.gz --strip-components 1 -C elsewhere
             dpkg-deb --extract out/*.deb root; diff --recursive elsewhere root/usr
             rm {BIN}/*; ln -s {SCRATCH}/root/usr/bin/* {BIN}"
        ));
        let fields = ["Conflicts: passt\n", "Provides: passt\n", "libc6 (>= "];
        assert_contains(&sh("dpkg-deb --field out/*.deb"), &fields);
        PROGRAMS.into_iter().for_each(assert_documented);

        for (link, port) in [
            (Link::Tap, 7000),
            (Link::Stream, 7001),
            (Link::VhostUser, 7002),
        ] {
            let guest = Guest::start(link, &format!("--conf-path {port}.socket"));
            exchange(guest.pair(REMOTE, (FAR4, port)), MIB);
            as_user(&format!("pesto --add -t {port}:80 {port}.socket")).success();
            exchange(REMOTE.pair_via((HOST4, port), &guest, (HOST4, 80)), MIB);
        }
    });
}

/// Every option in the help is in the manual page and in each shell's completions.
fn assert_documented(program: &str) {
    let read = |command: &str| as_user(&format!("cd root/usr/share; {command}")).success();
    let help = read(&format!("{program} --help"));
    let options: Vec<_> = help
        .lines()
        .filter(|line| line.trim_start().starts_with('-'))
        .filter_map(|line| line.split_once("--")?.1.split(' ').next())
        .collect();
    assert!(options.contains(&"version"), "{help}");

    let page = read(&format!("zcat man/man1/{program}.1.gz")).replace("\\-", "-");
    assert_contains(&page, &options);
    assert_contains(&page, &["Examples:"]);
    for script in [
        format!("bash-completion/completions/{program}"),
        format!("zsh/vendor-completions/_{program}"),
        format!("fish/vendor_completions.d/{program}.fish"),
    ] {
        assert_contains(&read(&format!("cat {script}")), &options);
    }
    let completer = read(&format!(
        "bash -c '. bash-completion/completions/{program}; complete -p'"
    ));
    assert_contains(&completer, &[program]);
}

#[test]
fn a_binary_of_three_mebibytes_is_refused() {
    let folder = Shell::new().unwrap().create_temp_dir().unwrap();
    for program in PROGRAMS {
        let size = (3 << 20) - u64::from(program != "pesto");
        File::create(folder.path().join(program))
            .unwrap()
            .set_len(size)
            .unwrap();
    }
    let mut dist = Command::new(DIST);
    dist.args(["--bin-dir", ".", "--out-dir", "out"]);
    let output = dist.current_dir(folder.path()).output().unwrap();
    assert!(!output.status.success() && !folder.path().join("out").exists());
    assert_contains(
        &String::from_utf8_lossy(&output.stderr),
        &["pesto has 3145728 bytes"],
    );
}
