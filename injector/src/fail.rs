//! Named fail points, at which a test can have this program killed.
//!
//! `HOTFIX_FAIL_POINT=NAME[:NTH][:hotfix|helper|both]` sends SIGKILL when the point is passed for
//! the NTH time (the first, by default) by one process. The name `*` stands for every point.
//! `HOTFIX_FAIL_POINT_LOG=FILE` appends the name of each point that is passed.

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

struct Setting {
    /// The process that read the setting. Any other that finds it in memory is a helper.
    command: Pid,
    trigger: Option<Trigger>,
    log: Option<File>,
}

struct Trigger {
    name: String,
    countdown: AtomicU64,
    kills_command: bool,
    kills_helper: bool,
}

static SETTING: LazyLock<Setting> = LazyLock::new(|| Setting {
    command: Pid::this(),
    trigger: std::env::var("HOTFIX_FAIL_POINT").ok().map(|text| {
        let has = |word| text.split(':').skip(1).any(|part| part == word);
        Trigger {
            name: text.split(':').next().unwrap_or_default().into(),
            countdown: text.split(':').find_map(|part| part.parse().ok()).unwrap_or(1).into(),
            kills_command: !has("helper"),
            kills_helper: has("helper") || has("both"),
        }
    }),
    log: std::env::var_os("HOTFIX_FAIL_POINT_LOG")
        .and_then(|path| File::options().create(true).append(true).open(path).ok()),
});

/// Must run before a helper is forked.
pub(crate) fn prepare() {
    LazyLock::force(&SETTING);
}

/// Marks an instant at which a test may kill the command, its tracing helper or both.
pub fn fail_point(name: &str) {
    let Setting { command, trigger, log } = &*SETTING;
    if let Some(mut log) = log.as_ref() {
        let _ = log.write_all(format!("{name}\n").as_bytes());
    }
    let Some(trigger) = trigger.as_ref().filter(|trigger| trigger.name == name || trigger.name == "*") else { return };
    if trigger.countdown.fetch_sub(1, Ordering::Relaxed) != 1 {
        return;
    }
    if trigger.kills_command && [Pid::this(), getppid()].contains(command) {
        let _ = kill(*command, Signal::SIGKILL);
        while getppid() == *command {
            std::thread::yield_now();
        }
    }
    if trigger.kills_helper {
        let _ = kill(Pid::this(), Signal::SIGKILL);
    }
}
