//! Replaces an IPv4 address in a capture: `readdress OLD NEW < IN.pcap > OUT.pcap`.
//!
//! Checksums are updated, not computed anew. So this works on frames that were captured only in
//! part, and on fragments, and a packet that was damaged stays damaged.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::{env, error::Error};

use passt_checksum::update;

const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
const TCP: u8 = 6;
const UDP: u8 = 17;

fn main() -> Result<(), Box<dyn Error>> {
    let address = |index| -> Result<_, Box<dyn Error>> {
        let text = env::args()
            .nth(index)
            .ok_or("expected two IPv4 addresses")?;
        Ok(text.parse::<Ipv4Addr>()?.octets())
    };
    let (old, new) = (address(1)?, address(2)?);
    let mut file = Vec::new();
    io::stdin().read_to_end(&mut file)?;
    let read_number = match file.get(..FILE_HEADER) {
        Some([_, _, 0xb2, 0xa1, .., 1, 0, 0, 0]) => u32::from_le_bytes,
        Some([0xa1, 0xb2, .., 0, 0, 0, 1]) => u32::from_be_bytes,
        _ => return Err("not a pcap file of Ethernet frames".into()),
    };
    let mut rest = &mut file[FILE_HEADER..];
    while let Some((header, after)) = rest.split_first_chunk_mut::<RECORD_HEADER>() {
        let len = read_number(header[8..12].try_into()?) as usize;
        let frame;
        (frame, rest) = after
            .split_at_mut_checked(len)
            .ok_or("the file is cut short")?;
        if let Some([8, 0, packet @ ..]) = frame.get_mut(12..) {
            replace(packet, old, new);
        }
    }
    Ok(io::stdout().write_all(&file)?)
}

fn replace(packet: &mut [u8], old: [u8; 4], new: [u8; 4]) {
    let Some(&header) = packet.first_chunk::<20>() else {
        return;
    };
    let header_len = usize::from(header[0] & 0xf) * 4;
    let has_transport_header = u16::from_be_bytes([header[6], header[7]]) & 0x1fff == 0;
    for address in [12..16, 16..20] {
        if header[address.clone()] != old {
            continue;
        }
        packet[address].copy_from_slice(&new);
        let updated = |sum| update(sum, &old, &new);
        change(packet, 10, updated);
        match header[9] {
            TCP if has_transport_header => change(packet, header_len + 16, updated),
            // To UDP, zero means that there is no checksum.
            UDP if has_transport_header => {
                change(packet, header_len + 6, |sum| match (sum, updated(sum)) {
                    (0, _) => 0,
                    (_, 0) => 0xffff,
                    (_, sum) => sum,
                })
            }
            _ => {}
        }
    }
}

fn change(packet: &mut [u8], offset: usize, how: impl Fn(u16) -> u16) {
    if let Some(field) = packet.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
        *field = how(u16::from_be_bytes(*field)).to_be_bytes();
    }
}
