//! The `hotfix` command.

mod cli;

use std::env;

fn main() -> std::process::ExitCode {
    keep_backtraces_out_of_errors();
    cli::main()
}

/// With RUST_BACKTRACE set, making an error takes a global lock. A tracing helper that was forked while
/// another thread held it would hang, perhaps with a thread of the target stopped.
fn keep_backtraces_out_of_errors() {
    const SETTING: &str = "RUST_LIB_BACKTRACE";
    if env::var_os(SETTING).is_none() {
        // SAFETY: there is no other thread yet. The setting is read once, so `hotfix run` need not pass it on.
        unsafe {
            env::set_var(SETTING, "0");
            drop(std::backtrace::Backtrace::capture());
            env::remove_var(SETTING);
        }
    }
}
