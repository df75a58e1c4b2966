//! Puts a plan's probes into a process, and takes them out. All of this runs under the target's lock.

use super::plan::{Plan, REFUSED};
use super::resident::{Resident, map_session};
use crate::live::{self, ledger::Ledger};
use crate::plan::Original;
use crate::refusal::{Refusal, Rule, Violation};
use anyhow::Result;
use hotfix_agent::probe::board::{LANE_WORDS, OWNED_LANES, SESSIONS, Session, Settings, Site};
use hotfix_agent::probe::program::{Probe, role};
use hotfix_agent::probe::ticks;
use hotfix_injector::{Address, Process, Script, Stop, Tid, fail_point};
use serde::{Deserialize, Serialize};
use std::mem::offset_of;
use std::time::Duration;

/// How long a session goes on recording with no word from its reader.
pub const LEASE: Duration = Duration::from_secs(2);

const WITHOUT_PROBES: &str = "`hotfix get`, and `hotfix stack` with no function, need no probe.";

/// One command's place in a process.
#[derive(Serialize, Deserialize)]
pub struct Installed {
    pub resident: Resident,
    pub slot: usize,
    pub memory: Address,
    pub may_read: bool,
    pub tid_offset: u64,
    /// The index of each probe that is in place, and its function's entry.
    pub entries: Vec<(usize, Address)>,
    /// Why each of the others is not.
    pub left_out: Vec<Violation>,
}

pub fn install(
    live: &mut live::Session,
    plan: &Plan,
    originals: &[Result<Original, Violation>],
    owner: u64,
) -> Result<Installed> {
    let may_read = live.tracer.allows(libc::SYS_process_vm_readv, live.timeout)?;
    if plan.tests_pointers && !may_read {
        return Err(Violation::new(Rule::Target, "seccomp", "cannot filter by what lies behind a pointer")
            .because(
                "The process's seccomp filter might kill it for calling process_vm_readv, the one safe way to look.",
            )
            .advise("Filter by the arguments themselves, by `return` or by `ns`.")
            .refuse(REFUSED));
    }
    let tid_offset = tid_offset(live)?;
    check_counter(live)?;
    let (entries, left_out) = redirect(live, plan, originals)?;
    let program = plan.sources.program()?;
    let resident = Resident::load(live, &program.module)?;
    if plan.probes.iter().any(|planned| planned.is_timed()) {
        [program].into_iter().chain(plan.homes()).try_for_each(|source| resident.register(live, source))?;
    }
    let (slot, memory) = claim_slot(live, resident)?;
    let process = live.process();
    let settings = Settings::new(owner, plan.record_words, tid_offset, may_read);
    process.write(memory, settings.as_bytes())?;
    if plan.probes.iter().any(|planned| planned.probe.role == u64::from(role::ROOT)) {
        touch(process, memory, &settings)?;
    }
    process.write(resident.session(slot), &memory.0.to_le_bytes())?;
    let mut stubs = Vec::new();
    for &(index, entry) in &entries {
        let planned = &plan.probes[index];
        process.write(
            memory + (offset_of!(Session, probes) + index * size_of::<Probe>()) as u64,
            planned.probe.as_bytes(),
        )?;
        let (stub, site) = resident.site(live, &planned.function.source.module, entry)?;
        live.commit()?;
        process.write(probe_in(site, slot), &(index as u16 + 1).to_le_bytes())?;
        stubs.push((entry, Some(stub)));
    }
    fail_point("probes-written");
    live.intercept(stubs).inspect_err(|_| _ = vacate(live, resident, slot))?;
    // The session is armed by its reader, so one that has died meanwhile never records.
    process.write(lease_of(memory), &(ticks() + plan.clock.ticks_in(LEASE.as_nanos() as f64) as u64).to_le_bytes())?;
    Ok(Installed { resident, slot, memory, may_read, tid_offset, entries, left_out })
}

/// The first use of a page takes microseconds, which a tree would show as some function's own time.
fn touch(process: &Process, memory: Address, settings: &Settings) -> Result<()> {
    let calls = (offset_of!(Session, calls), (8 * settings.call_words * settings.call_capacity) as usize);
    let rings = (0..OWNED_LANES).map(|lane| (offset_of!(Session, buffers) + 8 * LANE_WORDS * lane, 16 << 10));
    rings.chain([calls]).try_for_each(|(offset, len)| process.write(memory + offset as u64, &vec![0; len]))
}

/// Removes a session's probes, unless another command has done so, and gives its memory back.
pub fn remove(live: &mut live::Session, installed: &Installed, owner: u64) -> Result<()> {
    if live.process().read_u64(owner_of(installed.memory))? == owner {
        vacate(live, installed.resident, installed.slot)?;
        map_session(live, Some(installed.memory))?;
    }
    Ok(())
}

/// The index and entry of each probe whose function can be redirected. It is a refusal if none that the user
/// named can.
#[expect(clippy::type_complexity, reason = "it has one caller")]
fn redirect(
    live: &mut live::Session,
    plan: &Plan,
    originals: &[Result<Original, Violation>],
) -> Result<(Vec<(usize, Address)>, Vec<Violation>)> {
    let (mut entries, mut violations) = (Vec::new(), Vec::new());
    for (index, (planned, original)) in plan.probes.iter().zip(originals).enumerate() {
        let outcome = match original {
            Ok(original) => redirect_one(live, &planned.function.source.module, original)?,
            Err(violation) => Err(violation.clone()),
        };
        outcome.map_or_else(|violation| violations.push(violation), |entry| entries.push((index, entry)));
    }
    if entries.iter().all(|&(index, _)| plan.probes[index].probe.role == u64::from(role::BRANCH)) {
        return Err(Refusal { patch: REFUSED.into(), violations }.into());
    }
    Ok((entries, violations))
}

fn redirect_one(
    live: &mut live::Session,
    module: &hotfix_injector::Module,
    original: &Original,
) -> Result<Result<Address, Violation>> {
    let (name, loops) = (&original.name, original.landings.contains(&original.body.start));
    Ok(match live.redirect(module, original)? {
        Ok(entry) if loops && !live.ledger().redirects[&entry].copies_all => Err(Violation::new(
            Rule::Unsupported,
            name,
            format!("cannot tell calls of `{name}` from turns of its loop"),
        )
        .because("The loop goes back to the function's first instruction.")
        .advise("Probe its callers instead.")),
        Ok(entry) => Ok(entry),
        Err(obstacle) if obstacle.rule == Rule::Unsupported => Err(obstacle.advise("Probe its callers instead.")),
        Err(obstacle) => Err(*obstacle),
    })
}

/// Clears away every session whose reader has died, and makes the first free one ready.
fn claim_slot(live: &mut live::Session, resident: Resident) -> Result<(usize, Address)> {
    let sessions = live.ledger().probing.sessions.clone();
    let mut free = Vec::new();
    for (slot, &memory) in sessions.iter().enumerate().take(SESSIONS) {
        if !is_leased(live.process(), memory)? {
            vacate(live, resident, slot)?;
            free.push((slot, memory));
        }
    }
    if let Some(&(slot, memory)) = free.first() {
        return Ok((slot, map_session(live, Some(memory))?));
    }
    if sessions.len() >= SESSIONS {
        let violation =
            Violation::new(Rule::Target, "probes", format!("would join {SESSIONS} commands that probe this process"));
        return Err(violation.advise("That is the limit; end one of them first.").refuse(REFUSED));
    }
    let memory = map_session(live, None)?;
    live.ledger_mut().probing.sessions.push(memory);
    live.commit()?;
    Ok((sessions.len(), memory))
}

/// Takes a session off every site, and restores the functions that no other session probes.
fn vacate(live: &mut live::Session, resident: Resident, slot: usize) -> Result<()> {
    let process = live.process();
    process.write(resident.armed(slot), &[0])?;
    let mut idle = Vec::new();
    for (entry, site) in sites(live.ledger()) {
        process.write(probe_in(site, slot), &[0; 2])?;
        if live.ledger().redirects[&entry].probe.is_some() && slots_at(process, site)?.next().is_none() {
            idle.push((entry, None));
        }
    }
    if idle.is_empty() { Ok(()) } else { live.intercept(idle) }
}

/// The entry and the [`Site`] of each function that has ever been probed.
pub fn sites(ledger: &Ledger) -> impl Iterator<Item = (Address, Address)> {
    ledger.redirects.iter().filter_map(|(&entry, redirect)| Some((entry, ledger.probing.sites.get(&redirect.route)?.1)))
}

/// The sessions that have a probe at `site`.
pub fn slots_at(process: &Process, site: Address) -> Result<impl Iterator<Item = usize>> {
    let probes = process.read_array::<{ 2 * SESSIONS }>(probe_in(site, 0))?;
    Ok((0..SESSIONS).filter(move |slot| probes[2 * slot..][..2] != [0; 2]))
}

pub fn is_leased(process: &Process, memory: Address) -> Result<bool> {
    Ok(process.read_u64(lease_of(memory))? > ticks())
}

fn probe_in(site: Address, slot: usize) -> Address {
    site + (offset_of!(Site, probes) + 2 * slot) as u64
}

pub fn lease_of(memory: Address) -> Address {
    memory + offset_of!(Session, lease) as u64
}

pub fn owner_of(memory: Address) -> Address {
    memory + offset_of!(Session, settings.owner) as u64
}

/// A process can have `rdtsc` raise SIGSEGV, as record-and-replay tools do.
fn check_counter(live: &live::Session) -> Result<()> {
    let mut script = Script::new();
    let mode = script.data(&[0; 4]);
    script.syscall(libc::SYS_prctl, &[libc::PR_GET_TSC.into(), mode]);
    if live.tracer.run(&script)?.data(mode).starts_with(&libc::PR_TSC_SIGSEGV.to_le_bytes()) {
        let violation =
            Violation::new(Rule::Target, "rdtsc", "needs the time-stamp counter, which the process has turned off");
        return Err(violation.advise(WITHOUT_PROBES).refuse(REFUSED));
    }
    Ok(())
}

/// Where, from its thread pointer, a thread's id is kept.
fn tid_offset(live: &live::Session) -> Result<u64> {
    /// Those of glibc, of musl, and of musl before 1.2.1.
    const OFFSETS: [u64; 3] = [0x2d0, 0x30, 0x38];
    let process = live.process();
    for tid in process.threads()?.into_iter().take(8) {
        let by_stopping = || match live.tracer.stop(tid, live.timeout) {
            Ok(Stop::Stopped(thread)) => Some(thread.thread_pointer()),
            _ => None,
        };
        let Some((pointer, own)) = process.thread_pointer(tid).or_else(by_stopping).zip(own_id(process, tid)) else {
            continue;
        };
        let holds_it = |&offset: &u64| process.read_array(pointer + offset).is_ok_and(|id| id == own.to_le_bytes());
        if let Some(offset) = OFFSETS.into_iter().find(holds_it) {
            return Ok(offset);
        }
    }
    Err(Violation::new(Rule::Target, "threads", "cannot tell the process's threads apart")
        .because("They were made neither by glibc nor by musl.")
        .advise(WITHOUT_PROBES)
        .refuse(REFUSED))
}

/// A thread's id in its own pid namespace.
pub fn own_id(process: &Process, tid: Tid) -> Option<Tid> {
    let status = std::fs::read(format!("/proc/{}/task/{tid}/status", process.pid())).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().last()?.parse().ok()
}
