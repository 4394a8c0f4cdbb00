//! What is measured, and what we must reach.

use passt_testkit::Link;

use super::row::Contender::{self, Control, Native, Slirp4netns, Upstream};
use super::row::Direction::{Down, Up};
use super::row::{Path, Row, Setting, Work, absolute, times};

const PASTA: Setting = Setting {
    path: Path::Link(Link::Tap),
    mtu: 65520,
    large_send_buffers: false,
    round_trip_ms: 0,
    quiet_flows: 0,
    peek_offset: true,
};

fn over(path: Path) -> Setting {
    Setting { path, ..PASTA }
}

const EVERYONE: &[Contender] = &[Upstream, Slirp4netns, Native];

const UDP: &str = "--udp --length 1400 --bitrate 0";

pub(super) fn all() -> Vec<Row> {
    let groups = [
        pasta_bulk,
        pasta_small,
        stand_in_vmm,
        qemu,
        footprint,
        comparisons,
        steadiness,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

fn pasta_bulk() -> Vec<Row> {
    let mut rows = Vec::new();
    for way in [Up, Down] {
        let tcp = |suffix: &str, detail: &str, options, setting| {
            let (name, title) = (
                format!("tcp-{way}{suffix}"),
                format!("pasta, TCP {way}{detail}"),
            );
            Row::new(name, title, Work::Rate(way, options), setting).against(EVERYONE)
        };
        let (must, aim) = if way == Up { (1.05, 1.3) } else { (1.25, 2.0) };
        let plain = tcp("", "", "", PASTA).target(0.5, 0.8, Native);
        if way == Up {
            let tuned = Setting {
                large_send_buffers: true,
                ..PASTA
            };
            let tuned = tcp("-tuned", ", host's tcp_wmem at 16M 32M 64M", "", tuned);
            rows.extend([
                plain,
                tuned
                    .against(&[Upstream, Native])
                    .target(must, aim, Upstream),
            ]);
        } else {
            rows.push(plain.target(must, aim, Upstream));
        }
        let distant = Setting {
            round_trip_ms: 20,
            ..PASTA
        };
        let splice = over(Path::Splice(way));
        rows.extend([
            tcp("-1500", ", MTU 1500", "", Setting { mtu: 1500, ..PASTA }).target(0.5, 0.8, Native),
            tcp("-64", ", 64 flows", "--parallel 64", PASTA).target(must, aim, Upstream),
            tcp("-20ms", ", 20 ms round trip", "--omit 1", distant).target(0.9, 1.0, Native),
            Row::new(
                format!("udp-{way}"),
                format!("pasta, UDP {way}, 1400 bytes"),
                Work::Rate(way, UDP),
                PASTA,
            )
            .against(EVERYONE)
            .target(1.5, 3.0, Upstream),
            Row::new(
                format!("splice-{way}"),
                format!("pasta, loopback splice {way}"),
                Work::Rate(Up, ""),
                splice,
            )
            .against(&[Upstream, Native])
            .must(times(1.05, Upstream))
            .aim(times(0.8, Native)),
        ]);
    }
    let paced = Work::Efficiency(Down, "--bitrate 4G");
    let paced = Row::new("tcp-down-cpu", "pasta, TCP down at 4 Gb/s", paced, PASTA);
    rows.push(
        paced
            .against(&[Upstream, Slirp4netns])
            .target(1.25, 2.0, Upstream),
    );
    rows
}

fn pasta_small() -> Vec<Row> {
    let row = |name, title, work| Row::new(name, title, work, PASTA).against(EVERYONE);
    vec![
        row(
            "round-trips-tcp",
            "pasta, TCP round trips",
            Work::TcpRoundTrips,
        )
        .target(1.2, 2.0, Upstream),
        row(
            "round-trips-udp",
            "pasta, UDP round trips",
            Work::UdpRoundTrips,
        )
        .target(1.2, 2.0, Upstream),
        row("connections", "pasta, new connections", Work::Connections).target(1.2, 2.0, Upstream),
        row(
            "latency",
            "pasta, round trip beside a download, 99th percentile",
            Work::LatencyUnderLoad,
        ),
    ]
}

fn stand_in_vmm() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, link, must, aim) in [
        ("vhost-user", Link::VhostUser, 1.2, 2.0),
        ("stream", Link::Stream, 1.1, 1.5),
    ] {
        let setting = over(Path::Link(link));
        for way in [Up, Down] {
            for (protocol, options) in [("tcp", ""), ("udp", UDP)] {
                let title = format!("passt, {name}, {} {way}", protocol.to_uppercase());
                let row = Row::new(
                    format!("{name}-{protocol}-{way}"),
                    title,
                    Work::Rate(way, options),
                    setting,
                );
                rows.push(row.target(must, aim, Upstream));
            }
            if link == Link::VhostUser {
                let title = format!("passt, {name}, TCP {way}, MTU 1500");
                let setting = Setting {
                    mtu: 1500,
                    ..setting
                };
                let row = Row::new(
                    format!("{name}-tcp-{way}-1500"),
                    title,
                    Work::Rate(way, ""),
                    setting,
                );
                rows.push(row.target(3.0, 10.0, Upstream));
            }
        }
    }
    rows
}

fn qemu() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, detail, link, mtu, must) in [
        ("stream", "stream", Link::Stream, 65520, 1.05),
        ("vhost-user", "vhost-user", Link::VhostUser, 65520, 1.05),
        (
            "vhost-user-1500",
            "vhost-user, MTU 1500",
            Link::VhostUser,
            1500,
            1.5,
        ),
    ] {
        for way in [Up, Down] {
            let title = format!("passt under QEMU, {detail}, TCP {way}");
            let setting = Setting {
                mtu,
                ..over(Path::Qemu(link))
            };
            let row = Row::new(
                format!("qemu-{name}-{way}"),
                title,
                Work::Efficiency(way, ""),
                setting,
            );
            rows.push(row.target(must, 2.0, Upstream));
        }
    }
    rows
}

fn footprint() -> Vec<Row> {
    let crowded = Setting {
        quiet_flows: 5000,
        ..PASTA
    };
    vec![
        Row::new(
            "ready",
            "pasta, time until ready, Podman's options",
            Work::StartUp,
            PASTA,
        )
        .target(0.666, 0.333, Upstream),
        Row::new("idle-cpu", "pasta, CPU when idle", Work::IdleCpu, PASTA)
            .must(times(0.1, Upstream))
            .aim(absolute(0.0)),
        Row::new(
            "memory-idle",
            "pasta, resident memory, idle",
            Work::Memory,
            PASTA,
        )
        .against(&[Upstream, Slirp4netns])
        .must(times(0.333, Upstream))
        .aim(absolute(2.0)),
        Row::new(
            "memory-5000",
            "pasta, resident memory, 5,000 quiet flows",
            Work::Memory,
            crowded,
        )
        .must(times(0.5, Upstream)),
        Row::new(
            "among-5000",
            "pasta, TCP down among 5,000 quiet flows (control: alone)",
            Work::Rate(Down, ""),
            crowded,
        )
        .control(PASTA)
        .must(times(0.9, Control)),
    ]
}

fn comparisons() -> Vec<Row> {
    let title = "pasta, TCP down with SO_PEEK_OFF (control: without)";
    let fallback = Setting {
        peek_offset: false,
        ..PASTA
    };
    let mut rows =
        vec![Row::new("peek-offset", title, Work::Rate(Down, ""), PASTA).control(fallback)];
    for way in [Up, Down] {
        let title = format!("passt, vhost-user, TCP {way} (control: stream)");
        let [vhost_user, stream] =
            [Link::VhostUser, Link::Stream].map(|link| over(Path::Link(link)));
        rows.push(
            Row::new(
                format!("links-{way}"),
                title,
                Work::Rate(way, ""),
                vhost_user,
            )
            .control(stream),
        );
    }
    rows.into_iter().map(|row| row.against(&[])).collect()
}

fn steadiness() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, setting) in [("tap", PASTA), ("splice", over(Path::Splice(Up)))] {
        for control in ["cubic", "bbr"] {
            let title = format!(
                "pasta, slowest second of a long upload, {name}, {}",
                control.to_uppercase()
            );
            let row = Row::new(
                format!("steady-{name}-{control}"),
                title,
                Work::Steadiness(control),
                setting,
            );
            rows.push(row.must(absolute(0.5)));
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_unique_and_goals_name_contenders_that_run() {
        let rows = super::all();
        for row in &rows {
            assert_eq!(
                rows.iter().filter(|other| other.name == row.name).count(),
                1
            );
            for versus in row
                .must
                .iter()
                .chain(&row.aim)
                .filter_map(|goal| goal.versus)
            {
                assert!(row.contenders().contains(&versus), "{}", row.name);
            }
        }
    }
}
