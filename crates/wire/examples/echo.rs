//! Returns every UDP datagram of a VM to its sender (RFC 862), to test its network stack.
//!
//! Frames come on standard input and leave on standard output, each after its length in four
//! bytes. So run it as `socat UNIX-LISTEN:SOCKET EXEC:./echo`, for QEMU's `-netdev stream`.
//! Nothing answers ARP or NDP: give the guest a static neighbour.

use std::io::{self, Read, Write};
use std::time::Instant;

use passt_wire::{
    Addressing, Bytes, Endpoint, Frame, Full, MAX_FRAME, Mac, Offload, Packet, Port, Reassembly,
    Sink, Transport, UDP_HEADER,
};

const OUR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const MTU: usize = 1500;
const UDP: u8 = 17;

/// Frames for the guest, each after its length.
struct Output(Vec<u8>);

impl Sink for Output {
    fn send(&mut self, frame: Bytes<'_>, _: Offload) -> Result<(), Full> {
        self.0.extend((frame.len() as u32).to_be_bytes());
        let start = self.0.len();
        self.0.resize(start + frame.len(), 0);
        frame.copy_to(&mut self.0[start..]);
        Ok(())
    }
}

fn main() -> io::Result<()> {
    let (mut input, mut stdout) = (io::stdin().lock(), io::stdout().lock());
    let (mut length, mut buffer) = ([0; 4], vec![0; MAX_FRAME]);
    let (mut reassembly, mut id) = (Reassembly::default(), 0_u32);
    while input.read_exact(&mut length).is_ok() {
        let frame = buffer.get_mut(..u32::from_be_bytes(length) as usize);
        let frame = frame.ok_or(io::ErrorKind::InvalidData)?;
        input.read_exact(frame)?;
        let mut output = Output(Vec::new());
        if let Ok((guest, Frame::Ip(packet))) = Frame::parse(Bytes::new(&[(&*frame).into()])) {
            id = id.wrapping_add(1);
            reassembly.add(&packet, Instant::now(), |whole| {
                answer(guest, whole, id, &mut output);
            });
        }
        stdout.write_all(&output.0)?;
        stdout.flush()?;
    }
    Ok(())
}

fn answer(guest: Mac, packet: Packet<'_>, id: u32, output: &mut Output) -> Option<()> {
    let mut header = [0; UDP_HEADER];
    if packet.protocol != UDP
        || !packet.to.is_unicast()
        || packet.payload.copy_to(&mut header) < UDP_HEADER
    {
        return None;
    }
    let port = |at: usize| Port(u16::from_be_bytes([header[at], header[at + 1]]));
    let addressing = Addressing::new(
        (OUR_MAC, Endpoint::new(packet.to, port(2))),
        (guest, Endpoint::new(packet.from, port(0))),
    );
    let (payload, udp) = (
        packet.payload.skip(UDP_HEADER),
        Transport::Udp { segment: u16::MAX },
    );
    let sent =
        match addressing.header_len() + packet.payload.len() <= MTU + passt_wire::ETHERNET_HEADER {
            true => addressing.send(output, udp, &[0; UDP_HEADER], payload),
            false => addressing.send_fragments(output, udp, [0; UDP_HEADER], payload, MTU, id),
        };
    sent.ok()
}
