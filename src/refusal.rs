//! A refusal: every rule that a patch breaks, as a value. `Display` is for people, `Serialize` for JSON.

use crate::text::Plain;
use serde::{Deserialize, Serialize};
use std::fmt;

/// Travels inside an `anyhow::Error`; the command line turns it into exit 3.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// The patch's name.
    pub patch: String,
    pub violations: Vec<Violation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Signature,
    Layout,
    VariableType,
    InitialValue,
    ConstantInUse,
    OldCaller,
    Unreachable,
    NeverReturns,
    Constructor,
    ThreadLocal,
    Ambiguous,
    UnresolvedSymbol,
    NoChange,
    OtherProgram,
    NoDebugInfo,
    /// The patch has code or relocations that cannot be moved or proved right.
    Unsupported,
    /// The process is in a state in which the change cannot be made safely.
    Target,
    /// A process crashed with the patch while it was being rolled out.
    Quarantined,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Violation {
    pub rule: Rule,
    /// The function, variable or type at fault, as the source spells it.
    pub subject: String,
    /// Continues "refused: patch.so ...", as in "changes the layout of `struct order`".
    pub summary: String,
    pub place: Option<Place>,
    pub comparison: Option<Comparison>,
    /// How a replaced function reaches the subject, starting with that function.
    pub path: Vec<String>,
    /// What would go wrong, in whole sentences; may be empty.
    pub consequence: String,
    /// The way forward, in whole sentences.
    pub advice: String,
}

/// A line of source.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    pub line: u64,
}

/// Old and new, side by side.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    /// What the rows are keyed by, such as "offset" or "parameter".
    pub key: String,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub key: String,
    pub running: String,
    pub patch: String,
    /// Such as "added" or "moved from 8"; empty where the two agree.
    pub note: String,
}

impl Violation {
    pub fn new(rule: Rule, subject: impl Into<String>, summary: impl Into<String>) -> Self {
        Self {
            rule,
            subject: subject.into(),
            summary: summary.into(),
            place: None,
            comparison: None,
            path: Vec::new(),
            consequence: String::new(),
            advice: String::new(),
        }
    }

    pub fn at(self, place: Option<Place>) -> Self {
        Self { place, ..self }
    }

    pub fn because(self, consequence: impl Into<String>) -> Self {
        let consequence = consequence.into();
        Self { consequence, ..self }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        let advice = advice.into();
        Self { advice, ..self }
    }

    /// The error that refuses `patch` for this violation alone.
    pub fn refuse(self, patch: &str) -> anyhow::Error {
        anyhow::Error::new(Refusal { patch: patch.into(), violations: vec![self] })
    }
}

impl std::error::Error for Refusal {}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, violation) in self.violations.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}refused: {} {violation}", Plain(&self.patch))?;
        }
        Ok(())
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", Plain(&self.summary))?;
        if let Some(place) = &self.place {
            write!(f, " ({place})")?;
        }
        if let Some(comparison) = &self.comparison {
            write!(f, "\n\n{comparison}")?;
        }
        if self.path.len() > 1 {
            write!(f, "\n  Reached by: {}", Plain(self.path.join(" -> ")))?;
        }
        for sentences in [&self.consequence, &self.advice] {
            if !sentences.is_empty() {
                write!(f, "\n  {}", Plain(sentences))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", Plain(&self.file), self.line)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let heading = [self.key.as_str(), "running", "patch", ""];
        let rows = self.rows.iter().map(|row| [&*row.key, &row.running, &row.patch, &row.note]);
        let lines: Vec<_> =
            std::iter::once(heading).chain(rows).map(|cells| cells.map(|cell| Plain(cell).to_string())).collect();
        // Format widths stop at u16::MAX, and one huge name should not push every row aside.
        let [a, b, c] = [0, 1, 2].map(|column| {
            let widths = lines.iter().map(|cells| cells[column].chars().count());
            widths.max().unwrap_or(0).min(60)
        });
        for [key, running, patch, note] in &lines {
            let line = format!("    {key:a$}  {running:b$}   {patch:c$}   {note}");
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
