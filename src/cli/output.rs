//! Results on standard output, as text or JSON lines, and diagnostics on standard error.

use anstream::{AutoStream, ColorChoice, adapter::strip_str};
use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use serde::Serialize;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::LazyLock;

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// The reader has gone, as `head` does. A command returns this like any error, so that it cleans up; nothing is shown.
#[derive(Debug)]
pub struct ClosedPipe;

impl Output {
    /// Prints one result: `json` on one line under `--json`, else `text`, in which the caller has made anything
    /// untrusted `Plain`. Styles are dropped where colour is not wanted.
    pub fn result(self, json: impl Serialize, text: impl Display) -> Result<()> {
        write_stdout(self.render(json, text)?.as_bytes())
    }

    /// What [`Self::result`] would print.
    pub fn render(self, json: impl Serialize, text: impl Display) -> Result<String> {
        static COLOUR: LazyLock<ColorChoice> = LazyLock::new(|| AutoStream::choice(&io::stdout()));
        if self.json { json_line(json) } else { Ok(line(text, *COLOUR)) }
    }

    /// As [`Self::note`], for what a script needs to know too.
    pub fn diagnostic(self, json: impl Serialize, text: impl Display) {
        self.note(text);
        if let (true, Ok(line)) = (self.json, json_line(json)) {
            _ = io::stderr().write_all(line.as_bytes());
        }
    }

    /// Prints a line of JSON for each value.
    pub fn json_lines(self, values: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        write_stdout(values.into_iter().map(json_line).collect::<Result<String>>()?.as_bytes())
    }

    /// Prints a line for people, and nothing under `--json`.
    pub fn text(self, text: impl Display) -> Result<()> {
        if self.json {
            return Ok(());
        }
        write_stdout(line(text, AutoStream::choice(&io::stdout())).as_bytes())
    }

    /// Tells people something that is no result, on standard error.
    pub fn note(self, text: impl Display) {
        if !self.json {
            // There is nowhere left to report a failure to.
            _ = io::stderr().write_all(line(text, AutoStream::choice(&io::stderr())).as_bytes());
        }
    }
}

/// JSON itself escapes only the controls below the space, and a terminal obeys some others too.
fn json_line(value: impl Serialize) -> Result<String> {
    let mut line = String::new();
    for c in serde_json::to_string(&value)?.chars() {
        if c.is_control() { line += &format!("\\u{:04x}", u32::from(c)) } else { line.push(c) }
    }
    Ok(line + "\n")
}

/// Built whole, so that it takes one write.
fn line(text: impl Display, colour: ColorChoice) -> String {
    let line = format!("{text}\n");
    if colour == ColorChoice::Never { strip_str(&line).collect() } else { line }
}

pub fn write_stdout(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// "1 function", "2 functions".
pub fn count(number: usize, noun: &str) -> String {
    let ending = match number {
        1 => "",
        _ if noun.ends_with('s') || noun.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}
