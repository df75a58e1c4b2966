//! What the user may ask of the analysis, and what it answers when it accepts a patch.

use crate::plan::Reason;
use crate::refusal::Place;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// Choices that affect the verdict. None of them overrides a changed layout or signature.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    /// Replace just these functions, if there are any.
    pub only: Vec<String>,
    /// Replace all but these.
    pub skip: Vec<String>,
    /// Accept a changed initial value, which has no effect.
    pub keep_values: bool,
    /// Accept old callers that only may have an old function built in.
    pub trust_callers: bool,
    /// Go on without DWARF.
    pub unchecked: bool,
    /// The module's DWARF is here.
    pub debug_file: Option<PathBuf>,
}

/// What an accepted patch does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The patch's name.
    pub patch: String,
    /// The file name of the module that it fixes.
    pub module: String,
    pub replaced: Vec<Replaced>,
    /// The functions and variables that it adds.
    pub added: Vec<String>,
    /// What else the user should know, in whole sentences.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replaced {
    pub name: String,
    pub reason: Reason,
    pub place: Option<Place>,
}
