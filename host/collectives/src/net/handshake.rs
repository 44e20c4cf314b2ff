//! Both ends of a new connection prove that they know the job's key, without sending it.
//!
//! The listener sends a challenge. The caller answers with who it is, a challenge of its own and a proof over all that.
//! The listener answers with its own proof. All three have fixed lengths, so a stranger decides nothing about a read.

use std::io;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::frame::{VERSION, garbled};
use super::socket::Socket;
use crate::secret::{Secret, secret};

const MAGIC: [u8; 10] = *b"bucketline";

type Proof = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Heartbeats,
    Collectives,
    Messages,
}

const PURPOSES: [Purpose; 3] = [Purpose::Heartbeats, Purpose::Collectives, Purpose::Messages];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Challenge {
    magic: [u8; 10],
    version: [u8; 2],
    nonce: Secret,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    challenge: Challenge,
    from: [u8; 4],
    to: [u8; 4],
    purpose: u8,
}

impl Challenge {
    fn new() -> io::Result<Self> {
        Ok(Self { magic: MAGIC, version: VERSION.to_le_bytes(), nonce: secret().map_err(io::Error::other)? })
    }

    fn check(&self) -> io::Result<()> {
        match (self.magic, u16::from_le_bytes(self.version)) {
            (MAGIC, VERSION) => Ok(()),
            (MAGIC, other) => Err(garbled(format_args!("version {other} of the protocol, not {VERSION}"))),
            _ => Err(garbled("something other than bucketline's greeting")),
        }
    }
}

/// Every input has one length, so the digest of one cannot be extended to that of another.
fn prove(key: &Secret, by_caller: bool, challenge: &Challenge, hello: &Hello) -> Proof {
    Sha256::digest([key, &[by_caller.into()][..], bytes_of(challenge), bytes_of(hello)].concat()).into()
}

async fn expect_proof(socket: &Socket, expected: Proof) -> io::Result<()> {
    let mut shown = Proof::default();
    socket.read(&mut shown).await?;
    if shown.ct_eq(&expected).into() { Ok(()) } else { Err(garbled("no proof that it belongs to this job")) }
}

/// The caller's side.
pub async fn call(socket: &Socket, key: &Secret, [from, to]: [usize; 2], purpose: Purpose) -> io::Result<()> {
    let mut challenge = Challenge::zeroed();
    socket.read(bytes_of_mut(&mut challenge)).await?;
    challenge.check()?;
    let [from, to] = [from, to].map(|rank| (rank as u32).to_le_bytes());
    let hello = Hello { challenge: Challenge::new()?, from, to, purpose: purpose as u8 };
    socket.write([bytes_of(&hello), &prove(key, true, &challenge, &hello)]).await?;
    expect_proof(socket, prove(key, false, &challenge, &hello)).await
}

/// A caller that has proved itself, and waits for the listener's proof.
pub struct Caller {
    pub rank: usize,
    pub purpose: Purpose,
    answer: Proof,
}

/// The listener's side, up to its own proof.
pub async fn examine(socket: &Socket, key: &Secret, own_rank: usize) -> io::Result<Caller> {
    let (challenge, mut hello) = (Challenge::new()?, Hello::zeroed());
    socket.write([bytes_of(&challenge), &[]]).await?;
    socket.read(bytes_of_mut(&mut hello)).await?;
    hello.challenge.check()?;
    expect_proof(socket, prove(key, true, &challenge, &hello)).await?;
    let [rank, called] = [hello.from, hello.to].map(|rank| u32::from_le_bytes(rank) as usize);
    let purpose = PURPOSES.get(usize::from(hello.purpose)).filter(|_| called == own_rank);
    let purpose = *purpose.ok_or_else(|| garbled(format_args!("a call that is not for rank {own_rank}")))?;
    Ok(Caller { rank, purpose, answer: prove(key, false, &challenge, &hello) })
}

impl Caller {
    pub async fn welcome(&self, socket: &Socket) -> io::Result<()> {
        socket.write([&self.answer, &[]]).await
    }
}
