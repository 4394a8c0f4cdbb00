//! The flow log accounts for every event, whatever its file does.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use passt_control::{Flow, FlowEvent, FlowLog, FlowRecord, LogFile, Retention};
use passt_rules::{Direction, Protocol};
use serde_json::Value;
use tempfile::NamedTempFile;

const SMALL: u64 = FlowLog::MIN_FILE_LIMIT;
const LARGE: u64 = FlowLog::DEFAULT_FILE_LIMIT;
const FLOODED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const QUIET: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

fn start(path: &Path, limit: u64) -> FlowLog {
    FlowLog::start(LogFile::open(path, limit).unwrap(), FlowLog::MAX_MEMORY).unwrap()
}

/// A flow on which the guest has sent one byte.
fn flow(address: Ipv4Addr, port: u16) -> Flow {
    let (guest, peer) = ("192.0.2.2:80".parse().unwrap(), (address, port).into());
    let mut flow = Flow::new(Protocol::Tcp, Direction::Outbound, guest, peer);
    flow.bytes_from_guest = 1;
    flow
}

fn denial(address: Ipv4Addr, port: u16) -> FlowRecord {
    FlowRecord::new(FlowEvent::Deny, flow(address, port))
}

fn parse(text: &str) -> Vec<Value> {
    assert!(text.is_empty() || text.ends_with('\n'));
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("torn: {line:?}"));
    text.lines().map(parse).collect()
}

fn read(path: &Path) -> Vec<Value> {
    parse(&fs::read_to_string(path).unwrap())
}

fn events(lines: &[Value]) -> u64 {
    lines
        .iter()
        .map(|line| line["count"].as_u64().unwrap_or(1))
        .sum()
}

fn denied(lines: &[Value]) -> HashSet<SocketAddr> {
    let denials = lines.iter().filter(|line| line["event"] == "deny");
    denials
        .map(|line| line["guest_peer"].as_str().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn a_line_has_the_keys_of_a_flow_and_its_text_stays_text() {
    let file = NamedTempFile::new().unwrap();
    let mut flow = flow(QUIET, 7);
    flow.name = Some("a\"\n}".into());
    let mut record = FlowRecord::new(FlowEvent::Deny, flow.clone());
    record.rule = Some("deny any".into());
    let log = start(file.path(), SMALL);
    log.record(record);
    assert_eq!(log.finish(), 0);
    let [line] = &read(file.path())[..] else {
        panic!("not one line")
    };
    assert_eq!(serde_json::from_value::<Flow>(line.clone()).unwrap(), flow);
    assert_eq!([&line["event"], &line["rule"]], ["deny", "deny any"]);
    humantime::parse_rfc3339(line["time"].as_str().unwrap()).unwrap();
}

#[test]
fn an_old_log_is_added_to_on_a_line_of_its_own() {
    for old in ["old\n", "old"] {
        let file = NamedTempFile::new().unwrap();
        fs::write(file.path(), old).unwrap();
        let log = start(file.path(), SMALL);
        assert_eq!(fs::read_to_string(file.path()).unwrap(), old);
        log.record(denial(QUIET, 1));
        assert_eq!(log.finish(), 0);
        let text = fs::read_to_string(file.path()).unwrap();
        assert_eq!(parse(text.strip_prefix("old\n").unwrap()).len(), 1);
    }
}

#[test]
fn a_flood_of_one_destination_is_folded_with_its_totals() {
    let file = NamedTempFile::new().unwrap();
    let log = start(file.path(), LARGE);
    (0..30_000).for_each(|_| log.record(denial(FLOODED, 9)));
    assert_eq!(log.finish(), 0);
    let lines = read(file.path());
    assert!(lines.len() < 10_000, "{}", lines.len());
    assert_eq!(events(&lines), 30_000);
    let bytes = lines
        .iter()
        .map(|line| line["bytes_from_guest"].as_u64().unwrap());
    assert_eq!(bytes.sum::<u64>(), 30_000);
}

#[test]
fn first_lines_survive_floods_and_the_size_limit() {
    let ports = |number| denial(FLOODED, number);
    let names = |number| {
        let mut flow = flow(FLOODED, 53);
        flow.name = Some(format!("{number}.example.org"));
        FlowRecord::new(FlowEvent::Deny, flow)
    };
    let addresses = |number| FlowRecord::new(FlowEvent::Open, flow(u32::from(number).into(), 80));
    for flood in [ports, names, addresses] as [fn(u16) -> FlowRecord; 3] {
        let file = NamedTempFile::new().unwrap();
        let log = start(file.path(), 256 << 10);
        for port in 0..3 {
            log.record(denial(QUIET, port));
            (port * 3000..(port + 1) * 3000).for_each(|number| log.record(flood(number)));
        }
        assert_eq!(log.finish(), 0);
        assert!(fs::metadata(file.path()).unwrap().len() <= 256 << 10);
        let lines = read(file.path());
        assert_eq!(events(&lines), 9003);
        let denied = denied(&lines);
        assert!((0..3).all(|port| denied.contains(&(QUIET, port).into())));
    }
}

#[test]
fn a_full_file_keeps_the_newest_lines_in_order_and_counts_the_others() {
    let file = NamedTempFile::new().unwrap();
    let log = start(file.path(), SMALL);
    (0..1000).for_each(|port| log.record(denial(QUIET, port)));
    assert_eq!(log.finish(), 0);
    assert!(fs::metadata(file.path()).unwrap().len() <= SMALL);
    let lines = read(file.path());
    assert_eq!(events(&lines), 1000);
    let newest = lines
        .iter()
        .rev()
        .take_while(|line| line["event"] == "deny");
    assert!(newest.clone().count() > 80);
    for (line, port) in newest.zip((0..1000).rev()) {
        assert_eq!(line["guest_peer"], format!("{QUIET}:{port}"));
    }
}

#[test]
fn logs_that_share_a_file_lose_nothing_also_at_its_limit() {
    for limit in [SMALL, LARGE] {
        let file = NamedTempFile::new().unwrap();
        let write = |address| {
            let log = start(file.path(), limit);
            (0..1500).for_each(|port| log.record(denial(address, port)));
            assert_eq!(log.finish(), 0);
        };
        thread::scope(|scope| {
            scope.spawn(|| write(QUIET));
            write(FLOODED);
        });
        assert!(fs::metadata(file.path()).unwrap().len() <= limit);
        assert_eq!(events(&read(file.path())), 3000);
    }
}

struct KeepNothing;

impl Retention for KeepNothing {
    fn new(_: u64) -> Self {
        Self
    }

    fn keeps(&mut self, _: &[u8], _: bool) -> bool {
        false
    }

    fn summary(self) -> Vec<u8> {
        "0\n".into()
    }
}

/// Empties the file as `copytruncate` does, at the worst moment: while it is being cut.
#[test]
fn emptying_a_file_leaves_no_nul_and_no_torn_line() {
    let file = NamedTempFile::new().unwrap();
    let mut log = LogFile::open(file.path(), 256 << 10).unwrap();
    let line = format!("\"{}\"\n", "x".repeat(997));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        fs::write(file.path(), line.repeat(262)).unwrap();
        let is_started = AtomicBool::new(false);
        let delay = Duration::from_micros(random.u64(..300));
        thread::scope(|scope| {
            scope.spawn(|| {
                is_started.store(true, Ordering::Relaxed);
                thread::sleep(delay);
                file.as_file().set_len(0).unwrap();
            });
            while !is_started.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            log.append::<KeepNothing>(line.as_bytes(), Duration::ZERO)
                .unwrap();
        });
        read(file.path());
    }
}

#[test]
fn a_stalled_pipe_holds_bounded_memory_and_gets_every_count_later() {
    let (mut reader, writer) = io::pipe().unwrap();
    let log = FlowLog::start(LogFile::stream(writer.into()), 1 << 20).unwrap();
    (0..50_000).for_each(|number| log.record(denial(number.into(), 80)));
    let reading = thread::spawn(move || {
        let mut text = String::new();
        reader.read_to_string(&mut text).map(|_| text)
    });
    assert_eq!(log.finish(), 0);
    let text = reading.join().unwrap().unwrap();
    assert!(text.len() < 1 << 20, "{} bytes were held", text.len());
    assert_eq!(events(&parse(&text)), 50_000);
}

#[test]
fn what_cannot_be_written_is_counted_at_the_end() {
    let (mut unread, stalled) = io::pipe().unwrap();
    let (_, broken) = io::pipe().unwrap();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let missing = [stalled.into(), broken.into(), full.into()].map(|fd| {
        let log = FlowLog::start(LogFile::stream(fd), FlowLog::MAX_MEMORY).unwrap();
        (0..1000).for_each(|port| log.record(denial(QUIET, port)));
        log.finish()
    });
    assert_eq!(missing[1..], [1000, 1000]);
    assert!(missing[0] > 0);
    let mut text = vec![0; 1 << 20];
    let len = unread.read(&mut text).unwrap();
    assert_eq!(
        events(&parse(str::from_utf8(&text[..len]).unwrap())) + missing[0],
        1000
    );
}

#[test]
fn a_new_log_is_removed_only_if_nobody_uses_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let claim = LogFile::open(&path, SMALL).unwrap().claim().unwrap();
    let other = LogFile::open(&path, SMALL).unwrap();
    claim.remove_if_unused(&path).unwrap_err();
    drop(other);
    File::options()
        .append(true)
        .open(&path)
        .unwrap()
        .write_all(b"0\n")
        .unwrap();
    claim.remove_if_unused(&path).unwrap();
    assert!(path.exists());
    fs::write(&path, "").unwrap();
    claim.remove_if_unused(&path).unwrap();
    assert!(!path.exists());
}
