use super::failure;
use super::options::{Attaching, RuleOptions};
use super::output::{Output, WARNING};
use anyhow::Result;
use hotfix::text::Plain;
use hotfix::{AttachOptions, Patch, Rules, launch};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

/// Start a program with patches in force before main
///
/// The program takes hotfix's place: it has the same pid, signals and exit status as without it. A built patch that is
/// for another build, as after an upgrade, is left out with a warning. If any other patch is refused, the program does
/// not start.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix run fix-total.so -- ./shop --port 8080
  ExecStart=/usr/local/bin/hotfix run /etc/shop/fix-total.so -- /usr/bin/shop")]
pub struct Arguments {
    /// The patches, in the order in which they apply
    #[arg(required = true, value_name = "PATCH")]
    patches: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    attaching: Attaching,
    #[command(flatten)]
    rules: RuleOptions,
}

pub fn run(Arguments { patches, command, attaching, rules }: Arguments, output: Output) -> Result<()> {
    let (rules, options) = (Rules::from(rules), AttachOptions::from(attaching));
    let patches: Vec<_> = patches.iter().map(|path| Patch::open(path, rules.clone())).collect::<Result<_>>()?;
    // Standard output is the program's, so a warning goes to standard error even under --json.
    let warn = |text: String| Output { json: false }.note(format_args!("{WARNING}warning:{WARNING:#} {}", Plain(text)));
    let fail = |error| failure::report(output, None, &error).unwrap_or(failure::Exit::Error) as u8;
    match launch::exec(Command::new(&command[0]).args(&command[1..]), &patches, &options, warn, fail)? {}
}
