//! The command line. Each command has a file with its `Arguments`, whose doc comment is its help, and a `run` that
//! calls the library and prints.

mod attach;
mod build;
mod check;
mod daemon;
mod deploy;
mod detach;
mod dev;
mod failure;
mod fleet;
mod follow;
mod generate;
mod get;
mod interrupts;
mod list;
mod monitor;
mod names;
mod options;
mod output;
mod progress;
mod run;
mod stack;
mod status;
mod symbols;
mod symfiles;
mod table;
mod target;
mod time;
mod top;
mod trace;
mod undeploy;
mod verdict;
mod watch;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches};
use failure::Usage;
use output::Output;
use std::process::ExitCode;

/// Fix a running Linux x86-64 process without a restart
#[derive(clap::Parser)]
#[command(version, after_help = OVERVIEW, arg_required_else_help = true, max_term_width = 120)]
struct Hotfix {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object per line, failures included
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

const OVERVIEW: &str = "\
Example:
  cc -g -O2 -shared -fPIC shop.c -o patch.so
  hotfix attach --match shop patch.so
  hotfix detach

Exit status:
  0  done, or already so
  1  error: no such process, no permission, unreadable file
  2  usage, or an ambiguous target
  3  refused: the patch breaks a rule; the target is untouched
  4  busy: a thread stayed in a replaced function; no new code ran
  5  switched, unfinished: new calls run new code, but a thread is still in an old call";

macro_rules! commands {
    ($($name:ident($file:ident),)*) => {
        // Only the command that runs gets its options built, which keeps start-up short.
        #[derive(clap::Subcommand)]
        #[command(defer = true)]
        enum Command {
            $($name($file::Arguments),)*
        }

        impl Command {
            fn run(self, output: Output) -> anyhow::Result<()> {
                match self {
                    $(Self::$name(arguments) => $file::run(arguments, output),)*
                }
            }
        }
    };
}

commands! {
    List(list),
    Attach(attach),
    Detach(detach),
    Status(status),
    Check(check),
    Build(build),
    Dev(dev),
    Watch(watch),
    Trace(trace),
    Stack(stack),
    Monitor(monitor),
    Get(get),
    Symbols(symbols),
    Top(top),
    Symfiles(symfiles),
    Run(run),
    Deploy(deploy),
    Undeploy(undeploy),
    Daemon(daemon),
    Fleet(fleet),
    Generate(generate),
}

pub fn main() -> ExitCode {
    let (output, outcome) = match parse() {
        Ok(Hotfix { command, json }) => (Output { json }, command.run(Output { json })),
        Err(error) if error.use_stderr() && wants_json() => {
            let text = error.to_string();
            (Output { json: true }, Err(Usage(text.trim_start_matches("error: ").trim_end().into()).into()))
        }
        Err(error) => error.exit(),
    };
    let exit = outcome.err().and_then(|error| failure::report(output, None, &error));
    exit.map_or(ExitCode::SUCCESS, |exit| ExitCode::from(exit as u8))
}

/// The whole tree of commands, with all their help.
fn described() -> clap::Command {
    let mut command = Hotfix::command();
    command.build();
    command
}

fn parse() -> Result<Hotfix, clap::Error> {
    // Help and usage errors speak of commands that the first, lazy, attempt has not built.
    let matches = Hotfix::command().try_get_matches().or_else(|_| described().try_get_matches());
    Hotfix::from_arg_matches_mut(&mut matches.map_err(suggest_pid)?)
}

/// Other tools take a bare pid, as in `hotfix attach 1234 patch.so`.
fn suggest_pid(mut error: clap::Error) -> clap::Error {
    let first = std::env::args_os().nth(2).and_then(|word| word.to_str()?.parse::<u32>().ok());
    if let (ErrorKind::UnknownArgument, Some(pid)) = (error.kind(), first) {
        let tip = format!("to name a process, use '--pid {pid}'");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// For arguments that do not parse.
fn wants_json() -> bool {
    std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json")
}
