//! Whether a process can be traced, and if not, why.

use crate::status::{Status, live_thread};
use crate::{Denial, Error, Pid, Process, Tid};
use goblin::elf::header;
use nix::unistd::{Uid, User, geteuid};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

/// What the tracing helper calls itself, so that other commands know to wait for it.
pub(crate) const HELPER_NAME: &std::ffi::CStr = c"hotfix-helper";

/// The process, and the error to give if it is to be stopped while another tracer has it.
pub(crate) fn open(pid: Pid, status: Status) -> Result<(Process, Option<Error>), Error> {
    let leader = status.number("Tgid");
    if leader != pid {
        return Err(Error::Thread { tid: pid, pid: leader });
    }
    if status.is_kernel_thread() {
        return Err(Error::KernelThread(pid));
    }
    let mut thread = if status.has_memory() { Some((pid, status)) } else { live_thread(pid) };
    while let Some((tid, status)) = thread {
        // The kernel puts this to the same test as `PTRACE_SEIZE`, Yama included, but disturbs nothing.
        match File::options().read(true).write(true).open(format!("/proc/{tid}/mem")) {
            Ok(memory) => {
                check_architecture(pid, tid)?;
                return Ok((Process::new(pid, memory), foreign_tracer(pid, &status)));
            }
            Err(_) if Status::of(tid).is_ok_and(|status| status.has_memory()) => {
                return Err(denied(pid, tid, &status));
            }
            Err(_) => thread = live_thread(pid),
        }
    }
    Err(Error::Zombie(pid))
}

/// The error for a thread that something other than a hotfix helper traces.
pub(crate) fn foreign_tracer(pid: Pid, status: &Status) -> Option<Error> {
    let tracer = Some(status.number("TracerPid")).filter(|&tracer| tracer != 0)?;
    let name = Status::of(tracer).ok()?.name().to_owned();
    (name.as_bytes() != HELPER_NAME.to_bytes()).then_some(Error::Traced { pid, tracer, name })
}

pub(crate) fn denied(pid: Pid, tid: Tid, status: &Status) -> Error {
    let me = geteuid();
    let other = (0..3).filter_map(|index| status.nth("Uid", index)).map(Uid::from_raw).find(|&uid| uid != me);
    // The files of a process that is not dumpable pass to root.
    let owner = fs::metadata(format!("/proc/{tid}/mem")).map(|file| file.uid());
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok().and_then(|text| text.trim().parse().ok());
    let cause = match (other, scope) {
        (_, Some(3)) => Denial::Yama(3),
        (Some(uid), _) if !me.is_root() => Denial::OtherUser(user_name(uid)),
        _ if !me.is_root() && owner.is_ok_and(|owner| owner != me.as_raw()) => Denial::NotDumpable,
        (_, Some(scope @ 1..)) if !me.is_root() => Denial::Yama(scope),
        _ => Denial::Policy,
    };
    Error::Denied { pid, cause }
}

fn user_name(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid {uid}"), |user| user.name)
}

fn check_architecture(pid: Pid, tid: Tid) -> Result<(), Error> {
    let read_header = || -> io::Result<_> {
        let mut start = [0; 20];
        File::open(format!("/proc/{tid}/exe"))?.read_exact(&mut start)?;
        Ok(start)
    };
    // A program that may be run but not read shows no x86-64 module later, which is error enough.
    let Ok(start) = read_header() else { return Ok(()) };
    match (start[header::EI_CLASS], u16::from_le_bytes([start[18], start[19]])) {
        (header::ELFCLASS64, header::EM_X86_64) => Ok(()),
        (class, machine) => {
            let machine = header::machine_to_str(machine).into();
            Err(Error::Architecture { pid, bits: class.saturating_mul(32), machine })
        }
    }
}
