use super::follow::{self, Calls, brief, stamp};
use super::names::Names;
use super::output::{HEADING, Output, count};
use anyhow::Result;
use hotfix::probe::{Trace, Traced, Tree};
use hotfix::text::Plain;
use std::fmt;

/// Print the tree of calls below a function, with the total and own time of each
///
/// It follows direct calls within the function's module. Time in inlined code, in other modules and behind function
/// pointers counts as the caller's own, unless --also names those functions.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix trace --match shop checkout -n 1
  hotfix trace --match shop checkout --when 'ns > 5ms' --depth 4 --also fsync")]
pub struct Arguments {
    /// As in the source; outer scopes may be left out, and * and ? are wildcards
    #[arg(required = true, value_name = "FUNCTION")]
    functions: Vec<String>,
    /// How many levels of calls to show
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=64))]
    depth: u8,
    /// Show calls of this function too; it may be repeated
    #[arg(long, value_name = "FUNCTION")]
    also: Vec<String>,
    /// The most trees to print in a second; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 100)]
    rate: u32,
    #[command(flatten)]
    calls: Calls,
    #[command(flatten)]
    names: Names,
}

pub fn run(Arguments { functions, depth, also, rate, calls, names }: Arguments, output: Output) -> Result<()> {
    let all = names.in_all(output)?;
    let plan = |sources| Trace::plan(sources, &functions, &also, depth.into(), calls.when.as_ref());
    follow::run((&all, rate), &calls, output, plan, |trace, session, batch| {
        batch.each_record(session, |batch, session, record| {
            let Some(traced) = trace.tree(session, record) else { return Ok(false) };
            batch.print(&traced, fmt::from_fn(|f| draw(f, &traced))).map(|()| true)
        })
    })
}

fn draw(f: &mut fmt::Formatter, Traced { moment, ns, own_ns, children, missing_calls }: &Traced) -> fmt::Result {
    writeln!(f, "{HEADING}   TOTAL      OWN  CALLS  {}{HEADING:#}", stamp(moment))?;
    writeln!(f, "{:>8} {:>8} {:>6}  {}", brief(*ns), brief(*own_ns), 1, Plain(&moment.function))?;
    draw_branches(f, children, "")?;
    match missing_calls {
        0 => Ok(()),
        &missing => writeln!(f, "{:26}and {} that could not be timed", "", count(missing as usize, "call")),
    }
}

fn draw_branches(f: &mut fmt::Formatter, trees: &[Tree], stems: &str) -> fmt::Result {
    for (index, Tree { function, calls, ns, own_ns, children }) in trees.iter().enumerate() {
        let (fork, stem) = if index + 1 == trees.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        writeln!(f, "{:>8} {:>8} {calls:>6}  {stems}{fork}{}", brief(*ns), brief(*own_ns), Plain(function))?;
        draw_branches(f, children, &format!("{stems}{stem}"))?;
    }
    Ok(())
}
