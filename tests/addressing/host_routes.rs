//! Which destinations the host has routes for.

use std::time::Instant;

use passt_host::{Change, Monitor, Overrides};
use passt_inany::{PerFamily, Prefix};
use passt_testkit::*;

#[test]
#[ignore = "needs root, for a lab"]
fn all_routes_but_the_default_ones_are_listed_and_followed() {
    lab(|| {
        HOST.ip("route add 198.18.0.0/16 via 192.0.2.1; route add 128.0.0.0/1 via 192.0.2.1");
        let (mut monitor, _) =
            Monitor::open(PerFamily::from_fn(|_| Some(Overrides::default()))).unwrap();
        let ipv4 = |monitor: &Monitor| {
            let all = monitor
                .routed()
                .into_iter()
                .map(|prefix: Prefix| prefix.to_string());
            Vec::from_iter(all.filter(|prefix| prefix.contains('.')))
        };
        assert_eq!(ipv4(&monitor), ["192.0.2.0/24", "198.18.0.0/16"]);
        for (route, prefix) in [
            ("via 192.0.2.1", "198.19.0.0/24"),
            ("dev eth0", "198.19.1.0/24"),
        ] {
            HOST.ip(&format!("route add {prefix} {route}"));
            eventually(prefix, || {
                let mut is_told = false;
                monitor.update(Instant::now(), &mut |change| {
                    is_told |= change == Change::Routes
                });
                is_told && ipv4(&monitor).contains(&prefix.to_owned())
            });
        }
    });
}
