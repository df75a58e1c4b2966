//! Uses hotfix as a library: attaches a patch, runs a health check, and rolls the patch back if the check fails.
//!
//!     cargo run --example canary -- 1234 patch.so curl -f http://localhost:8080/health

use anyhow::{Result, bail};
use hotfix::{AttachOptions, Patch, Process, Refusal, Rules};
use std::path::Path;
use std::process::Command;

fn main() -> Result<()> {
    hotfix::keep_backtraces_out_of_errors();
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [pid, path, check, arguments @ ..] = &words[..] else { bail!("usage: canary PID PATCH COMMAND...") };
    let process = Process::open(pid.parse()?)?;
    let patch = Patch::open(Path::new(path), Rules::default())?;
    let options = AttachOptions::default();

    let (verdict, attached) = match patch.attach(&process, &options) {
        Ok(done) => done,
        Err(error) => {
            let refusal: Refusal = error.downcast()?;
            bail!("the patch breaks {} rules, and the process is untouched\n{refusal}", refusal.violations.len());
        }
    };
    println!("replaced {} functions; longest pause {:?}", verdict.replaced.len(), attached.longest_pause);

    if !Command::new(check).args(arguments).status().is_ok_and(|status| status.success()) {
        hotfix::detach(&process, Some(patch.name()), options.timeout, options.allow_active)?;
        bail!("the health check failed, so the patch was rolled back");
    }
    for patch in hotfix::status(&process)? {
        println!("{} is in force for {}", patch.name, patch.functions.join(", "));
    }
    Ok(())
}
