//! Lists the TCP and UDP flows of an Ethernet capture, each with both directions: `flows FILE.pcap`.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::{env, error::Error, fs};

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use passt_flow::Table;
use pcap_parser::Linktype;

/// The protocol, the source and the destination.
type Key = (&'static str, SocketAddr, SocketAddr);

#[derive(Default)]
struct Flow {
    packets: u64,
    bytes: u64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = fs::read(env::args_os().nth(1).ok_or("expected a pcap file")?)?;
    let (_, capture) = pcap_parser::parse_pcap(&file).or(Err("not a pcap file"))?;
    if capture.header.network != Linktype::ETHERNET {
        return Err("not a capture of Ethernet frames".into());
    }

    let secret = u128::from(RandomState::new().hash_one(())).to_ne_bytes();
    let mut table = Table::new(1 << 20, secret);
    for (key, len) in capture.blocks.iter().filter_map(|block| parse(block.data)) {
        let (protocol, from, to) = key;
        let id = match table.find(&key) {
            Some(id) => id,
            None => table.insert(key, Some((protocol, to, from)), Flow::default())?,
        };
        if let Some(flow) = table.get_mut(id) {
            flow.packets += 1;
            flow.bytes += len as u64;
        }
    }
    for (id, Flow { packets, bytes }) in table.iter() {
        if let Some(((protocol, from, to), _)) = table.keys_of(id) {
            println!("{protocol} {from} > {to} packets={packets} bytes={bytes}");
        }
    }
    Ok(())
}

/// The key of a frame's flow, and the length of its payload.
fn parse(frame: &[u8]) -> Option<(Key, usize)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let (from, to) = match packet.net? {
        NetSlice::Ipv4(ip) => (
            ip.header().source().into(),
            ip.header().destination().into(),
        ),
        NetSlice::Ipv6(ip) => (
            ip.header().source().into(),
            ip.header().destination().into(),
        ),
        _ => return None,
    };
    let key = |name, from_port, to_port| {
        (
            name,
            SocketAddr::new(from, from_port),
            SocketAddr::new(to, to_port),
        )
    };
    match packet.transport? {
        TransportSlice::Tcp(tcp) => Some((
            key("tcp", tcp.source_port(), tcp.destination_port()),
            tcp.payload().len(),
        )),
        TransportSlice::Udp(udp) => Some((
            key("udp", udp.source_port(), udp.destination_port()),
            udp.payload().len(),
        )),
        _ => None,
    }
}
