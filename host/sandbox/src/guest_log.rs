//! Text from a guest: its log, and its errors.

use log::Level;

/// For each call to the guest.
const MAX_LINES: usize = 64;

const MAX_TEXT_BYTES: usize = 1024;

/// Makes a guest's text fit to show: one line of bounded length, with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
    let ellipsis = if kept.len() < text.len() { "…" } else { "" };
    kept.replace(char::is_control, " ") + ellipsis
}

/// What a guest logged during one call.
///
/// The lines wait until the call is over, because the logger may need a lock that the caller holds, such as Python's.
#[derive(Default)]
pub struct GuestLog {
    lines: Vec<(Level, String)>,
    dropped: usize,
}

impl GuestLog {
    /// Keeps a line, unless the cap is reached.
    pub fn push(&mut self, level: Level, message: &str) {
        if self.lines.len() < MAX_LINES {
            self.lines.push((level, printable(message)));
        } else {
            self.dropped += 1;
        }
    }

    /// Hands the lines to the `log` crate.
    pub fn forward(self, policy: &str) {
        for (level, line) in self.lines {
            log::log!(target: "bucketline::policy", level, "{policy}: {line}");
        }
        if self.dropped > 0 {
            log::warn!(target: "bucketline::policy", "{policy}: {} more lines were dropped", self.dropped);
        }
    }
}
