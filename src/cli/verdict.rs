//! What an accepted patch does: as indented lines to follow a headline, or as JSON.

use super::output::WARNING;
use hotfix::Verdict;
use hotfix::plan::Reason;
use hotfix::text::Plain;
use serde::Serialize;
use serde_json::{Value, json};

/// How many hexadecimal digits of a digest people see.
pub const DIGEST_SHOWN: usize = 16;

pub fn details(verdict: &Verdict) -> String {
    let replaced = verdict.replaced.iter().map(|function| {
        let place = function.place.as_ref().map(|place| format!(" ({place})")).unwrap_or_default();
        let why = match &function.reason {
            Reason::Code => String::new(),
            Reason::ExceptionTable => ", whose exception table changed".into(),
            Reason::Constant(constant) => format!(", which uses {}", Plain(constant)),
            Reason::Callee(callee) => format!(", which calls {}", Plain(callee)),
        };
        format!("\n  replaces  {}{place}{why}", Plain(&function.name))
    });
    let notes = verdict.notes.iter().map(|note| format!("\n  {WARNING}note:{WARNING:#} {}", Plain(note)));
    replaced.chain([names("adds", &verdict.added)]).chain(notes).collect()
}

pub fn names(verb: &str, names: &[String]) -> String {
    names.iter().map(|name| format!("\n  {verb:10}{}", Plain(name))).collect()
}

/// An object to which a command adds its own fields.
pub fn json(verdict: &Verdict, result: impl Serialize) -> Value {
    let mut json = json!(verdict);
    json["result"] = json!(result);
    json
}
