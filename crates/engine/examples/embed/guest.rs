//! Stands in for a VM, and for the server that it talks to.
//!
//! The guest sends one UDP datagram to its gateway, which leads to the host's loopback.

use std::error::Error;
use std::io::{self, PipeReader};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::thread::{self, JoinHandle};

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use passt_engine::autoconf::DEFAULT_MAC;

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Starts the guest. The pipe becomes readable when it has ended.
pub(crate) fn boot(card: UnixDatagram) -> Result<(JoinHandle<Result>, PipeReader)> {
    let (power_off, power) = io::pipe()?;
    let guest = thread::spawn(move || {
        let _power = power;
        ask_the_host(&card)
    });
    Ok((guest, power_off))
}

fn ask_the_host(card: &UnixDatagram) -> Result {
    let server = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut frame = Vec::new();
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], DEFAULT_MAC.0)
        .ipv4([10, 0, 2, 15], [10, 0, 2, 2], 64)
        .udp(4000, server.local_addr()?.port())
        .write(&mut frame, b"hello")?;
    card.send(&frame)?;

    let mut buffer = [0; 1500];
    let (len, client) = server.recv_from(&mut buffer)?;
    server.send_to(&buffer[..len].to_ascii_uppercase(), client)?;
    loop {
        let len = card.recv(&mut buffer)?;
        let packet = SlicedPacket::from_ethernet(&buffer[..len])?;
        if let Some(TransportSlice::Udp(udp)) = packet.transport {
            println!("the guest received {}", udp.payload().escape_ascii());
            return Ok(());
        }
    }
}
