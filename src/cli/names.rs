//! The options that say where functions and variables are looked up.

use super::output::Output;
use super::target::Target;
use anyhow::Result;
use hotfix::probe::{Lookup, Sources};
use hotfix_injector::Process;
use std::path::PathBuf;

/// For every command that looks up functions or variables.
#[derive(clap::Args)]
#[command(next_help_heading = "Names")]
pub struct Names {
    /// Look only in the module whose file name starts with this [default: the program, else its libraries]
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
    /// The DWARF of that module is here
    #[arg(long, value_name = "FILE")]
    debug_file: Option<PathBuf>,
    #[command(flatten)]
    pub target: Target,
}

impl Names {
    pub fn in_process(&self, process: &Process) -> Result<Sources> {
        Sources::open(process, Lookup { module: self.module.clone(), debug_file: self.debug_file.clone() })
    }

    pub fn in_all(&self, output: Output) -> Result<Vec<Sources>> {
        let mut all = Vec::new();
        self.target.each(output, |process| self.in_process(process).map(|sources| all.push(sources)))?;
        Ok(all)
    }
}
