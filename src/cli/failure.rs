//! How a command's errors are shown, and the exit status that each kind gets.

use super::output::{BAD, ClosedPipe, Output, WARNING};
use hotfix::live::{Busy, Unfinished};
use hotfix::refusal::Refusal;
use hotfix::text::Plain;
use serde::Serialize;
use serde_json::{Value, json};
use std::fmt::{self, Display};

/// In order of gravity: when processes fare differently, the gravest is the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Error = 1,
    Usage = 2,
    Refused = 3,
    Busy = 4,
    Unfinished = 5,
}

/// A mistake in the arguments that the parser could not see: exit 2. The text is shown as it is.
#[derive(Debug)]
pub struct Usage(pub String);

/// Ends a command whose failures have been shown already.
#[derive(Debug)]
pub struct Reported(pub Exit);

/// Shows `error`, of the process `pid` if it is about one. `None` means that it is no failure.
pub fn report(output: Output, pid: Option<i32>, error: &anyhow::Error) -> Option<Exit> {
    if error.is::<ClosedPipe>() {
        return None;
    }
    if let Some(&Reported(exit)) = error.downcast_ref() {
        return Some(exit);
    }
    let Description { exit, text, mut json } = describe(error);
    if let Some(pid) = pid {
        json["pid"] = pid.into();
    }
    json["result"] = json!(exit);
    json["exit"] = (exit as u8).into();
    output.note(highlight(exit, &text));
    if output.json {
        json["message"] = text.strip_prefix("error: ").unwrap_or(&text).into();
        // The exit status still tells, if this cannot be written.
        _ = output.json_lines([json]);
    }
    Some(exit)
}

struct Description {
    exit: Exit,
    text: String,
    json: Value,
}

fn describe(error: &anyhow::Error) -> Description {
    if let Some(refusal) = error.downcast_ref::<Refusal>() {
        Description { exit: Exit::Refused, text: refusal.to_string(), json: json!(refusal) }
    } else if let Some(busy) = error.downcast_ref::<Busy>() {
        Description { exit: Exit::Busy, text: busy.to_string(), json: json!(busy) }
    } else if let Some(unfinished) = error.downcast_ref::<Unfinished>() {
        Description { exit: Exit::Unfinished, text: unfinished.to_string(), json: json!(unfinished) }
    } else if let Some(Usage(text)) = error.downcast_ref() {
        Description { exit: Exit::Usage, text: format!("error: {text}"), json: json!({}) }
    } else {
        Description { exit: Exit::Error, text: format!("error: {}", Plain(format!("{error:#}"))), json: json!({}) }
    }
}

/// Colours the word that opens each paragraph, such as "refused:".
fn highlight(exit: Exit, text: &str) -> String {
    let style = if exit <= Exit::Refused { BAD } else { WARNING };
    let lines = text.lines().map(|line| match line.split_once(':') {
        Some((word, rest)) if !line.starts_with(' ') && word.len() < 24 => format!("{style}{word}:{style:#}{rest}"),
        _ => line.into(),
    });
    lines.collect::<Vec<_>>().join("\n")
}

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "exit {}", self.0 as u8)
    }
}

impl std::error::Error for Usage {}
impl std::error::Error for Reported {}
