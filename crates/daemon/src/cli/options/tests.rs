//! The rules of the command line.

use tracing::Level;

use super::*;

fn request(line: &str) -> Result<Request, String> {
    let unquote = |word: &str| word.replace('+', " ").replace("''", "").into();
    let args: Vec<OsString> = line.split_whitespace().map(unquote).collect();
    parse(mode_named(&args).unwrap(), args).map_err(|error| error.to_string())
}

/// In `line`, `+` stands for a space inside a word, and `''` for an empty word.
fn options(line: &str) -> Options {
    match request(line).unwrap() {
        Request::Run(options) => *options,
        Request::Print(text) => panic!("printed {text}"),
    }
}

fn passt(args: &str) -> Options {
    options(&format!("passt {args}"))
}

fn pasta(args: &str) -> Options {
    options(&format!("pasta {args}"))
}

fn printed(line: &str) -> String {
    match request(line).unwrap() {
        Request::Run(_) => panic!("{line} would run"),
        Request::Print(text) => text,
    }
}

#[track_caller]
fn assert_refused(line: &str, named: &str) {
    let error = request(line)
        .err()
        .unwrap_or_else(|| panic!("{line} was accepted"));
    assert!(
        error.contains(named) && !error.contains('\n'),
        "{line}: {error}"
    );
}

#[test]
fn the_definitions_are_consistent() {
    command(Mode::Passt).debug_assert();
    command(Mode::Pasta).debug_assert();
}

#[test]
fn the_name_decides_the_mode_unless_vhost_user_is_asked_for() {
    assert_eq!(options("/opt/passt/pasta.avx2").mode, Mode::Pasta);
    assert_eq!(options("/opt/pasta/my-passt").mode, Mode::Passt);
    assert_eq!(pasta("-s socket --vhost-user").mode, Mode::Passt);
    assert_eq!(pasta("qemu --vhost-user").mode, Mode::Pasta);
}

#[test]
fn gnu_spellings_are_accepted() {
    for line in [
        "-m 1500",
        "-m1500",
        "--mtu=1500",
        "--mt 1500",
        "-q4m 1500",
        "-m 9000 -m 1500",
    ] {
        assert_eq!(passt(line).mtu(), Some(1500), "{line}");
    }
    assert!(pasta("--config").container.configure);
    for line in ["--sock -s", "--socket -s", "--socket-path=-s", "-1s -s"] {
        assert_eq!(passt(line).vm.socket, Some("-s".into()), "{line}");
    }
    assert_eq!(passt("--dns 192.0.2.1").dns.servers.unwrap().len(), 1);
    assert_refused("pasta --conf", "--conf");
}

#[test]
fn a_command_keeps_its_options() {
    for line in ["-q ls -d --fd 3 -- x", "-q -- ls -d --fd 3 -- x"] {
        let options = pasta(line);
        assert_eq!(
            options.container.command,
            ["ls", "-d", "--fd", "3", "--", "x"]
        );
        assert_eq!(
            (options.log.level, options.vm.fd),
            (Some(Level::WARN), None)
        );
        assert!(options.process.foreground);
    }
}

#[test]
fn only_a_sole_number_is_a_pid() {
    assert_eq!(pasta("42").container.pid, Some(42));
    assert!(!pasta("42").process.foreground);
    assert_eq!(pasta("42 x").container.pid, None);
    assert_refused("pasta 0", "'0'");
    assert_refused("passt 42", "42");
}

#[test]
fn a_namespace_name_is_under_run() {
    assert_eq!(
        pasta("--netns a").container.netns,
        Some("/run/netns/a".into())
    );
    assert_eq!(pasta("--netns ./a").container.netns, Some("./a".into()));
}

#[test]
fn the_later_of_two_opposites_wins() {
    assert_eq!(passt("-4 -6 -4").traffic.only_family, Some(Family::V4));
    assert_eq!(passt("-4 -6").traffic.only_family, Some(Family::V6));
    assert_eq!(passt("-q -d").log.level, Some(Level::DEBUG));
    assert_eq!(passt("--trace -q").log.level, Some(Level::WARN));
    assert_eq!(passt("--trace -d").log.level, Some(Level::TRACE));
    assert!(!pasta("--netns-only --userns /u").container.netns_only);
    assert_eq!(pasta("--userns /u --netns-only").container.userns, None);
    assert_eq!(passt("-s x --fd 3").vm.fd, Some(3));
    assert_eq!(passt("--fd 3 -s x").vm.fd, None);
}

#[test]
fn addresses_are_kept_for_each_ip_version() {
    let shown = |line| {
        let families = passt(line).families;
        format!("{:?} {:?}", families.v4.address, families.v6.address)
    };
    assert_eq!(
        shown("-a 10.0.0.1 -a 2001:db8::1 -a 172.16.0.1"),
        "Some(172.16.0.1/16) Some(2001:db8::1/64)"
    );
    assert_eq!(shown("-a 10.0.0.1"), "Some(10.0.0.1/8) None");
    assert_eq!(
        shown("-a 192.0.2.1/30 -a 2001:db8::1/80"),
        "Some(192.0.2.1/30) Some(2001:db8::1/80)"
    );
    assert_eq!(
        shown("-n 255.255.255.255 -a 10.0.0.1"),
        "Some(10.0.0.1/32) None"
    );
    assert_eq!(shown("-a 10.0.0.1 -n 24"), "Some(10.0.0.1/24) None");
}

#[test]
fn none_clears_what_came_before() {
    let options = passt("--dns-forward 10.0.0.1 --dns-host ::1 -D 10.0.0.2 -D none -D 10.0.0.3");
    assert_eq!(
        (
            options.families.v4.dns_forward,
            options.families.v6.dns_host
        ),
        (None, None)
    );
    assert_eq!(options.dns.servers.unwrap(), ["10.0.0.3".parse().unwrap()]);
    assert_eq!(passt("-S a -S ''").dns.search.unwrap().len(), 0);
    assert_eq!(passt("-S a+b -S c").dns.search.unwrap(), ["a", "b", "c"]);
    let options = passt("--map-host-loopback 10.0.0.1 --map-host-loopback NONE");
    assert!(options.traffic.no_map_gateway && options.families.v4.host_loopback.is_none());
}

#[test]
fn abbreviations_outlive_the_options_that_made_them_ambiguous() {
    assert!(passt("--ru 0").process.run_as.is_some());
    assert!(printed("passt --pr").contains("net"));
}

#[test]
fn an_ambiguous_abbreviation_is_told_from_an_unknown_option() {
    assert_refused("pasta --de", "'--de' is ambiguous; write --deny or --debug");
    assert_refused("pasta --dex", "unexpected argument '--dex'");
}

#[test]
fn rules_keep_their_order() {
    let options = passt("--deny 10.0.0.1 --allow lan --deny any");
    let policy = crate::cli::describe::describe(options, &[])
        .unwrap()
        .config
        .policy;
    let rules: Vec<_> = policy.rules().map(|rule| rule.to_string()).collect();
    assert_eq!(rules, ["deny 10.0.0.1", "allow lan", "deny any"]);
}

#[test]
fn a_fence_closes_the_ports_that_are_open_by_default() {
    let automatic = |line| {
        let ports = crate::cli::describe::describe(pasta(line), &[])
            .unwrap()
            .ports;
        let ports = ports.iter().filter(|spec| spec.text == "auto");
        ports
            .map(|spec| format!("{} {};", spec.direction, spec.protocol))
            .collect::<String>()
    };
    assert_eq!(automatic("").matches(';').count(), 4);
    assert_eq!(automatic("--no-map-gw"), "inbound TCP;inbound UDP;");
    assert_eq!(automatic("--deny lan -u auto"), "inbound UDP;");
    for fence in [
        "--isolate",
        "--allow any",
        "--deny @/dev/null",
        "--proxy socks5://192.0.2.1",
    ] {
        assert_eq!(automatic(fence), "", "{fence}");
        assert!(pasta(fence).container.configure, "{fence}");
    }
    for own_set_up in ["42", "--splice-only", "--fd 3"] {
        assert!(
            !pasta(&format!("--isolate {own_set_up}"))
                .container
                .configure
        );
    }
}

#[test]
fn options_imply_others() {
    assert!(passt("--no-icmp").guest.no_ndp);
    assert!(passt("--isolate").traffic.no_map_gateway);
    assert!(pasta("--config-net").guest.no_ra);
    assert!(pasta("--splice-only").traffic.host_lo_to_ns_lo);
    assert_eq!((passt("").mtu(), passt("-m 0").mtu()), (Some(65520), None));
}

#[test]
fn help_and_version_answer_when_reached() {
    assert!(printed("pasta --host-lo-to-ns-lo --version --wrong").starts_with("pasta 0."));
    assert!(printed("passt --print-capabilities").contains(r#""type": "net""#));
    assert_refused("passt --mtu 99999 --help", "99999");
    assert_refused("passt --config-net --version", "pasta only");
    let help = printed("passt -h");
    assert!(
        help.contains("--vhost-user")
            && !help.contains("--config-net")
            && !help.contains("--stderr")
    );
    assert!(printed("pasta --help").contains("Examples:"));
}

#[test]
fn a_few_options_of_the_other_mode_pass() {
    passt("--no-splice -e");
    pasta("--repair-path none --fd 3");
    assert_refused("pasta --repair-path x", "--vhost-user");
    assert_refused("pasta --one-off", "passt only");
    assert_refused("passt -T 80", "pasta only");
}

#[test]
fn a_wrong_value_is_quoted() {
    for args in [
        "-m 65522",
        "-m 67",
        "-m -1",
        "-a 192.0.2.300",
        "-a 10.0.0.1/33",
        "-a 127.0.0.1",
        "-g 0.0.0.0",
        "-n 33",
        "-n 255.0.255.0",
        "-M 01:02:03:04:05:06",
        "-M 1:2",
        "-i sixteen-letters!",
        "-D x",
        "-H a..b",
        "--log-size 40959",
        "--runas no-such-user",
        "--fd x",
        "--deny tcp:any:0-",
        "--stats x",
        "-D 1.0.0.1 -D 1.0.0.2 -D 1.0.0.3 -D 1.0.0.4",
        &format!(
            "-S {} -S one-more",
            "a+".repeat(passt_host::ResolvConf::MAX_SEARCH_DOMAINS)
        ),
    ] {
        assert_refused(&format!("passt {args}"), args.rsplit(' ').next().unwrap());
    }
    assert_refused("passt --pid", "--pid");
    assert_refused("passt --pid ''", "--pid");
    assert_refused("passt --quiet=yes", "yes");
}

#[test]
fn options_without_effect_are_warned_of() {
    for (args, option) in [
        ("--splice-only -I eth1", "--ns-ifname"),
        ("--fd 3 --ns-mac-addr 02:00:00:00:00:01", "--ns-mac-addr"),
        ("--splice-only -m 1500", "--mtu"),
        ("-n 24", "--netmask"),
        ("-S a.example", "--search"),
        ("--no-dhcp --no-dhcpv6 --fqdn a.example", "--fqdn"),
        ("--log-size 50000", "--log-file"),
        ("--no-netns-quit true", "--no-netns-quit"),
        ("-m 1000", "IPv6"),
    ] {
        let warnings = pasta(args).warnings();
        assert!(
            matches!(&warnings[..], [only] if only.contains(option)),
            "{args}: {warnings:?}"
        );
    }
    assert!(
        pasta("-I eth1 -m 1500 --no-netns-quit 42")
            .warnings()
            .is_empty()
    );
}

#[test]
fn conflicts_name_both_options() {
    assert_refused("passt -a 10.0.0.1/8 -n 24", "--netmask");
    assert_refused("pasta --netns a 42", "42");
    assert_refused("pasta --no-splice --splice-only", "--splice-only");
    assert_refused("pasta --no-splice --host-lo-to-ns-lo", "--host-lo-to-ns-lo");
    assert_refused("pasta --no-copy-routes", "--config-net");
    assert_refused("passt --migrate-exit", "--vhost-user");
    assert_refused("passt --stats 1", "--foreground");
}
