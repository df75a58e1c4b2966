//! Forks, execs and exits, from the kernel's process connector. See `linux/cn_proc.h`.

use super::{Event, field};
use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recvfrom, send};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
/// A `proc_event` follows a netlink header and a `cn_msg`.
const EVENT: usize = 36;

pub struct Connector(OwnedFd);

impl Connector {
    pub fn open() -> Result<Self> {
        let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino();
        ensure!(namespace == FIRST_PID_NAMESPACE, "its pids are not those of this namespace");
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes no pointer, and its result is a descriptor that nothing else owns.
        let socket = unsafe {
            OwnedFd::from_raw_fd(Errno::result(libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR))?)
        };
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, libc::CN_IDX_PROC))?;
        let header = [EVENT as u32 + 4, libc::NLMSG_DONE as u32, 0, 0];
        let message = [libc::CN_IDX_PROC, libc::CN_VAL_PROC, 0, 0, 4, libc::PROC_CN_MCAST_LISTEN];
        let request: Vec<_> = header.into_iter().chain(message).flat_map(u32::to_ne_bytes).collect();
        send(socket.as_raw_fd(), &request, MsgFlags::empty())?;
        Ok(Self(socket))
    }

    /// Gives an [`Event::Ended`] for every thread that exits.
    pub fn drain(&self) -> Vec<Event> {
        let (mut events, mut message) = (Vec::new(), [0; 128]);
        loop {
            match recvfrom::<NetlinkAddr>(self.0.as_raw_fd(), &mut message) {
                Ok((_, Some(sender))) if sender.pid() == 0 => events.extend(parse(&message[EVENT..])),
                Ok(_) => {}
                Err(Errno::ENOBUFS) => events.push(Event::Lost),
                Err(_) => return events,
            }
        }
    }
}

impl AsFd for Connector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(event: &[u8]) -> Option<Event> {
    let [_thread, pid, third, fourth] = [16, 20, 24, 28].map(|offset| field(event, offset));
    match field(event, 0) as u32 {
        libc::PROC_EVENT_FORK if third == fourth => Some(Event::Forked { parent: pid, child: fourth }),
        libc::PROC_EVENT_EXEC => Some(Event::Loaded { pid, build_id: None }),
        libc::PROC_EVENT_EXIT => Some(Event::Ended { pid, status: Some(ExitStatus::from_raw(third)) }),
        _ => None,
    }
}
