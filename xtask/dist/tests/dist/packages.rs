//! The packages, made of the binaries under test and installed in a lab.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use passt_testkit::*;
use xshell::Shell;

const DIST: &str = env!("CARGO_BIN_EXE_passt-dist");
const PROGRAMS: [&str; 4] = ["passt", "pasta", "pesto", "passt-repair"];

/// Runs `test` in a lab that has a package of this `format` in `out`, and no other copy of the
/// programs. What is installed there stays there.
fn with_package(format: &str, test: impl FnOnce()) {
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
            "strip {BIN}/*; umask 077
             '{DIST}' {format} --bin-dir {BIN} --out-dir out --size-limit 30; rm {BIN}/*"
        ));
        // Hiding /sys keeps the profiles out of the real kernel.
        sh("for folder in /usr /var/lib /var/log /var/cache; do
                work=/run/overlay$folder; mkdir -p $work/changes $work/work
                mount -t overlay -o lowerdir=$folder,upperdir=$work/changes,workdir=$work/work lab $folder
            done
            mount -t tmpfs lab /sys/module; mount -t tmpfs lab /sys/kernel
            rm -f /etc/dpkg/dpkg.cfg.d/* /etc/rpm/*");
        test();
    });
}

fn assert_carries_traffic(prefix: &str) {
    let found = as_user("command -v pasta").success();
    assert_eq!(found, format!("{prefix}/bin/pasta\n"));
    sh(&format!("test -f {prefix}/lib/systemd/user/passt@.socket"));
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
}

/// Whether the installed pasta does. A static build needs no library.
fn needs_glibc() -> bool {
    sh("readelf --dynamic /usr/bin/pasta").contains("libc.so.6")
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_tarball_works_where_it_is_unpacked() {
    with_package("tarball", || {
        sh("tar -xf out/*.tar.gz --strip-components 1 -C /usr/local");
        for program in PROGRAMS {
            assert_documented(program, "/usr/local", "vendor-completions");
        }
        assert_carries_traffic("/usr/local");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn the_rpm_is_installed_and_removed() {
    with_package("rpm", || {
        let facts = sh("rpm -qp --requires --provides --conflicts out/*.rpm");
        assert_contains(&facts, &["\npasst = ", "\npasst\n"]);
        // The libraries are there, but rpm did not install them.
        let rpm = "rpm --dbpath /run/rpm --nodeps";
        sh(&format!(
            "{rpm} --install out/*.rpm; {rpm} --verify passt-rs"
        ));
        assert_eq!(facts.contains("libc.so.6(GLIBC_"), needs_glibc(), "{facts}");
        assert_documented("pasta", "/usr", "site-functions");
        assert_carries_traffic("/usr");
        sh(&format!(
            "{rpm} --erase passt-rs; test ! -e /usr/bin/pasta -a ! -e /usr/share/doc/passt-rs"
        ));
    });
}

fn dpkg(actions: &[&str]) {
    for action in actions {
        // Other packages' triggers would index every manual page.
        sh(&format!("dpkg --no-triggers {action}"));
    }
}

/// A package with the name and the paths of the C implementation's.
const OTHER_PACKAGE: &str = "
    mkdir -p other/DEBIAN other/usr/bin other/etc/apparmor.d/abstractions
    cd other
    for file in usr.bin.passt usr.bin.pasta abstractions/passt; do
        echo '# the other one' >etc/apparmor.d/$file
        echo /etc/apparmor.d/$file >>DEBIAN/conffiles
    done
    touch usr/bin/passt usr/bin/pasta
    printf '%s\\n' 'Package: passt' 'Version: 1' 'Architecture: all' 'Maintainer: nobody' \\
        'Description: a stand-in' >DEBIAN/control
    dpkg-deb --build . ../other.deb";

#[test]
#[ignore = "needs root, for a lab"]
fn the_deb_takes_the_place_of_the_other_package_and_gives_it_back() {
    with_package("deb", || {
        let fields = sh("dpkg-deb --field out/*.deb");
        assert_contains(&fields, &["Conflicts: passt\n", "Provides: passt\n"]);
        let policy =
            || sh("cd /etc/apparmor.d; cat usr.bin.passt usr.bin.pasta abstractions/passt");
        // As apt does it: the other package is removed, and leaves its profiles.
        sh(OTHER_PACKAGE);
        dpkg(&[
            "--install other.deb",
            "--remove passt",
            "--install out/*.deb",
        ]);
        assert_eq!(fields.contains("libc6 (>= "), needs_glibc(), "{fields}");
        assert!(!policy().contains("the other one"));
        sh("cd /etc/apparmor.d; apparmor_parser --skip-kernel-load --skip-cache usr.bin.pas*");
        assert_documented("pasta", "/usr", "vendor-completions");
        assert_carries_traffic("/usr");

        let rule = Path::new("/etc/apparmor.d/abstractions/passt.d/userns");
        sh("touch /etc/apparmor.d/abi/4.0; /var/lib/dpkg/info/passt-rs.postinst triggered");
        assert!(
            std::fs::read_to_string(rule)
                .unwrap()
                .ends_with("\nuserns,\n")
        );

        dpkg(&["--remove passt-rs", "--install other.deb"]);
        assert_eq!(policy(), "# the other one\n".repeat(3));
        assert!(!rule.exists());
    });
}

/// Every option in the help is in the manual page and in each shell's completions.
fn assert_documented(program: &str, prefix: &str, zsh_folder: &str) {
    let read = |command: &str| as_user(&format!("cd {prefix}/share; {command}")).success();
    let help = read(&format!("{program} --help"));
    let options: Vec<_> = help
        .lines()
        .filter(|line| line.trim_start().starts_with('-'))
        .filter_map(|line| line.split_once("--")?.1.split([' ', ',']).next())
        .collect();
    assert!(options.contains(&"version"), "{help}");

    let page = read(&format!("zcat man/man1/{program}.1.gz")).replace("\\-", "-");
    assert_contains(&page, &options);
    assert_contains(&page, &["Examples:"]);
    for script in [
        format!("bash-completion/completions/{program}"),
        format!("zsh/{zsh_folder}/_{program}"),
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
fn a_binary_of_four_mebibytes_is_refused() {
    let folder = Shell::new().unwrap().create_temp_dir().unwrap();
    for program in PROGRAMS {
        let size = (4 << 20) - u64::from(program != "pesto");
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
        &["pesto has 4194304 bytes"],
    );
}
