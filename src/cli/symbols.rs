use super::names::Names;
use super::output::{HEADING, Output};
use super::table::Table;
use anyhow::{Result, ensure};
use hotfix::probe::{self, Instruction, Listed};
use hotfix::text::Plain;
use regex::Regex;

/// List a process's functions, with their signatures, source lines and states
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix symbols --match shop 'cost|price'
  hotfix symbols --match shop --module libc '^malloc$'
  hotfix symbols --match shop '^cost$' --disassemble")]
pub struct Arguments {
    /// Only the functions in whose names this is found
    #[arg(value_name = "REGEX")]
    name: Option<Regex>,
    /// Show the code that is in force
    #[arg(long, requires = "name")]
    disassemble: bool,
    #[command(flatten)]
    names: Names,
}

pub fn run(Arguments { name, disassemble, names }: Arguments, output: Output) -> Result<()> {
    names.target.observed().each(output, |process| {
        let functions = probe::list(&names.in_process(process)?, name.as_ref(), disassemble)?;
        let wanted = name.as_ref().map_or("", Regex::as_str);
        ensure!(!functions.is_empty(), "process {} has no function that matches `{wanted}`", process.pid());
        if output.json {
            return output.json_lines(&functions);
        }
        if disassemble {
            return functions.iter().try_for_each(|function| output.text(listing(function)));
        }
        let mut table = Table::new(["STATE", "PLACE", "FUNCTION"]);
        functions.iter().for_each(|function| table.row([&state(function), &place(function), &signature(function)]));
        output.text(table)
    })
}

fn state(function: &Listed) -> String {
    let code = function.patch.as_ref().map_or("original".into(), |patch| format!("patched by {patch}"));
    code + if function.probed { ", probed" } else { "" }
}

fn place(function: &Listed) -> String {
    function.place.as_ref().map_or(function.module.clone(), ToString::to_string)
}

/// A clone is told from its function by its symbol.
fn signature(function: &Listed) -> String {
    let suffix = &function.symbol[hotfix::program::names::base(&function.symbol).len()..];
    let clone = hotfix::program::names::is_derived(&function.symbol).then(|| format!(" [{suffix}]"));
    function.signature.clone().unwrap_or(function.function.clone()) + &clone.unwrap_or_default()
}

fn listing(function: &Listed) -> String {
    let lines = function.code.iter().flatten().map(|Instruction { address, text, target }| {
        format!(
            "  {address}  {text}{}\n",
            target.as_ref().map(|name| format!("  ; {}", Plain(name))).unwrap_or_default()
        )
    });
    let heading = [signature(function), place(function), state(function)].map(Plain);
    format!("{HEADING}{}{HEADING:#}  {}, {}\n{}", heading[0], heading[1], heading[2], String::from_iter(lines))
}
