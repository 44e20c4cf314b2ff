//! Figures and names as a sentence gives them.

use bucketline_core::PlanRecord;

pub(super) fn duration(us: f64) -> String {
    match us {
        ..9950.0 => format!("{:.1} ms", us / 1e3),
        ..999_500.0 => format!("{:.0} ms", us / 1e3),
        ..9_950_000.0 => format!("{:.1} s", us / 1e6),
        _ => format!("{:.0} s", us / 1e6),
    }
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.min(1.0))
}

/// One that is at least 1.
pub(super) fn factor(factor: f64) -> String {
    match factor {
        ..9.95 => format!("{factor:.1}"),
        ..1e6 => format!("{factor:.0}"),
        _ => format!("{factor:.0e}"),
    }
}

pub(super) fn count_of(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}

/// "bucket 3 (layer4.conv2.weight and 5 more)"
pub(super) fn bucket(plan: &PlanRecord, number: usize) -> String {
    match plan.buckets.get(number).map_or(&[][..], |bucket| &bucket.parameters) {
        [] => format!("bucket {number}"),
        [only] => format!("bucket {number} ({only})"),
        [first, more @ ..] => format!("bucket {number} ({first} and {} more)", more.len()),
    }
}

/// For a sentence that starts with one of our own words, never a user's name.
pub(super) fn capitalised(mut sentence: String) -> String {
    if let Some(first) = sentence.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    sentence
}
