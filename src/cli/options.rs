//! Groups of options that several commands flatten into their arguments.

use super::time;
use hotfix::{AttachOptions, Rules};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// For every command that judges a patch.
#[derive(clap::Args)]
#[command(next_help_heading = "Rules (none overrides a changed layout or signature)")]
pub struct RuleOptions {
    /// Replace just these functions; the rest count as old callers
    #[arg(long, value_name = "F,G", value_parser = names)]
    only: Vec<Names>,
    /// Replace all but these functions
    #[arg(long, value_name = "F,G", value_parser = names)]
    skip: Vec<Names>,
    /// Accept a changed initial value, which has no effect
    #[arg(long)]
    keep_values: bool,
    /// Accept old callers that only may have the old function built in
    #[arg(long)]
    trust_callers: bool,
    /// Go on without DWARF
    #[arg(long)]
    unchecked: bool,
    /// The target's DWARF is here
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
}

impl From<RuleOptions> for Rules {
    fn from(options: RuleOptions) -> Self {
        let RuleOptions { only, skip, keep_values, trust_callers, unchecked, debug_file } = options;
        Self { only: only.concat(), skip: skip.concat(), keep_values, trust_callers, unchecked, debug_file }
    }
}

/// For every command that switches code.
#[derive(clap::Args)]
#[command(next_help_heading = "Calls in progress")]
pub struct Waiting {
    /// How long to wait for them to return
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time::parse)]
    pub timeout: Duration,
    /// Do not wait: they go on in the code that they began in, and call into the other
    #[arg(long)]
    pub allow_active: bool,
}

/// For every command that attaches a patch.
#[derive(clap::Args)]
pub struct Attaching {
    /// Text for the patch's hotfix_on_attach hook
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    arg: Option<OsString>,
    #[command(flatten)]
    waiting: Waiting,
}

impl From<Attaching> for AttachOptions {
    fn from(Attaching { arg, waiting: Waiting { timeout, allow_active } }: Attaching) -> Self {
        Self { timeout, allow_active, arg, ..Self::default() }
    }
}

type Names = Vec<String>;

/// Splits at commas, but for those inside a C++ or Rust name such as `f(int, long)` or `Map<K, V>::get`.
fn names(list: &str) -> Result<Names, String> {
    let mut names = vec![String::new()];
    let mut depth = 0_usize;
    for c in list.chars() {
        let name = names.last_mut().expect("never empty");
        let is_operator = name.trim_end_matches(['<', '>', '=', '-']).ends_with("operator");
        match c {
            ',' if depth == 0 && !name.ends_with("operator") => {
                names.push(String::new());
                continue;
            }
            '<' if is_operator => {}
            '>' if is_operator || name.ends_with('-') => {}
            '(' | '[' | '{' | '<' => depth += 1,
            ')' | ']' | '}' | '>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        name.push(c);
    }
    let names: Names = names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect();
    // An empty `--only "$LIST"` would otherwise mean every function.
    if names.is_empty() { Err("name at least one function".into()) } else { Ok(names) }
}

#[cfg(test)]
mod tests {
    use super::names;

    #[test]
    fn splits_only_between_names() {
        let wanted =
            ["f", "g(int, long)", "Map<K, V>::get", "A::operator<<", "B::operator,", "h<fn() -> u8, u8>", "修"];
        assert_eq!(names(&wanted.join(", ")).unwrap(), wanted);
        assert!(names(" , ").is_err());
    }
}
