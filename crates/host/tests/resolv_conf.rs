//! Reading `resolv.conf`, and following it through real changes to real files.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, poll};
use passt_host::{HostsFile, ResolvConf, Updates, follow_resolv_conf};
use tempfile::TempDir;

const DEFAULT: &str = "127.0.0.1";

fn servers_of(conf: &ResolvConf) -> String {
    let spell = |server: &passt_host::Nameserver| match &server.scope {
        Some(scope) => format!("{}%{scope}", server.addr),
        None => server.addr.to_string(),
    };
    conf.nameservers
        .iter()
        .map(spell)
        .collect::<Vec<_>>()
        .join(" ")
}

fn servers(text: &str) -> String {
    servers_of(&ResolvConf::parse(text.as_bytes()))
}

fn search(text: &str) -> String {
    ResolvConf::parse(text.as_bytes()).search.join(" ")
}

#[test]
fn untidy_files_read_like_clean_ones() {
    let clean = "nameserver 192.0.2.1\nnameserver fe80::1%eth0\nsearch a.test b.test\n";
    assert_eq!(servers(clean), "192.0.2.1 fe80::1%eth0");
    assert_eq!(search(clean), "a.test b.test");
    for untidy in [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace(' ', "\t \t").into_bytes(),
        clean.replace('\n', "  \n\n").into_bytes(),
        clean.replace('\n', " # was 192.0.2.9\n").into_bytes(),
        clean.trim_end().into(),
        [
            b"# caf\xe9\n;nameserver 192.0.2.9\noptions edns0 x\n",
            clean.as_bytes(),
        ]
        .concat(),
        format!("#{}\n{clean}nameserver 192.0.2.1", "x".repeat(9000)).into_bytes(),
    ] {
        assert_eq!(
            ResolvConf::parse(&untidy),
            ResolvConf::parse(clean.as_bytes())
        );
    }
}

#[test]
fn addresses_are_read_as_the_c_library_reads_them() {
    for (written, meant) in [
        ("10.1", "10.0.0.1"),
        ("10.1.258", "10.1.1.2"),
        ("0xA.010.0.00", "10.8.0.0"),
        ("3221225985", "192.0.2.1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("2001:DB8::1 192.0.2.1", "2001:db8::1"),
        ("::", "::1"),
    ] {
        assert_eq!(servers(&format!("nameserver {written}")), meant);
    }
}

#[test]
fn a_line_that_the_c_library_passes_over_costs_only_itself() {
    let addresses = [
        "",
        "1.2.3.256",
        "1.2.3.4.5",
        "1..2",
        "08.1.1.1",
        "+1",
        "0x",
        "1.2.3.4:53",
        "1.2.3.4#x",
        "1.2.3.4%a",
        "[::2]",
    ];
    let keywords = [
        " nameserver 192.0.2.9",
        "NAMESERVER 192.0.2.9",
        "nameserver=192.0.2.9",
    ];
    for line in addresses
        .map(|addr| format!("nameserver {addr}"))
        .into_iter()
        .chain(keywords.map(String::from))
    {
        assert_eq!(
            servers(&format!("{line}\nnameserver 192.0.2.1")),
            "192.0.2.1",
            "{line}"
        );
        assert_eq!(servers(&line), DEFAULT);
    }
}

#[test]
fn three_servers_of_each_version_and_many_domains_are_kept() {
    let many: String = (2..7)
        .map(|n| format!("nameserver 10.0.0.{n}\nnameserver ::{n}\n"))
        .collect();
    assert_eq!(servers(&many), "10.0.0.2 ::2 10.0.0.3 ::3 10.0.0.4 ::4");
    assert_eq!(search("search a b c d e f g"), "a b c d e f g");
    let kept = search(&format!("search{}", " a".repeat(100)));
    assert_eq!(kept.split(' ').count(), ResolvConf::MAX_SEARCH_DOMAINS);
}

#[test]
fn the_last_search_or_domain_line_wins() {
    assert_eq!(search("search a b\ndomain c d\nsearch \n"), "c");
    assert_eq!(search("domain c\nsearch a b"), "a b");
    assert_eq!(search("search a\nsearch ."), "");
}

#[test]
fn garbage_always_leaves_a_resolver() {
    let pieces = [
        "nameserver ",
        "search ",
        "\n",
        "\r",
        ".",
        ":",
        "%",
        "0x",
        "0",
        "1",
        "99999",
        "é",
        "\0",
        "#",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let text: String = (0..12).filter_map(|_| random.choice(pieces)).collect();
        assert!(!servers(&text).is_empty());
    }
}

/// A follower of `etc/resolv.conf` in a folder of its own.
struct Followed {
    root: TempDir,
    running: Option<(Updates, JoinHandle<()>)>,
}

impl Followed {
    fn new() -> Self {
        let followed = Self {
            root: TempDir::new().unwrap(),
            running: None,
        };
        fs::create_dir(followed.path("etc")).unwrap();
        followed
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, server: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), format!("nameserver {server}")).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn link(&self, name: &str, target: impl Into<PathBuf>) {
        symlink(target.into(), self.path("new")).unwrap();
        self.rename("new", name);
    }

    fn start(&mut self, expected: &str) {
        let (conf, follower, updates) = follow_resolv_conf(self.path("etc/resolv.conf")).unwrap();
        assert_eq!(servers_of(&conf), expected);
        self.running = Some((
            updates,
            thread::spawn(|| _ = follower.run(None, &mut |_| None).unwrap()),
        ));
    }

    #[track_caller]
    fn expect(&mut self, expected: &str) {
        let (updates, _) = self.running.as_mut().unwrap();
        while updates
            .receive()
            .unwrap()
            .is_none_or(|conf| servers_of(&conf) != expected)
        {
            let ready = poll(
                &mut [PollFd::new(updates.as_fd(), PollFlags::POLLIN)],
                10_000_u16,
            );
            assert_eq!(ready, Ok(1), "never told of {expected}");
        }
    }
}

#[test]
fn a_file_is_followed_when_created_rewritten_replaced_and_removed() {
    let mut file = Followed::new();
    file.start(DEFAULT);
    for round in 1..3 {
        file.write("etc/resolv.conf", &format!("10.0.1.{round}"));
        file.expect(&format!("10.0.1.{round}"));
        file.write("etc/resolv.conf", "10.0.0.2");
        file.expect("10.0.0.2");
        file.write("etc/new", "10.0.0.3");
        file.rename("etc/new", "etc/resolv.conf");
        file.expect("10.0.0.3");
        fs::remove_file(file.path("etc/resolv.conf")).unwrap();
        file.expect(DEFAULT);
    }
}

#[test]
fn a_file_is_followed_when_written_under_another_name() {
    let mut file = Followed::new();
    file.write("elsewhere/file", "10.0.0.1");
    fs::hard_link(file.path("elsewhere/file"), file.path("etc/resolv.conf")).unwrap();
    file.start("10.0.0.1");
    for server in ["10.0.0.2", "10.0.0.3"] {
        file.write("elsewhere/file", server);
        file.expect(server);
    }
}

#[test]
fn every_step_of_a_chain_of_symlinks_is_followed() {
    let mut file = Followed::new();
    file.link("etc/resolv.conf", "../etc/alternative");
    file.link("etc/alternative", file.path("var/resolver/conf"));
    file.link("var", "run");
    file.start(DEFAULT);

    file.write("run/resolver/conf", "10.0.0.1");
    file.expect("10.0.0.1");
    file.write("run/resolver/new", "10.0.0.2");
    file.rename("run/resolver/new", "run/resolver/conf");
    file.expect("10.0.0.2");
    file.rename("run/resolver", "run/old");
    file.expect(DEFAULT);
    file.write("other/resolver/conf", "10.0.0.3");
    file.link("var", "other");
    file.expect("10.0.0.3");
    file.link("etc/alternative", "resolv.conf");
    file.expect(DEFAULT);
    file.link("etc/alternative", "../run/old/conf");
    file.expect("10.0.0.2");
}

#[test]
fn each_end_notices_when_the_other_is_gone() {
    let mut file = Followed::new();
    file.start(DEFAULT);
    let (updates, follower) = file.running.take().unwrap();
    drop(updates);
    follower.join().unwrap();

    let (_, follower, mut updates) = follow_resolv_conf(file.path("missing")).unwrap();
    assert_eq!(updates.receive().unwrap(), None);
    drop(follower);
    assert!(updates.receive().is_err());
}

#[test]
fn the_hosts_file_is_followed_in_whole_lines_up_to_its_limit() {
    let file = Followed::new();
    let (path, line) = (file.path("etc/hosts"), "192.0.2.7 seven.example.org\n");
    fs::write(&path, line).unwrap();
    let (_, mut follower, mut updates) = follow_resolv_conf(file.path("etc/resolv.conf")).unwrap();
    assert_eq!(
        follower.follow_hosts(&path).unwrap().as_bytes(),
        line.as_bytes()
    );
    thread::spawn(|| _ = follower.run(None, &mut |_| None).unwrap());
    let most = HostsFile::MAX_LEN / line.len();
    for (written, read) in [(2, 2), (most + 5, most), (0, 0)] {
        fs::write(file.path("etc/new"), line.repeat(written)).unwrap();
        file.rename("etc/new", "etc/hosts");
        let hosts = loop {
            let readable = PollFd::new(updates.as_fd(), PollFlags::POLLIN);
            assert_eq!(poll(&mut [readable], 10_000_u16), Ok(1));
            assert_eq!(updates.receive().unwrap(), None);
            if let Some(hosts) = updates.take_hosts() {
                break hosts;
            }
        };
        assert!(
            hosts.as_bytes() == line.repeat(read).as_bytes(),
            "{written} lines"
        );
    }
}
