//! Messages to and from one rank: an envelope, then the bytes.

use std::collections::VecDeque;

use bucketline_kernels::DType;
use bytemuck::{Pod, Zeroable};

use super::request::Request;
use super::wire::Wire;
use crate::Error;

/// A message that nobody has asked for gets its room in steps of this, so its envelope alone takes no memory.
const GROWTH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Envelope {
    pub tag: i64,
    dtype: u64,
    len: u64,
}

impl Envelope {
    fn of(request: &mut Request) -> Self {
        Self { tag: request.tag, dtype: request.payload.dtype() as u64, len: request.payload.bytes().len() as u64 }
    }

    fn contents(self) -> String {
        let dtype = DType::ALL.get(self.dtype as usize).copied().unwrap_or(DType::U8);
        format!("{} elements of {dtype}", self.len / dtype.size() as u64)
    }

    /// Whether `request` has room for exactly this message.
    fn fits(self, request: &mut Request) -> bool {
        let wanted = Self::of(request);
        (wanted.dtype, wanted.len) == (self.dtype, self.len)
    }
}

/// A message that came before its receive was posted.
pub struct Early {
    pub peer: usize,
    pub envelope: Envelope,
    bytes: Vec<u8>,
}

impl Early {
    pub fn deliver(self, mut request: Request) {
        let result = if self.envelope.fits(&mut request) {
            request.payload.bytes().copy_from_slice(&self.bytes);
            Ok(self.peer)
        } else {
            let (sent, expected) = (self.envelope.contents(), Envelope::of(&mut request).contents());
            let call = request.direction.describe(request.tag);
            Err(Error::Mismatch(format!("{call} expects {expected}, but rank {} sent {sent}", self.peer)))
        };
        request.promise.resolve(result);
    }
}

enum Destination {
    Posted(Request),
    /// With the receive that it does not fit, if that is why.
    Aside(Early, Option<Request>),
}

pub struct Link {
    peer: usize,
    pub wire: Wire,
    pub sends: VecDeque<Request>,
    /// How much of the first send has gone, once its envelope has.
    sent: Option<usize>,
    incoming: Option<(Destination, usize)>,
}

impl Link {
    pub fn new(peer: usize, wire: Wire) -> Self {
        Self { peer, wire, sends: VecDeque::new(), sent: None, incoming: None }
    }

    pub fn is_busy(&self) -> bool {
        !self.sends.is_empty() || self.incoming.is_some()
    }

    /// Removes a send that was withdrawn before it began, if there is one.
    pub fn take_withdrawn(&mut self) -> Option<Request> {
        let begun = usize::from(self.sent.is_some());
        let position = self.sends.iter().skip(begun).position(Request::is_withdrawn)?;
        self.sends.remove(begun + position)
    }

    /// Ends all that is in progress, and returns the requests concerned.
    pub fn abandon(&mut self) -> impl Iterator<Item = Request> {
        self.sent = None;
        let receive = self.incoming.take().and_then(|(destination, _)| match destination {
            Destination::Posted(request) => Some(request),
            Destination::Aside(_, request) => request,
        });
        self.sends.drain(..).chain(receive)
    }

    /// Writes what there is room for, and says whether that was anything.
    pub fn push(&mut self) -> bool {
        let Some(request) = self.sends.front_mut() else { return false };
        if self.wire.room() < size_of::<Envelope>() {
            return false;
        }
        let before = self.sent;
        let sent = self.sent.get_or_insert_with(|| {
            self.wire.write(bytemuck::bytes_of(&Envelope::of(request)));
            0
        });
        *sent += self.wire.write(&request.payload.bytes()[*sent..]);
        if *sent == request.payload.bytes().len() && self.wire.is_flushed() {
            self.sent = None;
            self.sends.pop_front().into_iter().for_each(|request| request.promise.resolve(Ok(self.peer)));
        }
        self.sent.is_none() || self.sent != before
    }

    /// Starts on the next message if there is one. `claim` finds the receive that wants a tag.
    pub fn open_next(&mut self, claim: impl FnOnce(i64) -> Option<Request>) -> bool {
        if self.incoming.is_some() || self.wire.available() < size_of::<Envelope>() {
            return false;
        }
        let mut envelope = Envelope::zeroed();
        self.wire.read(bytemuck::bytes_of_mut(&mut envelope));
        let mut request = claim(envelope.tag);
        let destination = match request.take_if(|request| envelope.fits(request)) {
            Some(request) => Destination::Posted(request),
            None => Destination::Aside(Early { peer: self.peer, envelope, bytes: Vec::new() }, request),
        };
        self.incoming = Some((destination, 0));
        true
    }

    /// Reads what has come of the open message, and says whether anything moved. A whole message that nobody has
    /// asked for goes to `keep`.
    pub fn pull(&mut self, keep: impl FnOnce(Early)) -> bool {
        let Some((destination, received)) = &mut self.incoming else { return false };
        let (len, bytes) = match destination {
            Destination::Posted(request) => (request.payload.bytes().len(), request.payload.bytes()),
            Destination::Aside(early, _) => {
                early.bytes.resize((early.envelope.len as usize).min(*received + GROWTH_BYTES), 0);
                (early.envelope.len as usize, &mut early.bytes[..])
            }
        };
        let count = self.wire.read(&mut bytes[*received..]);
        *received += count;
        if *received < len {
            return count > 0;
        }
        match self.incoming.take().map(|(destination, _)| destination) {
            Some(Destination::Posted(request)) => request.promise.resolve(Ok(self.peer)),
            Some(Destination::Aside(early, Some(request))) => early.deliver(request),
            Some(Destination::Aside(early, None)) => keep(early),
            None => {}
        }
        true
    }
}
