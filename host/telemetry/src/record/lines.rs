//! Reads a record's file line by line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value;

use super::format::{Header, Line, VERSION};
use crate::error::Cause;

/// A step of 1,024 ranks and 2,000 buckets has about half of this.
const MAX_LINE_BYTES: u64 = 256 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Enough to tell a record from another file, which may have no line break in gigabytes.
const OPENING_BYTES: usize = 4096;

pub(super) fn open(path: &Path) -> Result<File, Cause> {
    // Asked first, since opening a named pipe would wait for a writer.
    if path.metadata()?.is_file() { Ok(File::open(path)?) } else { Err(Cause::NotAFile) }
}

/// Whether `text` is the start of some JSON. After a power cut, zeros may stand for what was never written.
fn is_cut_off(text: &[u8]) -> bool {
    text.contains(&0) || serde_json::from_slice::<Value>(text.trim_ascii()).is_err_and(|error| error.is_eof())
}

/// Reads from a position of its own, so that several can share a file.
struct Cursor<'a>(&'a File, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

pub(super) struct Lines<'a> {
    reader: BufReader<Cursor<'a>>,
    text: Vec<u8>,
    next_offset: u64,
    /// Where the latest line starts.
    pub(super) offset: u64,
    /// The latest line's number, from 1 where the reading began.
    pub(super) number: u64,
}

impl<'a> Lines<'a> {
    pub(super) fn at(file: &'a File, offset: u64) -> Self {
        let reader = BufReader::with_capacity(64 << 10, Cursor(file, offset));
        Self { reader, text: Vec::new(), next_offset: offset, offset, number: 0 }
    }

    /// The header, and the lines after it.
    pub(super) fn from_the_start(file: &'a File) -> Result<(Header, Self), Cause> {
        const KEY: &str = "bucketline_record";
        let mut opening = Vec::new();
        Cursor(file, 0).take(OPENING_BYTES as u64).read_to_end(&mut opening)?;
        let start = if opening.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        if opening[start..].trim_ascii().is_empty() {
            return Err(Cause::Empty);
        }
        let mut lines = Self::at(file, start as u64);
        if !String::from_utf8_lossy(&opening).contains(KEY) || !lines.advance()? {
            return Err(Cause::NotARecord);
        }
        // The version first, since another version's header may differ in any other way.
        let not_json =
            |_| if is_cut_off(&lines.text) && !lines.text.ends_with(b"\n") { Cause::NoPlan } else { Cause::NotARecord };
        let mut first: Value = serde_json::from_slice(&lines.text).map_err(not_json)?;
        let header = first.get_mut(KEY).ok_or(Cause::NotARecord)?.take();
        match header["version"].as_u64().ok_or(Cause::NotARecord)? {
            VERSION => match serde_json::from_value(header) {
                Ok(header) => Ok((header, lines)),
                Err(error) => Err(lines.unknown_value(&error).unwrap_or(Cause::NotARecord)),
            },
            found => Err(Cause::OtherVersion { found, known: VERSION }),
        }
    }

    /// The next line of a kind that this release knows. A last line that a crash cut off counts as the end.
    pub(super) fn next(&mut self) -> Result<Option<Line>, Cause> {
        while self.advance()? {
            match Line::parse(self.text.trim_ascii()) {
                Ok(None) => {}
                Ok(line) => return Ok(line),
                Err(error) => {
                    // serde takes each line for its first.
                    let damage = || self.damage(error.to_string().replace(" at line 1 column ", " at column "));
                    let cause = self.unknown_value(&error).unwrap_or_else(damage);
                    // Without a line break, what follows could only be the rest of it, which a live job has just added.
                    let is_last = is_cut_off(&self.text) && (!self.text.ends_with(b"\n") || !self.advance()?);
                    return if is_last { Ok(None) } else { Err(cause) };
                }
            }
        }
        Ok(None)
    }

    /// A type, a strategy or a state that a later release added is no damage. serde tells it apart only in words.
    fn unknown_value(&self, error: &serde_json::Error) -> Option<Cause> {
        let value = error.to_string().strip_prefix("unknown variant `")?.split_once('`')?.0.escape_debug().to_string();
        Some(Cause::UnknownValue { line: self.number, value })
    }

    pub(super) fn damage(&self, problem: String) -> Cause {
        Cause::Damaged { line: self.number, problem }
    }

    /// Goes to the next line that is not blank, if there is one.
    fn advance(&mut self) -> Result<bool, Cause> {
        loop {
            self.text.clear();
            let length = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.text)? as u64;
            (self.offset, self.number) = (self.next_offset, self.number + 1);
            self.next_offset += length;
            if length == MAX_LINE_BYTES {
                return Err(self.damage(format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20)));
            }
            if length == 0 || !self.text.trim_ascii().is_empty() {
                return Ok(length > 0);
            }
        }
    }
}
