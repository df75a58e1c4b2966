//! The `hotfix` command.

#![forbid(unsafe_code)]

mod cli;

fn main() -> std::process::ExitCode {
    hotfix::keep_backtraces_out_of_errors();
    cli::main()
}
