//! What is measured, and what we aim for.

use passt_testkit::Link;

use super::row::Contender::{self, Control, Native, Released, Slirp4netns, Upstream};
use super::row::Direction::{Down, Up};
use super::row::{Congestion, Path, Row, Setting, Work, absolute, times};

const PASTA: Setting = Setting {
    path: Path::Link(Link::Tap),
    congestion: Congestion::Reno,
    mtu: 65520,
    threads: 1,
    fenced: false,
    large_send_buffers: false,
    round_trip_ms: 0,
};
const BBR: Setting = Setting {
    congestion: Congestion::Bbr,
    ..PASTA
};

const EVERYONE: &[Contender] = &[Released, Upstream, Slirp4netns, Native];
const WITH_NATIVE: &[Contender] = &[Released, Upstream, Native];

fn over(path: Path) -> Setting {
    Setting { path, ..PASTA }
}

/// With stock send buffers upstream's uploads may stall, which says nothing about its speed.
fn with_large_buffers(setting: Setting) -> Setting {
    Setting {
        large_send_buffers: true,
        ..setting
    }
}

pub(super) fn all() -> Vec<Row> {
    let groups = [
        downloads, uploads, other_bulk, requests, vms, rest, steadiness,
    ];
    let rows = groups.into_iter().flat_map(|group| group());
    rows.map(Row::keeping_up_with_release).collect()
}

fn downloads() -> Vec<Row> {
    let row = |name: &str, title: &str, options, setting| {
        Row::new(name, title, Work::Rate(Down, options), setting).against(WITH_NATIVE)
    };
    let distant = Setting {
        round_trip_ms: 20,
        ..PASTA
    };
    let paced = Work::Efficiency(Down, "--bitrate 4G");
    vec![
        row("down", "Download", "", PASTA)
            .against(EVERYONE)
            .goal(times(0.6, Native)),
        row("down-bbr", "Download, BBR", "", BBR),
        row(
            "down-1500",
            "Download, MTU 1500",
            "",
            Setting { mtu: 1500, ..PASTA },
        ),
        row("down-64", "64 downloads", "--parallel 64", PASTA).goal(times(1.3, Upstream)),
        row(
            "down-20ms",
            "Download, 20 ms round trip",
            "--omit 1",
            distant,
        ),
        Row::new("down-cpu", "Download at 4 Gb/s", paced, PASTA),
    ]
}

fn uploads() -> Vec<Row> {
    let row = |name: &str, title: &str, setting| {
        Row::new(name, title, Work::Rate(Up, ""), setting).against(WITH_NATIVE)
    };
    let large = |name, detail: &str, setting| {
        let title = format!("Upload, large host buffers{detail}");
        row(name, &title, with_large_buffers(setting))
    };
    vec![
        row("up", "Upload", PASTA).against(EVERYONE),
        large("up-large", "", PASTA).goal(times(1.2, Upstream)),
        Row::new(
            "up-8",
            "8 uploads, large host buffers",
            Work::Rate(Up, "--parallel 8"),
            with_large_buffers(PASTA),
        )
        .against(WITH_NATIVE),
        large("up-large-bbr", ", BBR", BBR).goal(times(1.25, Upstream)),
        large(
            "up-large-1500",
            ", MTU 1500",
            Setting { mtu: 1500, ..PASTA },
        ),
    ]
}

fn other_bulk() -> Vec<Row> {
    let udp = |way| {
        let work = Work::Rate(way, "--udp --length 1400 --bitrate 0");
        Row::new(
            format!("udp-{way}"),
            format!("UDP {way}, 1400 bytes"),
            work,
            PASTA,
        )
    };
    let splice = over(Path::Splice(Down));
    vec![
        udp(Down),
        udp(Up),
        Row::new(
            "splice",
            "To a forwarded port, from loopback",
            Work::Rate(Up, ""),
            splice,
        ),
    ]
}

fn requests() -> Vec<Row> {
    let row = |name: &str, title: &str, work| Row::new(name, title, work, PASTA);
    let latency = |name, title, work| row(name, title, work).goal(times(1.0, Upstream));
    vec![
        row("round-trips", "Round trips", Work::RoundTrips).against(EVERYONE),
        row("connections", "New connections", Work::Connections)
            .against(EVERYONE)
            .goal(times(1.7, Upstream)),
        latency(
            "request-median",
            "A request beside a download, median",
            Work::RequestBesideDownload(50),
        ),
        latency(
            "request-99",
            "A request beside a download, 99th percentile",
            Work::RequestBesideDownload(99),
        ),
        row(
            "beside-requests",
            "A download beside requests",
            Work::DownloadBesideRequests,
        ),
        latency(
            "occasional",
            "An occasional request beside a stream",
            Work::OccasionalRequest,
        ),
    ]
}

fn vms() -> Vec<Row> {
    let each_way = [(Down, "download"), (Up, "upload")].map(|(way, word)| {
        let setting = |path| match way {
            Down => over(path),
            Up => with_large_buffers(over(path)),
        };
        [
            Row::new(
                format!("vhost-user-{way}"),
                format!("passt, vhost-user, {word}"),
                Work::Rate(way, ""),
                setting(Path::Link(Link::VhostUser)),
            ),
            Row::new(
                format!("qemu-stream-{way}"),
                format!("passt, QEMU's stream socket, {word}"),
                Work::Efficiency(way, ""),
                setting(Path::Qemu(Link::Stream)),
            )
            .goal(times(1.25, Upstream)),
        ]
    });
    each_way.into_iter().flatten().collect()
}

fn rest() -> Vec<Row> {
    let versus_default = |name: &str, title: &str, work, setting, goal| {
        let row = Row::new(name, title, work, setting).against(&[]);
        row.control(PASTA).goal(times(goal, Control))
    };
    let (threads, fenced) = (
        Setting {
            threads: 2,
            ..PASTA
        },
        Setting {
            fenced: true,
            ..PASTA
        },
    );
    vec![
        versus_default(
            "threads",
            "8 light downloads, `--threads 2`",
            Work::Light(Down, 8),
            threads,
            1.3,
        ),
        versus_default(
            "fenced",
            "New connections, name rules and a flow log",
            Work::Connections,
            fenced,
            0.8,
        ),
        Row::new(
            "start",
            "Start-up with Podman's options",
            Work::StartUp,
            PASTA,
        ),
        Row::new("memory", "Resident memory, idle", Work::Memory, PASTA).against(&[
            Released,
            Upstream,
            Slirp4netns,
        ]),
    ]
}

fn steadiness() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, path) in [("tap", PASTA.path), ("splice", Path::Splice(Up))] {
        for setting in [PASTA, BBR] {
            let congestion = setting.congestion.name();
            let row = Row::new(
                format!("steady-{name}-{congestion}"),
                format!("Slowest second of a long upload, {name}, {congestion}"),
                Work::Steadiness,
                Setting { path, ..setting },
            );
            rows.push(row.against(&[Upstream]).goal(absolute(0.5)));
        }
    }
    rows
}

#[cfg(test)]
pub(super) fn named(name: &str) -> Row {
    all().into_iter().find(|row| row.name == name).unwrap()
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
            for versus in row.goals.iter().filter_map(|goal| goal.versus) {
                assert!(row.contenders().contains(&versus), "{}", row.name);
            }
        }
    }
}
