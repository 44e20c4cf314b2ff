//! What a guest writes, made safe to show and bounded in size.

use std::mem;

use bucketline_core::{LogLevel, LogLine};

/// Kept until they are taken.
const MAX_LINES: usize = 64;

const MAX_TEXT_BYTES: usize = 1024;

/// Makes a guest's text fit to show: one line of bounded length, with nothing that a terminal would act on.
pub fn printable(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
    let ellipsis = if kept.len() < text.len() { "…" } else { "" };
    kept.replace(char::is_control, " ") + ellipsis
}

/// Where a guest prints.
#[derive(Clone, Copy)]
pub enum Stream {
    /// Its lines count as information.
    Stdout,
    /// Its lines count as warnings.
    Stderr,
}

/// What a guest has logged and printed.
#[derive(Default)]
pub struct GuestLog {
    lines: Vec<LogLine>,
    dropped: usize,
    /// The line that each stream has begun.
    unfinished: [Vec<u8>; 2],
    /// Kept apart from the lines, whose cap must not cost a fault its explanation.
    last_error: Option<String>,
}

impl GuestLog {
    /// Keeps a line, unless the cap is reached.
    pub fn push(&mut self, level: LogLevel, message: &str) {
        if level == LogLevel::Error {
            self.last_error = Some(printable(message));
        }
        if self.lines.len() < MAX_LINES {
            self.lines.push(LogLine { level, text: printable(message) });
        } else {
            self.dropped += 1;
        }
    }

    /// Takes bytes from a stream, which may start or end within a line.
    pub fn print(&mut self, stream: Stream, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.unfinished[stream as usize];
            // A character more than is shown, so that the cut is marked.
            line.extend(piece.iter().take((MAX_TEXT_BYTES + 4).saturating_sub(line.len())));
            if piece.ends_with(b"\n") {
                self.finish_line(stream);
            }
        }
    }

    /// Finishes what the call left unfinished, and returns the last error that it logged.
    pub fn end_call(&mut self) -> Option<String> {
        self.finish_line(Stream::Stdout);
        self.finish_line(Stream::Stderr);
        self.last_error.take()
    }

    /// The lines so far, and one that counts those beyond the cap.
    pub fn take(&mut self) -> Vec<LogLine> {
        let dropped = mem::take(&mut self.dropped);
        if dropped > 0 {
            self.lines.push(LogLine { level: LogLevel::Warn, text: format!("{dropped} more lines were dropped") });
        }
        mem::take(&mut self.lines)
    }

    fn finish_line(&mut self, stream: Stream) {
        let line = mem::take(&mut self.unfinished[stream as usize]);
        let level = match stream {
            Stream::Stdout => LogLevel::Info,
            Stream::Stderr => LogLevel::Warn,
        };
        match String::from_utf8_lossy(&line).trim_end() {
            "" => {}
            text => self.push(level, text),
        }
    }
}
