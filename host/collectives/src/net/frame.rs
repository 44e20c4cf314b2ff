//! What travels on a connection after the handshake: a header of 16 bytes, then a bounded payload.

use std::fmt::Display;
use std::io;
use std::num::NonZeroU32;

use bucketline_kernels::Buffer;

use crate::shm::Report;

/// Of the handshake and the frames.
pub const VERSION: u16 = 1;
pub const FRAME_HEADER_BYTES: usize = 16;
/// Enough for a slot, and for a report on the largest host.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Some of a host's messages for a stage, with more to come.
    Fragment,
    /// The last of them.
    Opening,
    /// Part of a tensor.
    Piece,
    /// A report.
    Heartbeat,
    /// A report, after which no collective's bytes follow.
    Close,
    /// Bytes of point-to-point messages.
    Messages,
}

const KINDS: [Kind; 6] = [Kind::Fragment, Kind::Opening, Kind::Piece, Kind::Heartbeat, Kind::Close, Kind::Messages];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameHeader {
    pub kind: Kind,
    pub len: usize,
    /// The low bits of the sender's stage.
    pub stage: u32,
    /// If there is one, the payload comes by the carrier, under this tag.
    pub tag: Option<NonZeroU32>,
}

pub struct Frame {
    pub header: FrameHeader,
    pub payload: Buffer,
}

pub fn garbled(what: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}"))
}

impl FrameHeader {
    pub fn new(kind: Kind, payload: &[u8]) -> Self {
        Self { kind, len: payload.len(), stage: 0, tag: None }
    }

    pub fn encode(self) -> [u8; FRAME_HEADER_BYTES] {
        let first = u32::from(VERSION) | (self.kind as u32) << 16;
        bytemuck::cast([first, self.len as u32, self.stage, self.tag.map_or(0, Into::into)].map(u32::to_le))
    }

    pub fn decode(bytes: [u8; FRAME_HEADER_BYTES]) -> io::Result<Self> {
        let [first, len, stage, tag] = bytemuck::cast::<_, [u32; 4]>(bytes).map(u32::from_le);
        let (version, kind, len) = (first as u16, first >> 16, len as usize);
        if version != VERSION {
            return Err(garbled(format_args!("a frame of version {version}, not {VERSION}")));
        }
        if len > MAX_FRAME_BYTES {
            return Err(garbled(format_args!("a frame of {len} bytes, where the most is {MAX_FRAME_BYTES}")));
        }
        let known = KINDS.get(kind as usize).ok_or_else(|| garbled(format_args!("a frame of unknown kind {kind}")));
        Ok(Self { kind: *known?, len, stage, tag: tag.try_into().ok() })
    }
}

impl Frame {
    pub fn report(&self) -> io::Result<Report> {
        postcard::from_bytes(&self.payload).map_err(|error| garbled(format_args!("a bad report ({error})")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::shm::{SharedFile, Slots, file_len};
    use crate::topology::Topology;

    fn headers() -> impl Strategy<Value = FrameHeader> {
        let fields = (prop::sample::select(&KINDS[..]), 0..=MAX_FRAME_BYTES, any::<u32>(), 0..3_u32);
        fields.prop_map(|(kind, len, stage, tag)| FrameHeader { kind, len, stage, tag: tag.try_into().ok() })
    }

    fn damage(bytes: &mut [u8], changes: &[(usize, u8)]) {
        changes.iter().for_each(|&(at, byte)| bytes[at % bytes.len()] = byte);
    }

    proptest! {
        #![proptest_config(Config { cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_header_survives_the_wire(header in headers()) {
            prop_assert_eq!(FrameHeader::decode(header.encode()).unwrap(), header);
        }

        #[test]
        fn a_damaged_header_is_refused_or_bounded(header in headers(), changes in vec(any::<(usize, u8)>(), 1..20)) {
            let mut bytes = header.encode();
            damage(&mut bytes, &changes);
            match FrameHeader::decode(bytes) {
                Ok(decoded) => prop_assert!(decoded.len <= MAX_FRAME_BYTES && decoded.encode() == bytes),
                Err(error) => prop_assert_eq!(error.kind(), io::ErrorKind::InvalidData),
            }
        }

        #[test]
        fn a_damaged_report_says_nothing_of_the_receivers_own_host(changes in vec(any::<(usize, u8)>(), 0..8), cut in 0..80_usize) {
            let open = |rank| {
                let file = SharedFile::create(file_len(3)).unwrap();
                Slots::open(file, rank, Topology::from_leaders(&[0, 1, 1]).unwrap(), 1).unwrap()
            };
            let (receiver, mut sender) = (open(0), open(1));
            sender.sign(b"barrier #7");
            sender.give_up();
            let mut payload = postcard::to_stdvec(&sender.header.report()).unwrap();
            damage(&mut payload, &changes);
            payload.truncate(cut);
            if let Ok(report) = (Frame { header: FrameHeader::new(Kind::Heartbeat, &payload), payload: payload[..].into() }).report() {
                receiver.header.apply_report(1, &report);
                prop_assert!(!receiver.header.has_given_up(0) && receiver.header.end_of(0).is_none());
                prop_assert!(!changes.is_empty() || receiver.header.last_signature(1).1 == "barrier #7");
            }
        }
    }
}
