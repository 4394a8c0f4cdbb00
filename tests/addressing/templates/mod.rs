//! What `--config-net` makes of all kinds of host, and the options that steer it.

mod choice;
mod routes;

use passt_testkit::*;

const LOCAL_MODE4: [&str; 2] = ["169.254.2.1/16", "default via 169.254.2.2"];
const LOCAL_MODE6: &str = "default via fe80::1";

/// A namespace's interfaces, addresses and main routes.
fn state(net: &Net) -> String {
    net.sh("ip address; ip -4 route; ip -6 route")
}

#[track_caller]
fn assert_lacks(text: &str, unwanted: &[&str]) {
    for fact in unwanted {
        assert!(!text.contains(fact), "{fact:?} in:\n{text}");
    }
}

/// Starts pasta, which must have nothing to warn of, and returns its container.
#[track_caller]
fn configured(options: &str) -> Container {
    let (container, warnings) = configured_with_warnings(options);
    assert_eq!(warnings, "");
    container
}

#[track_caller]
fn configured_with_warnings(options: &str) -> (Container, String) {
    let container = Container::start();
    let (none, pid) = ("-t none -u none -T none -U none", container.holder.pid);
    let warnings = as_user(&format!(
        "pasta -q --config-net {none} {options} {pid} 2>&1"
    ))
    .success();
    (container, warnings)
}

#[track_caller]
fn assert_online(guest: &Net) {
    for far in FAR {
        exchange(guest.pair(REMOTE, (far, 7000)), 1000);
    }
}

/// Gives the host a second Ethernet, `eth1`, that leads nowhere.
fn add_second_interface() {
    HOST.ip(
        "link add eth1 up type veth peer name eth1-peer; link set eth1-peer up
             address add 10.1.0.2/16 dev eth1; address add 2001:db8:5::2/64 dev eth1 nodad",
    );
}
