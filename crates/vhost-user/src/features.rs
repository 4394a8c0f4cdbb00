//! What we offer to drivers and to VMMs.

use passt_tap::Offloads;
use passt_wire::VirtioNetHeader;

bitflags::bitflags! {
    /// Device features (virtio 1.2, 5.1.3 and 6), and two that vhost adds.
    #[derive(Clone, Copy, Debug, Default)]
    pub(crate) struct Features: u64 {
        const CSUM = 1 << 0;
        const GUEST_CSUM = 1 << 1;
        const GUEST_TSO4 = 1 << 7;
        const GUEST_TSO6 = 1 << 8;
        const HOST_TSO4 = 1 << 11;
        const HOST_TSO6 = 1 << 12;
        const MRG_RXBUF = 1 << 15;
        /// `MQ` requires it. The VMM serves that queue itself, but cloud-hypervisor shows it
        /// to the driver only if we offer it.
        const CTRL_VQ = 1 << 17;
        const MQ = 1 << 22;
        const LOG_ALL = 1 << 26;
        const ANY_LAYOUT = 1 << 27;
        const INDIRECT_DESC = 1 << 28;
        const EVENT_IDX = 1 << 29;
        const PROTOCOL_FEATURES = 1 << 30;
        const VERSION_1 = 1 << 32;
        const GUEST_USO4 = 1 << 54;
        const GUEST_USO6 = 1 << 55;
        const HOST_USO = 1 << 56;
    }

    /// Extensions of the vhost-user protocol.
    #[derive(Clone, Copy, Debug, Default)]
    pub(crate) struct ProtocolFeatures: u64 {
        const MQ = 1 << 0;
        const LOG_SHMFD = 1 << 1;
        const RARP = 1 << 2;
        const REPLY_ACK = 1 << 3;
        const CONFIGURE_MEM_SLOTS = 1 << 15;
        const DEVICE_STATE = 1 << 19;
    }
}

impl Features {
    /// Checksums and segmentation, in both directions.
    pub(crate) const OFFLOADS: Self = Self::CSUM
        .union(Self::GUEST_CSUM)
        .union(Self::GUEST_TSO4)
        .union(Self::GUEST_TSO6)
        .union(Self::HOST_TSO4)
        .union(Self::HOST_TSO6)
        .union(Self::GUEST_USO4)
        .union(Self::GUEST_USO6)
        .union(Self::HOST_USO);

    /// The size of the header before each frame. Legacy drivers may omit the buffer count.
    pub(crate) fn header_len(self) -> usize {
        if self.intersects(Self::VERSION_1 | Self::MRG_RXBUF) {
            VirtioNetHeader::LEN
        } else {
            VirtioNetHeader::LEN - size_of::<u16>()
        }
    }

    /// What the driver finishes by itself.
    pub(crate) fn offloads(self) -> Offloads {
        [
            (Self::empty(), Offloads::CHECKSUM),
            (Self::GUEST_TSO4, Offloads::TSO4),
            (Self::GUEST_TSO6, Offloads::TSO6),
            (Self::GUEST_USO4 | Self::GUEST_USO6, Offloads::USO),
        ]
        .into_iter()
        .filter(|(needed, _)| self.contains(*needed | Self::GUEST_CSUM))
        .map(|(_, offload)| offload)
        .collect()
    }
}
