//! What `/proc` tells of one thread without waking it.

use crate::status::{Status, read_proc};
use crate::{Address, Pid, Process, Tid, ptrace};
use std::fs::File;
use std::os::unix::fs::FileExt;

/// A system call in progress.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Syscall {
    pub number: i64,
    pub arguments: [u64; 6],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activity {
    Gone,
    Running,
    /// Off the processor: in a system call, or else in a page fault or stopped.
    Asleep {
        syscall: Option<Syscall>,
        sp: Address,
        pc: Address,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub pid: Pid,
    pub tid: Tid,
}

impl Task {
    fn open(self, name: &str) -> Option<File> {
        File::open(format!("/proc/{}/task/{}/{name}", self.pid, self.tid)).ok()
    }

    fn line(self, name: &str) -> Option<String> {
        read_line(&self.open(name)?)
    }

    pub fn activity(self) -> Activity {
        let Some(line) = self.line("syscall") else {
            // Not knowing where a live thread is comes to the same as its running.
            return if self.state().is_some_and(|state| !"ZX".contains(state)) {
                Activity::Running
            } else {
                Activity::Gone
            };
        };
        let mut words = line.split_ascii_whitespace();
        let Some(number) = words.next().and_then(|word| word.parse().ok()) else { return Activity::Running };
        let values: Vec<_> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        match values[..] {
            [.., 0, 0] => Activity::Gone,
            [ref arguments @ .., sp, pc] => Activity::Asleep {
                syscall: arguments.try_into().ok().map(|arguments| Syscall { number, arguments }),
                sp: Address(sp),
                pc: Address(pc),
            },
            _ => Activity::Running,
        }
    }

    /// The letter that `ps` shows.
    pub fn state(self) -> Option<char> {
        self.line("stat")?.rsplit_once(") ")?.1.chars().next()
    }

    /// A count that grows whenever the thread gets a turn on a processor.
    pub fn turns(self) -> Option<u64> {
        self.turns_in(self.open("schedstat").as_ref())
    }

    /// The result of `work`, if the thread got no turn meanwhile.
    pub fn while_idle<T>(self, work: impl FnOnce() -> T) -> Option<T> {
        // Opening the file takes several times as long as reading it.
        let schedstat = self.open("schedstat");
        let (turns, result) = (self.turns_in(schedstat.as_ref()), work());
        (turns.is_some() && self.turns_in(schedstat.as_ref()) == turns).then_some(result)
    }

    fn turns_in(self, schedstat: Option<&File>) -> Option<u64> {
        let counted = schedstat.and_then(read_line).and_then(|line| line.split_ascii_whitespace().nth(2)?.parse().ok());
        // Kernels without CONFIG_SCHED_INFO count only the ends of turns, and only in a slower file.
        counted.filter(|&turns| turns > 0).or_else(|| {
            let status = Status::of(self.tid).ok().filter(|status| status.state() != 'R')?;
            Some(status.number::<u64>("voluntary_ctxt_switches") + status.number::<u64>("nonvoluntary_ctxt_switches"))
        })
    }
}

/// One `read` gets the whole of a file of one line.
fn read_line(file: &File) -> Option<String> {
    let mut line = [0; 256];
    let len = file.read_at(&mut line, 0).ok()?;
    Some(String::from_utf8_lossy(&line[..len]).into_owned())
}

impl Process {
    pub(crate) fn task(&self, tid: Tid) -> Task {
        Task { pid: self.pid(), tid }
    }

    /// A thread's thread pointer, found without stopping it. Only glibc gives it away.
    pub fn thread_pointer(&self, tid: Tid) -> Option<Address> {
        // glibc registers a field of `struct pthread` with the kernel as each thread starts.
        const ROBUST_HEAD: u64 = 0x2e0;
        let pointer = ptrace::robust_list(tid)? - ROBUST_HEAD;
        let header = self.read_array::<24>(pointer).ok()?;
        let own = pointer.0.to_le_bytes();
        (header[..8] == own && header[16..] == own).then_some(pointer)
    }

    /// The soft limit on the size of the files that it makes.
    pub(crate) fn file_size_limit(&self) -> Option<u64> {
        let limits = String::from_utf8(read_proc(format!("/proc/{}/limits", self.pid())).ok()?).ok()?;
        limits.split_once("Max file size")?.1.split_ascii_whitespace().next()?.parse().ok()
    }
}
