//! Terminals, pipes and full disks.

use crate::common::{Fixture, Outcome, hotfix, hotfix_path};
use crate::digits;
use std::fs::File;
use std::process::Command;

/// Runs a shell command, in which hotfix is `$HOTFIX`, with a terminal for its output.
fn on_terminal(command: &str) -> Outcome {
    let mut script = Command::new("script");
    script.args(["-qec", command, "/dev/null"]).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    Outcome::of(script.env("TERM", "xterm").env("HOTFIX", hotfix_path()))
}

#[test]
fn colour_is_only_for_terminals_that_want_it() {
    let error = "$HOTFIX status --pid 5000000";
    on_terminal(error).exits(1).says("\x1b[31merror:");
    for command in [format!("NO_COLOR=1 {error}"), format!("TERM=dumb {error}"), format!("{error} 2>&1 | cat")] {
        let outcome = on_terminal(&command).says("error: no such process");
        assert!(!outcome.said().contains('\x1b'), "{outcome:?}");
    }
}

#[test]
fn long_work_shows_progress_only_on_a_terminal() {
    let fixture = Fixture::c(
        "#include <unistd.h>
        __attribute__((noipa)) long held(long x) { write(1, \"in\\n\", 3); sleep(x); return FIX; }
        long answer(long x) { return held(x) + 1; }",
    );
    let mut target = fixture.start();
    assert_eq!(target.ask(1000), "in");
    let attach = format!("$HOTFIX attach --timeout '1.5 s' --pid {} {}", target.pid(), fixture.patch(1).display());
    on_terminal(&attach).exits(4).says("attaching patch.so to process").says("\x1b[K").says("held");
    let piped = on_terminal(&format!("{attach} 2>&1 | cat")).says("busy:");
    assert!(!piped.said().contains("attaching"), "{piped:?}");
}

#[test]
fn a_closed_pipe_is_quiet_and_cuts_no_work_short() {
    let fixture = digits();
    let mut targets = [fixture.start(), fixture.start()];
    let attach = hotfix("attach").on(&targets[0]).on(&targets[1]).arg(fixture.patch(1));
    let list = |words| hotfix(words).arg(fixture.old());
    for mut command in [attach, list("list"), list("list --json"), hotfix("generate bash"), hotfix("--help")] {
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(Outcome::of(command.0.stdout(closed)).ok().stderr, "");
    }
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["21", "21"]);
}

#[test]
fn a_full_disk_is_an_error() {
    Outcome::of(hotfix("generate header").0.stdout(File::create("/dev/full").unwrap())).exits(1).says("No space left");
}
