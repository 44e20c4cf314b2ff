//! A size in a config.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MIB: u64 = 1 << 20;

/// A number of bytes, written as `25`, `"25MB"` or `"25 MiB"`.
///
/// A bare number counts MiB. The units are B or bytes, K, KB or KiB, and likewise M and G, in any case: all are powers
/// of 1024, as in PyTorch. A fraction of a byte is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(u64);

impl Size {
    /// `count` times 2^20 bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(MIB))
    }

    /// The number of bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }

    fn of(count: f64, unit_bytes: u64) -> Option<Self> {
        (0.0..f64::INFINITY).contains(&count).then_some(Self((count * unit_bytes as f64) as u64))
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let count = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
        let unit_bytes = match text.strip_prefix(count)?.to_ascii_lowercase().as_str() {
            "b" | "byte" | "bytes" => 1,
            "k" | "kb" | "kib" => 1 << 10,
            "m" | "mb" | "mib" | "" => MIB,
            "g" | "gb" | "gib" => 1 << 30,
            _ => return None,
        };
        Self::of(count.trim_end().parse().ok()?, unit_bytes)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = Size;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"a size of 0 or more, such as 25 (MiB), "25MB" or "1.5 GiB""#)
    }

    fn visit_u64<E: Error>(self, count: u64) -> Result<Size, E> {
        Ok(Size::mib(count))
    }

    fn visit_i64<E: Error>(self, count: i64) -> Result<Size, E> {
        count.try_into().map(Size::mib).map_err(|_| E::invalid_value(Unexpected::Signed(count), &self))
    }

    fn visit_f64<E: Error>(self, count: f64) -> Result<Size, E> {
        Size::of(count, MIB).ok_or_else(|| E::invalid_value(Unexpected::Float(count), &self))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Size, E> {
        Size::parse(text).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

/// Written as MiB, which is how a default shows in a schema.
impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / MIB as f64)
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let mut schema = Schema::default();
        schema.insert("type".into(), vec!["number", "string"].into());
        schema.insert("minimum".into(), 0.into());
        schema
    }
}
