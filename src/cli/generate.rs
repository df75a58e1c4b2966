use super::failure::Usage;
use super::output::{Output, write_stdout};
use anyhow::{Context, Result, bail};
use clap::CommandFactory;
use clap_complete::Shell;
use std::path::{Path, PathBuf};

/// Write shell completions, man pages, the hooks' C header, or the command reference
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix generate bash > ~/.local/share/bash-completion/completions/hotfix
  hotfix generate man ~/.local/share/man/man1
  hotfix generate header > hotfix.h")]
pub struct Arguments {
    /// What to write
    what: What,
    /// Where the man pages go; all else goes to standard output
    #[arg(required_if_eq("what", "man"))]
    folder: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum What {
    Bash,
    Zsh,
    Fish,
    Man,
    Header,
    Reference,
}

pub fn run(Arguments { what, folder }: Arguments, _: Output) -> Result<()> {
    match (what, folder) {
        (What::Man, Some(folder)) => {
            man_pages(&folder).with_context(|| format!("cannot write to {}", folder.display()))
        }
        (What::Man, None) | (_, Some(_)) => bail!(Usage("only man pages go to a folder".into())),
        (What::Bash, None) => completions(Shell::Bash),
        (What::Zsh, None) => completions(Shell::Zsh),
        (What::Fish, None) => completions(Shell::Fish),
        (What::Header, None) => write_stdout(include_bytes!("../hotfix.h")),
        (What::Reference, None) => write_stdout(reference().as_bytes()),
    }
}

fn man_pages(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    clap_mangen::generate_to(super::Hotfix::command(), folder)
}

fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::described(), "hotfix", &mut script);
    write_stdout(&script)
}

/// Every command's help as one page of Markdown.
fn reference() -> String {
    // The page must not depend on the terminal in which it is made.
    let mut hotfix = super::Hotfix::command().term_width(120);
    hotfix.build();
    let mut page =
        String::from("# Commands\n\n`hotfix generate reference` writes this page from each command's help.\n");
    page += &format!("\n```text\n{}```\n", hotfix.render_help());
    for command in hotfix.get_subcommands_mut().filter(|command| command.get_name() != "help") {
        let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
        let help = command.clone().help_template("{usage-heading} {usage}\n\n{all-args}{after-help}").render_help();
        page += &format!("\n## {}\n\n{about}\n\n```text\n{help}```\n", command.get_name());
    }
    page
}
