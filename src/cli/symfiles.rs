use super::output::{Output, count};
use super::target::Target;
use anyhow::Result;
use hotfix::symfiles::{self, GDB_SCRIPT};
use hotfix::text::Plain;
use serde_json::json;
use std::path::PathBuf;

/// Write the files that name patched frames in gdb and perf
///
/// They describe every patch that the process has loaded, so write them again after an attach. They also fit a core
/// dump or a profile of that process. It never stops the process.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix symfiles --pid 1234 syms
  gdb -p 1234 -x syms/hotfix.gdb
  perf report --symfs syms")]
pub struct Arguments {
    /// The folder to make
    folder: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub fn run(Arguments { target, folder }: Arguments, output: Output) -> Result<()> {
    let process = target.observed().one()?;
    let (pid, patches) = (process.pid(), symfiles::write(&process, &folder)?);
    let shown = Plain(folder.display());
    output.result(
        json!({"pid": pid, "folder": folder.to_string_lossy(), "patches": patches}),
        format_args!(
            "wrote the symbols of {}; use them with\n  gdb -p {pid} -x {shown}/{GDB_SCRIPT}\n  perf report --symfs {shown}",
            count(patches, "patch")
        ),
    )
}
