//! What the kernel says of processes: that one may have new code, and how one ended.
//!
//! No one interface does it all. `perf_event_open` sees libraries being loaded and works in any pid namespace, but
//! needs privilege and gives no exit status. A pidfd gives that since Linux 6.15. The process connector gives it on
//! any kernel, with forks and execs, but only outside containers.

mod connector;
mod perf;

use crate::Pid;
use crate::descriptor::open_process;
use anyhow::{Context, Result};
use connector::Connector;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use perf::Ring;
use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It began a program or loaded a library, whose build-id the kernel may have told.
    Loaded {
        pid: Pid,
        build_id: Option<Vec<u8>>,
    },
    Forked {
        parent: Pid,
        child: Pid,
    },
    /// Only for processes that are followed.
    Ended {
        pid: Pid,
        status: Option<ExitStatus>,
    },
    /// Some events were dropped.
    Lost,
}

/// Which new code the events tell of. Scans find the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    Nothing,
    Programs,
    ProgramsAndLibraries,
}

pub struct Events {
    shared: Arc<Shared>,
    pub coverage: Coverage,
}

struct Shared {
    epoll: Epoll,
    followed: Mutex<HashMap<Pid, Followed>>,
}

struct Followed {
    pidfd: OwnedFd,
    /// As the connector gave it.
    status: Option<ExitStatus>,
}

/// The end at which events arrive. It is meant for a thread of its own.
pub struct Listener {
    shared: Arc<Shared>,
    rings: Vec<Ring>,
    connector: Option<Connector>,
}

/// The epoll token of the rings and the connector. That of a pidfd is its pid.
const SOURCE: u64 = 0;

impl Events {
    pub fn open() -> Result<(Self, Listener)> {
        let rings = Ring::open_all().unwrap_or_default();
        let pidfds_tell = procfs::KernelVersion::current()? >= procfs::KernelVersion::new(6, 15, 0);
        // It reports every thread of the machine, so it is left alone where it would add nothing.
        let connector = (rings.is_empty() || !pidfds_tell).then(Connector::open).and_then(Result::ok);
        Self::listen(rings, connector)
    }

    fn listen(rings: Vec<Ring>, connector: Option<Connector>) -> Result<(Self, Listener)> {
        open_process(std::process::id() as Pid).context("the daemon needs pidfd_open, of Linux 5.3 or later")?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in rings.iter().map(Ring::as_fd).chain(connector.iter().map(Connector::as_fd)) {
            epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, SOURCE))?;
        }
        let coverage = match (&rings[..], &connector) {
            ([], None) => Coverage::Nothing,
            ([], Some(_)) => Coverage::Programs,
            _ => Coverage::ProgramsAndLibraries,
        };
        let shared = Arc::new(Shared { epoll, followed: Mutex::default() });
        Ok((Self { shared: shared.clone(), coverage }, Listener { shared, rings, connector }))
    }

    /// Asks for an [`Event::Ended`].
    pub fn follow(&self, pid: Pid) -> nix::Result<()> {
        let (pidfd, mut followed) = (open_process(pid)?, self.shared.followed.lock().unwrap());
        self.shared.epoll.add(&pidfd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, pid as u64))?;
        followed.insert(pid, Followed { pidfd, status: None });
        Ok(())
    }

    pub fn unfollow(&self, pid: Pid) {
        self.shared.followed.lock().unwrap().remove(&pid);
    }
}

impl Listener {
    /// Passes events to `deliver` until that returns false.
    pub fn run(mut self, deliver: impl Fn(Vec<Event>) -> bool) {
        while deliver(self.wait()) {
            // A program starts with a burst of events, for which one more wake-up is enough.
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn wait(&mut self) -> Vec<Event> {
        let mut ready = [EpollEvent::empty(); 64];
        let count = self.shared.epoll.wait(&mut ready, EpollTimeout::NONE).unwrap_or(0);
        let mut events = perf::drain(&mut self.rings);
        self.drain_connector(&mut events);
        for pid in ready[..count].iter().map(EpollEvent::data).filter(|&token| token != SOURCE) {
            let pid = pid as Pid;
            let status = self.status(pid, &mut events);
            if self.shared.followed.lock().unwrap().remove(&pid).is_some() {
                events.push(Event::Ended { pid, status });
            }
        }
        events
    }

    fn drain_connector(&self, events: &mut Vec<Event>) {
        for event in self.connector.iter().flat_map(Connector::drain) {
            match event {
                // Each thread reports, and the one that ends the process may not be the last.
                Event::Ended { pid, status } => {
                    if let Some(followed) = self.shared.followed.lock().unwrap().get_mut(&pid) {
                        followed.status = followed.status.filter(|earlier| !earlier.success()).or(status);
                    }
                }
                _ if self.rings.is_empty() => events.push(event),
                _ => {}
            }
        }
    }

    fn status(&self, pid: Pid, events: &mut Vec<Event>) -> Option<ExitStatus> {
        let began = Instant::now();
        loop {
            let known = {
                let all = self.shared.followed.lock().unwrap();
                let followed = all.get(&pid)?;
                followed.status.or_else(|| zombie_status(pid)).or_else(|| reaped_status(&followed.pidfd))
            };
            // The kernel wakes a pidfd's readers just before it tells the connector's.
            if known.is_some() || began.elapsed() > Duration::from_millis(50) {
                return known;
            }
            std::thread::sleep(Duration::from_millis(1));
            self.drain_connector(events);
        }
    }
}

fn zombie_status(pid: Pid) -> Option<ExitStatus> {
    let stat = procfs::process::Process::new(pid).ok()?.stat().ok()?;
    stat.exit_code.filter(|_| stat.state == 'Z').map(ExitStatus::from_raw)
}

fn reaped_status(pidfd: &OwnedFd) -> Option<ExitStatus> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: `pidfd_info` is plain numbers, and the request carries its size.
    let (result, info) = unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = wanted;
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info), info)
    };
    (result == 0 && info.mask & wanted != 0).then(|| ExitStatus::from_raw(info.exit_code))
}

/// The 32-bit field at `offset` of a message from the kernel; zero past its end.
fn field(message: &[u8], offset: usize) -> i32 {
    message.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| i32::from_ne_bytes(*bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::{Command, Stdio};

    fn tells_of_a_child(rings: Vec<Ring>, connector: Option<Connector>) {
        let (sender, receiver) = std::sync::mpsc::channel();
        let (events, listener) = Events::listen(rings, connector).unwrap();
        std::thread::spawn(move || listener.run(|batch| sender.send(batch).is_ok()));
        let mut child = Command::new("sh").args(["-c", "read line; exit 7"]).stdin(Stdio::piped()).spawn().unwrap();
        let (parent, pid) = (std::process::id() as Pid, child.id() as Pid);
        events.follow(pid).unwrap();
        let ended = Event::Ended { pid, status: Some(child.wait().unwrap()) };
        let mut seen = Vec::new();
        while !seen.contains(&ended) {
            seen.extend(receiver.recv_timeout(Duration::from_secs(60)).unwrap());
        }
        assert!(seen.contains(&Event::Forked { parent, child: pid }));
        assert!(seen.iter().any(|event| matches!(event, Event::Loaded { pid: loader, .. } if *loader == pid)));
    }

    #[test]
    #[ignore = "needs root, outside any container"]
    fn perf_tells_of_a_child() {
        tells_of_a_child(Ring::open_all().unwrap(), Connector::open().ok());
    }

    #[test]
    #[ignore = "needs root, outside any container"]
    fn the_connector_tells_of_a_child() {
        tells_of_a_child(Vec::new(), Some(Connector::open().unwrap()));
    }
}
