//! Lists the TCP and UDP flows of an Ethernet capture, and verifies checksums: `flows FILE.pcap`.
//!
//! In a capture from a link with offloads, many checksums are unfinished and count as bad.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::{env, error::Error, fs};

use etherparse::{IpNumber, NetSlice, SlicedPacket, TransportSlice};
use passt_checksum::Checksum;
use passt_flow::Table;
use pcap_parser::Linktype;

/// The protocol, the source and the destination.
type Key = (&'static str, SocketAddr, SocketAddr);

struct Flow {
    opened_as: Key,
    packets: u64,
    bad_checksums: u64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = fs::read(env::args_os().nth(1).ok_or("expected a pcap file")?)?;
    let (_, capture) = pcap_parser::parse_pcap(&file).or(Err("not a pcap file"))?;
    if capture.header.network != Linktype::ETHERNET {
        return Err("not a capture of Ethernet frames".into());
    }

    let secret = u128::from(RandomState::new().hash_one(())).to_ne_bytes();
    let mut table = Table::new(1 << 20, secret);
    for (key, is_intact) in capture.blocks.iter().filter_map(|block| parse(block.data)) {
        let (protocol, from, to) = key;
        let answer = Some((protocol, to, from)).filter(|answer| *answer != key);
        let flow = Flow {
            opened_as: key,
            packets: 0,
            bad_checksums: 0,
        };
        let id = table
            .find(&key)
            .map_or_else(|| table.insert(key, answer, flow), Ok)?;
        if let Some(flow) = table.get_mut(id) {
            flow.packets += 1;
            flow.bad_checksums += u64::from(!is_intact);
        }
    }
    for (_, flow) in table.iter() {
        let ((protocol, from, to), packets, bad) =
            (flow.opened_as, flow.packets, flow.bad_checksums);
        println!("{protocol} {from} > {to} packets={packets} bad_checksums={bad}");
    }
    Ok(())
}

/// The key of a frame's flow, and whether its checksum is right.
fn parse(frame: &[u8]) -> Option<(Key, bool)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let (net, mut sum) = (packet.net?, Checksum::new());
    let (from, to) = match &net {
        NetSlice::Ipv4(ip) => {
            sum.add(&ip.header().slice()[12..20]);
            (
                ip.header().source().into(),
                ip.header().destination().into(),
            )
        }
        NetSlice::Ipv6(ip) => {
            sum.add(&ip.header().slice()[8..40]);
            (
                ip.header().source().into(),
                ip.header().destination().into(),
            )
        }
        _ => return None,
    };
    let (name, number, segment, from_port, to_port) = match packet.transport? {
        TransportSlice::Tcp(tcp) => (
            "tcp",
            IpNumber::TCP,
            tcp.slice(),
            tcp.source_port(),
            tcp.destination_port(),
        ),
        TransportSlice::Udp(udp) => (
            "udp",
            IpNumber::UDP,
            udp.slice(),
            udp.source_port(),
            udp.destination_port(),
        ),
        _ => return None,
    };
    // The rest of the pseudo-header, then the segment with its checksum: together they sum to zero.
    sum.add(&[0, number.0]);
    sum.add(&(segment.len() as u32).to_be_bytes());
    sum.add(segment);
    let has_none = number == IpNumber::UDP && net.is_ipv4() && segment[6..8] == [0, 0];
    let key = (
        name,
        SocketAddr::new(from, from_port),
        SocketAddr::new(to, to_port),
    );
    Some((key, has_none || sum.finish() == 0))
}
