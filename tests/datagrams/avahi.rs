//! Avahi on each machine of the lab, finding the others' services.

use std::fs;

use passt_testkit::*;

on_links!(avahi_finds_and_is_found: tap Tap, stream Stream, vhost_user VhostUser);

/// avahi-daemon with its own bus and `/run`, publishing one service.
struct Avahi {
    daemon: Process,
}

impl Avahi {
    /// Responders with one address must have one host name, or their reverse records conflict.
    fn start(net: &Net, machine: &str, name: &str) -> Self {
        let folder = scratch(name);
        fs::create_dir_all(format!("{folder}/services")).unwrap();
        let settings = format!(
            "[server]\nhost-name={machine}\n[wide-area]\nenable-wide-area=no\n\
             [publish]\npublish-addresses=yes\ndisable-publishing=no\n"
        );
        let service = format!(
            "<service-group><name>{name}</name>\
             <service><type>_lab._tcp</type><port>80</port></service></service-group>"
        );
        fs::write(format!("{folder}/avahi-daemon.conf"), settings).unwrap();
        fs::write(format!("{folder}/services/lab.service"), service).unwrap();
        let daemon = net.spawn(&format!(
            "unshare --mount sh -ec 'mount --bind {folder} /etc/avahi; mount -t tmpfs run /run
             mkdir /run/dbus; dbus-daemon --system --fork --nopidfile
             exec avahi-daemon --no-drop-root --no-chroot --no-rlimits'"
        ));
        Self { daemon }
    }

    /// Soon it resolves the service `name` over both IP versions.
    #[track_caller]
    fn assert_finds(&self, name: &str) {
        let browse = format!(
            "nsenter -t {} -m -n avahi-browse -prt _lab._tcp",
            self.daemon.pid
        );
        within(std::time::Duration::from_secs(40), name, || {
            let found = try_sh(&browse).stdout;
            ["IPv4", "IPv6"]
                .iter()
                .all(|version| found.contains(&format!("=;eth0;{version};{name};")))
        });
    }
}

fn avahi_finds_and_is_found(link: Link) {
    let host = Avahi::start(HOST, "near", "host");
    let remote = Avahi::start(REMOTE, "far", "remote");
    host.assert_finds("remote");
    let guest = Guest::start(link, "-u 5353");
    let guest = Avahi::start(&guest, "near", "guest");
    for (outside, name) in [(remote, "remote"), (host, "host")] {
        outside.assert_finds("guest");
        guest.assert_finds(name);
    }
}

#[test]
#[ignore = "needs root, for a lab"]
fn avahi_in_two_containers_finds_each_other_without_options() {
    lab(|| {
        let [first, second] = ["first", "second"].map(|name| {
            let container = Container::start();
            daemon("pasta", &format!("--config-net {}", container.holder.pid));
            Avahi::start(&container, "near", name)
        });
        first.assert_finds("second");
        second.assert_finds("first");
    });
}
