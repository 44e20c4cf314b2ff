//! A bucket's timing without the names of its fields, which would be two thirds of the file.

use std::fmt;

use bucketline_core::BucketTiming;
use serde::de::{Error, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Written as a list. A later release may append columns, so unlike a tuple it is read from a longer list too.
pub(super) struct Row(pub(super) BucketTiming);

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let BucketTiming {
            first_us,
            ready_us,
            start_us,
            met_us,
            end_us,
            bytes_sent,
            last_parameter,
            rows,
            strategy,
            error,
            norm,
        } = self.0;
        (first_us, ready_us, start_us, met_us, end_us, bytes_sent, last_parameter, rows, strategy, error, norm)
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Columns)
    }
}

struct Columns;

impl<'de> Visitor<'de> for Columns {
    type Value = Row;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a bucket's timing, as a list of at least 9 values")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Row, A::Error> {
        let timing = BucketTiming {
            first_us: column(&mut list, 0)?,
            ready_us: column(&mut list, 1)?,
            start_us: column(&mut list, 2)?,
            met_us: column(&mut list, 3)?,
            end_us: column(&mut list, 4)?,
            bytes_sent: column(&mut list, 5)?,
            last_parameter: column(&mut list, 6)?,
            rows: column(&mut list, 7)?,
            strategy: column(&mut list, 8)?,
            error: list.next_element()?.flatten(),
            norm: list.next_element()?.flatten(),
        };
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(Row(timing))
    }
}

fn column<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(list: &mut A, position: usize) -> Result<T, A::Error> {
    list.next_element()?.ok_or_else(|| Error::invalid_length(position, &Columns))
}
