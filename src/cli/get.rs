use super::names::Names;
use super::output::{HEADING, Output};
use anyhow::Result;
use hotfix::probe::{self, Limits, Path, Sources};
use hotfix::text::Plain;

/// Print a variable's current value, by its type
///
/// It is read from outside while the process runs, so the parts of a value that is changing may be from different
/// moments.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix get --match shop orders_served
  hotfix get --match shop 'config.limits[2].name'
  hotfix get --match shop first_order --depth 3")]
pub struct Arguments {
    /// A global or a static, or a path from one; str(PATH) reads any pointer as a C string
    #[arg(required = true, value_name = "VARIABLE", value_parser = path)]
    variables: Vec<Path>,
    /// How many pointers to follow in a row
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(..=8))]
    depth: u32,
    /// The most bytes of a string to show; a list gets an eighth as many elements
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    length: u64,
    #[command(flatten)]
    names: Names,
}

pub fn run(Arguments { variables, depth, length, names }: Arguments, output: Output) -> Result<()> {
    names.target.observed().each(output, |process| {
        let sources = names.in_process(process)?;
        variables.iter().try_for_each(|path| print(&sources, path, Limits { depth, length }, output))
    })
}

fn print(sources: &Sources, path: &Path, limits: Limits, output: Output) -> Result<()> {
    /// A value that is longer gets a line for each field.
    const LONGEST: usize = 100;
    let found = probe::get(sources, path, limits)?;
    found.iter().try_for_each(|variable| {
        let (name, line) = (Plain(&variable.name), variable.value.to_string());
        let value = if line.len() > LONGEST { format!("{:#}", variable.value) } else { line };
        let place = variable.place.as_ref().filter(|_| found.len() > 1).map(|place| format!(" ({place})"));
        output.result(variable, format_args!("{HEADING}{name}{HEADING:#}{} = {value}", place.unwrap_or_default()))
    })
}

/// A `value_parser`.
pub fn path(text: &str) -> Result<Path, String> {
    text.parse().map_err(|error| format!("{error:#}"))
}
