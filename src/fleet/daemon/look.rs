//! What the daemon learns of a process without stopping it.

use crate::live::{self, PatchStatus};
use anyhow::Result;
use goblin::elf::program_header::{PT_GNU_RELRO, PT_INTERP, PT_LOAD};
use hotfix_injector::{Listed, Mapping, Module, PAGE, Pid, Process};
use std::collections::HashSet;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// How long a loader may take, when we can see that it has not finished and when there is no telling.
const SLOW_LOAD: Duration = Duration::from_secs(10);
const UNSEEN_LOAD: Duration = Duration::from_millis(500);

pub struct Look {
    pub process: Process,
    pub command: Vec<u8>,
    /// Those of its build-ids that some record names, in hexadecimal.
    pub builds: Vec<String>,
    pub patches: Vec<PatchStatus>,
    /// How long to go on waiting for the loader; zero if it has finished.
    pub loading: Duration,
}

impl Look {
    /// None for a process that has none of `builds` and nothing of hotfix's.
    pub fn at(pid: Pid, builds: &HashSet<String>) -> Result<Option<Self>> {
        // One that a debugger holds is counted too, and reported when the attach fails.
        let process = Process::observe(pid)?;
        let mappings = process.mappings()?;
        let modules = process.modules_in(&mappings)?;
        let named = |module: &&Module| builds.contains(&hex::encode(&module.build_id));
        let builds: Vec<_> = modules.iter().filter(named).map(|module| hex::encode(&module.build_id)).collect();
        let patched = mappings.iter().any(|mapping| mapping.label().is_some());
        if builds.is_empty() && !patched || is_hotfix(pid) {
            return Ok(None);
        }
        let awaited = modules.iter().filter(|module| module.is_executable || named(module));
        Ok(Some(Self {
            command: Listed::read(pid).map(|listed| listed.command.into_vec()).unwrap_or_default(),
            builds,
            patches: if patched { live::status(&process)? } else { Vec::new() },
            loading: awaited.map(|module| loading(module, &mappings)).max().unwrap_or_default(),
            process,
        }))
    }
}

/// A patch for libc must not go into the daemon or its helpers.
fn is_hotfix(pid: Pid) -> bool {
    let program = |path: &str| std::fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    program(&format!("/proc/{pid}/exe")) == program("/proc/self/exe")
}

/// A loader maps a module's data last, relocates it, and then makes the `PT_GNU_RELRO` part read-only. Before that,
/// a patch would bind to empty slots, and the thread may have no thread pointer. musl's static start-up skips the step.
fn loading(module: &Module, mappings: &[Mapping]) -> Duration {
    let writable = |address| Mapping::holding(mappings, address).is_some_and(|mapping| mapping.protection.write);
    let relro = module.segment(PT_GNU_RELRO).map(|segment| module.range_of(segment));
    let Some(relro) = relro.filter(|relro| relro.start < relro.end.align_down(PAGE)) else { return UNSEEN_LOAD };
    let data = module.segments.iter().rfind(|segment| segment.p_type == PT_LOAD && segment.is_write());
    let data_end = data.map(|segment| module.range_of(segment).end).filter(|&end| end > relro.end);
    match data_end.is_none_or(|end| writable(end - 1)) && !writable(relro.start) {
        true => Duration::ZERO,
        false if module.is_executable && module.segment(PT_INTERP).is_none() => UNSEEN_LOAD,
        false => SLOW_LOAD,
    }
}
