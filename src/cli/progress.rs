//! A line on the terminal that shows that long work goes on.

use hotfix::text::Plain;
use nix::sys::signal::SigSet;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

/// Most work is over before this, and shows nothing.
const QUIET: Duration = Duration::from_millis(300);
const TICK: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

/// Runs `work`, which prints nothing. If it is slow, a terminal shows `doing` and the time so far.
pub fn during<T>(doing: impl Display, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() || std::env::var_os("TERM").is_none_or(|name| name == "dumb") {
        return work();
    }
    // A line that wrapped could not be erased.
    let doing: String = Plain(doing).to_string().chars().take(60).collect();
    let (working, done) = channel::<()>();
    std::thread::scope(|scope| {
        // Work matters more than its progress, so a thread that cannot be had is no error.
        _ = std::thread::Builder::new().spawn_scoped(scope, move || spin(&doing, &done));
        let _working = working;
        work()
    })
}

fn spin(doing: &str, done: &Receiver<()>) {
    // Signals are for the thread that does the work.
    _ = SigSet::all().thread_block();
    let began = Instant::now();
    let still_going = |wait| done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    if !still_going(QUIET) {
        return;
    }
    for frame in "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏".chars().cycle() {
        draw(&format!("{ERASE_LINE}{frame} {doing} ({:.1} s)", began.elapsed().as_secs_f32()));
        if !still_going(TICK) {
            return draw(ERASE_LINE);
        }
    }
}

/// Takes no lock: the work may fork meanwhile, and the child would inherit it held.
fn draw(text: &str) {
    _ = nix::unistd::write(io::stderr(), text.as_bytes());
}
