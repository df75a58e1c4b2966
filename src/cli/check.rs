use super::failure::Usage;
use super::options::RuleOptions;
use super::output::{GOOD, Output};
use super::{progress, verdict};
use anyhow::{Result, bail};
use hotfix::text::Plain;
use hotfix::{Patch, Rules};
use std::path::{Path, PathBuf};

/// Give attach's verdict from files alone, for CI
///
/// It exits 0 if the patch is accepted, and 3 if it is refused. Given only a patch that `hotfix build` made, it
/// describes that patch.
#[derive(clap::Args)]
#[command(
    allow_missing_positional = true,
    after_help = "\
Examples:
  hotfix check release/shop build/shop
  hotfix check fix-total.so"
)]
pub struct Arguments {
    /// The executable or library as it runs
    old: Option<PathBuf>,
    /// The file that holds the fixed code
    patch: PathBuf,
    #[command(flatten)]
    rules: RuleOptions,
}

pub fn run(Arguments { old, patch, rules }: Arguments, output: Output) -> Result<()> {
    let rules = Rules::from(rules);
    let Some(old) = old else { return describe(&patch, rules, output) };
    let verdict = progress::during("checking the patch", || hotfix::check(&old, &patch, &rules))?;
    let (patch, module, details) = (Plain(&verdict.patch), Plain(&verdict.module), verdict::details(&verdict));
    let text = format_args!("{GOOD}accepted:{GOOD:#} {patch} can be attached to {module}{details}");
    output.result(verdict::json(&verdict, "accepted"), text)
}

fn describe(path: &Path, rules: Rules, output: Output) -> Result<()> {
    let patch = Patch::open(path, rules)?;
    let (Some(verdict), Some(build_id), Some(digest)) = (patch.built_verdict(), patch.build_id(), patch.digest())
    else {
        let path = Plain(path.display());
        bail!(Usage(format!("{path} is not a built patch, so name what it fixes too: hotfix check OLD {path}")));
    };
    let (build_id, digest) = (hex::encode(build_id), hex::encode(digest));
    let text = format!(
        "{} is a built patch for {}\n  build-id  {}\n  digest    {}{}",
        Plain(&verdict.patch),
        Plain(&verdict.module),
        if build_id.is_empty() { "none" } else { &build_id },
        &digest[..verdict::DIGEST_SHOWN],
        verdict::details(&verdict)
    );
    let mut json = verdict::json(&verdict, "described");
    json["build_id"] = build_id.into();
    json["digest"] = digest.into();
    output.result(json, text)
}
