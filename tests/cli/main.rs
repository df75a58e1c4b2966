//! The command line as its users meet it.

#[path = "../common/mod.rs"]
mod common;

mod dev;
mod errors;
mod guides;
mod help;
mod output;
mod patches;
mod scripts;
mod selection;

use common::{Fixture, Target};
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Answers 0 with 11 at first; 21 under version 1, and 22 under version 2. Version 3 breaks a rule.
/// Asked a negative number, it forks a child, and answers when that many generations have been born.
const DIGITS: &str = r#"
#include <sys/prctl.h>
#include <unistd.h>

static struct digits { long tens;
#if FIX == 3
    long inserted;
#endif
    long ones; } digits = {.tens = 10, .ones = 1};

__attribute__((noipa)) long tens(struct digits *it) { return it->tens * (FIX ? 2 : 1); }
__attribute__((noipa)) long ones(struct digits *it) { return it->ones * (FIX == 2 ? 2 : 1); }

__attribute__((noipa)) static void descend(long generations)
{
    int born[2];
    char byte;
    if (pipe(born) || fork()) {
        close(born[1]);
        while (read(born[0], &byte, 1) > 0) {}
        close(born[0]);
        return;
    }
    do prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    while (--generations && !fork());
    close(born[1]);
    for (;;) pause();
}

long answer(long x)
{
    if (x < 0) descend(-x);
    return tens(&digits) + ones(&digits);
}
"#;

fn digits() -> Fixture {
    Fixture::c(DIGITS)
}

/// A word that no other process has on its command line.
fn marker() -> String {
    format!("marker{:016x}", fastrand::u64(..))
}

fn start_as(fixture: &Fixture, command_line: impl AsRef<OsStr>) -> Target {
    Target::spawn(Command::new(fixture.old()).arg0(command_line))
}

fn field<'a>(lines: &'a [serde_json::Value], name: &str) -> Vec<&'a serde_json::Value> {
    lines.iter().map(|line| &line[name]).collect()
}
