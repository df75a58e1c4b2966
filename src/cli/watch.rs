use super::follow::{self, Calls, brief, stamp};
use super::get::path;
use super::names::Names;
use super::output::{HEADING, Output};
use anyhow::Result;
use hotfix::probe::{Call, Limits, Path, Watch, Watching};
use hotfix::program::names::without_parameters;
use hotfix::text::Plain;

/// Print each call of a function, with its arguments, its result and its duration
///
/// Values are copied inside the target as the call is made, and shown by their types. The target never waits for
/// hotfix: calls beyond the rate are counted and left out.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix watch --match shop cost
  hotfix watch --match shop cost --when 'order.price > 100 && return < 0' -n 5
  hotfix watch --match shop 'Cart::*' --when 'ns > 5ms' --show this.owner.name")]
pub struct Arguments {
    /// As in the source; outer scopes may be left out, and * and ? are wildcards
    #[arg(required = true, value_name = "FUNCTION")]
    functions: Vec<String>,
    /// Show this part of an argument or of `return`, instead of every argument; it may be repeated
    #[arg(long, value_name = "PATH", value_delimiter = ',', value_parser = path)]
    show: Vec<Path>,
    /// How many pointers to follow in a row
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(..=8))]
    depth: u32,
    /// The most bytes of a string to show; a list gets an eighth as many elements
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u64).range(1..=4000))]
    length: u64,
    /// Print each call as it begins, for one that hangs or crashes
    #[arg(long)]
    entry: bool,
    /// The most calls to print in a second; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 1000)]
    rate: u32,
    #[command(flatten)]
    calls: Calls,
    #[command(flatten)]
    names: Names,
}

pub fn run(arguments: Arguments, output: Output) -> Result<()> {
    let Arguments { functions, show, depth, length, entry, rate, calls, names } = arguments;
    let watching = Watching { when: calls.when.clone(), show, limits: Limits { depth, length }, at_entry: entry };
    let all = names.in_all(output)?;
    let plan = |sources| Watch::plan(sources, &functions, watching.clone());
    follow::run((&all, rate), &calls, output, plan, |watch, session, batch| {
        batch.each_record(session, |batch, session, record| {
            let call = watch.call(session, &record)?;
            batch.print(&call, std::fmt::from_fn(|f| line(f, &call))).map(|()| true)
        })
    })
}

fn line(f: &mut std::fmt::Formatter, Call { moment, args, result, ns, unwound }: &Call) -> std::fmt::Result {
    write!(f, "{} {HEADING}{}{HEADING:#}({args})", stamp(moment), Plain(without_parameters(&moment.function)))?;
    result.iter().try_for_each(|result| write!(f, " = {result}"))?;
    ns.iter().try_for_each(|&ns| write!(f, "  {}", brief(ns)))?;
    if *unwound { write!(f, "  left by an exception or longjmp") } else { Ok(()) }
}
