use super::follow::{self, Calls, stamp};
use super::names::Names;
use super::output::{HEADING, Output};
use anyhow::Result;
use hotfix::probe::{self, Backtrace, Callers, Frame, Moment, Sources, ThreadStack};
use hotfix::text::Plain;
use std::collections::HashMap;
use std::fmt;

/// How many different stacks are remembered, so as to print each only once.
const REMEMBERED: usize = 1000;

/// Print who calls a function, or with no function, where every thread is now
///
/// With no function nothing is put into the target: sleeping threads are read as they are, and the others stop for a
/// moment, one at a time.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix stack --match shop
  hotfix stack --match shop refund --when 'amount < 0' -n 1")]
pub struct Arguments {
    /// As in the source; outer scopes may be left out, and * and ? are wildcards
    #[arg(value_name = "FUNCTION")]
    functions: Vec<String>,
    /// The most stacks to print in a second; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 30, requires = "functions")]
    rate: u32,
    #[command(flatten)]
    calls: Calls,
    #[command(flatten)]
    names: Names,
}

#[derive(serde::Serialize)]
struct Called<'a> {
    #[serde(flatten)]
    moment: &'a Moment,
    #[serde(flatten)]
    backtrace: &'a Backtrace,
}

pub fn run(Arguments { functions, rate, calls, names }: Arguments, output: Output) -> Result<()> {
    if functions.is_empty() {
        let needs_function = calls.when.is_some() || calls.count.is_some() || calls.time.is_some();
        anyhow::ensure!(!needs_function, super::Usage("--when, --count and --for need a FUNCTION".into()));
        return names.target.each(output, |process| threads(&names.in_process(process)?, output));
    }
    let (all, mut seen) = (names.in_all(output)?, HashMap::new());
    let plan = |sources| Callers::plan(sources, &functions, calls.when.as_ref());
    follow::run((&all, rate), &calls, output, plan, |callers, session, batch| {
        batch.each_record(session, |batch, session, record| {
            let (moment, backtrace) = callers.backtrace(session, &record)?;
            let heading = format!("{} {HEADING}{}{HEADING:#}", stamp(&moment), Plain(&moment.function));
            let text = match seen.get(&backtrace) {
                Some(number) => format!("{heading}, as in stack {number}"),
                None if seen.len() == REMEMBERED => format!("{heading}{}", Frames(&backtrace)),
                None => {
                    seen.insert(backtrace.clone(), seen.len() + 1);
                    format!("{heading}, stack {}{}", seen.len(), Frames(&backtrace))
                }
            };
            batch.print(Called { moment: &moment, backtrace: &backtrace }, text).map(|()| true)
        })
    })
}

/// Threads that are at the same place are shown together.
fn threads(sources: &Sources, output: Output) -> Result<()> {
    let stacks = probe::thread_stacks(sources)?;
    if output.json {
        return output.json_lines(&stacks);
    }
    let (mut groups, mut places) = (Vec::<Vec<&ThreadStack>>::new(), HashMap::new());
    for stack in &stacks {
        let place = *places.entry(&stack.backtrace).or_insert(groups.len());
        groups.resize(groups.len().max(place + 1), Vec::new());
        groups[place].push(stack);
    }
    groups.iter().try_for_each(|group| {
        let mut names: Vec<_> = group.iter().take(4).map(|it| format!("{} ({})", it.tid, Plain(&it.thread))).collect();
        names.extend((group.len() > 4).then(|| format!("and {} more", group.len() - 4)));
        let noun = if group.len() == 1 { "thread" } else { "threads" };
        output.text(format_args!("{HEADING}{noun} {}{HEADING:#}{}\n", names.join(", "), Frames(&group[0].backtrace)))
    })
}

struct Frames<'a>(&'a Backtrace);

impl fmt::Display for Frames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Frame { address, function, module, place, inlined } in &self.0.frames {
            write!(
                f,
                "\n    {}{}",
                Plain(function.as_ref().unwrap_or(address)),
                if *inlined { " (inlined)" } else { "" }
            )?;
            match (place, module) {
                (Some(place), _) => write!(f, "  at {place}")?,
                (None, Some(module)) => write!(f, "  in {}", Plain(module))?,
                (None, None) => {}
            }
        }
        if self.0.complete { Ok(()) } else { write!(f, "\n    … the rest is not known") }
    }
}
