//! Blocking transfers that a stop cuts short.
//!
//! A large `write` to a pipe or socket, or a read with `MSG_WAITALL`, returns a short count when its
//! thread is stopped, and the kernel has no way to resume it. Programs that handle no signals may
//! never expect that. So the thread makes the rest of the call in the stub, which adds up the counts. Likewise, an
//! `io_uring_enter` that has submitted its requests returns their count without waiting for their results.

use crate::descriptor::{borrow_descriptor, socket_protocol};
use crate::restart::{self, ERESTARTNOHAND};
use crate::status::read_proc;
use crate::{Address, Process, Stopped, Syscall, Tid, Tracer};
use anyhow::{Context, Result};
use libc::user_regs_struct;
use nix::sys::socket::{getsockopt, sockopt};
use std::os::unix::fs::FileTypeExt;

/// The first word of the frame. Then come `rax`, `rsi` and `rdx`, and what `iretq` takes.
const MARK: u64 = u64::from_le_bytes(*b"hotfix++");
const FRAME_WORDS: usize = 9;
const MOST_BUFFERS: u64 = 1024;
const IORING_ENTER_GETEVENTS: i32 = 1;

/// How a call names its buffers.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Vector,
    Message,
    /// It has none, and only its wait is left.
    Ring,
}

impl Syscall {
    /// `None` unless the call is meant to move all of its data before it returns.
    fn form(self) -> Option<Form> {
        let [_, _, third, fourth, ..] = self.arguments.map(|word| word as i32);
        let sends = |flags| flags & libc::MSG_DONTWAIT == 0;
        let receives = |flags| flags & (libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_DONTWAIT) == libc::MSG_WAITALL;
        match self.number {
            libc::SYS_write => Some(Form::Plain),
            libc::SYS_writev => Some(Form::Vector),
            libc::SYS_sendto if sends(fourth) => Some(Form::Plain),
            libc::SYS_sendmsg if sends(third) => Some(Form::Message),
            libc::SYS_recvfrom if receives(fourth) => Some(Form::Plain),
            libc::SYS_recvmsg if receives(third) => Some(Form::Message),
            libc::SYS_io_uring_enter if third != 0 && fourth & IORING_ENTER_GETEVENTS != 0 => Some(Form::Ring),
            _ => None,
        }
    }

    pub(crate) fn is_transfer(self) -> bool {
        self.form().is_some_and(|form| form != Form::Ring)
    }

    /// The start and length of each buffer that is left after `done` bytes.
    fn buffers_after(self, process: &Process, mut done: u64) -> Option<Vec<[u64; 2]>> {
        let [_, pointer, count, ..] = self.arguments;
        let read = |at, words| read_words(process, Address(at), words);
        let vector = |at, count: u64| Some(read(at, 2 * count.min(MOST_BUFFERS) as usize)?.as_chunks().0.to_vec());
        let mut buffers = match self.form()? {
            Form::Plain => vec![[pointer, count]],
            Form::Vector => vector(pointer, count)?,
            Form::Message => read(pointer, 4).and_then(|header| vector(header[2], header[3]))?,
            // The kernel waits only once all is submitted. The rest of the call submits nothing.
            Form::Ring => return (done == u64::from(pointer as u32)).then(|| vec![[0, count]]),
        };
        buffers.retain_mut(|[start, len]| {
            let moved = done.min(*len);
            (*start, *len, done) = (start.wrapping_add(moved), *len - moved, done - moved);
            *len > 0
        });
        Some(buffers)
    }

    /// Whether only a signal or a stop ends this call early: it blocks, and is on a stream of bytes.
    fn waits_for_all(self, tid: Tid) -> Option<bool> {
        let descriptor = self.arguments[0] as u32;
        let info = read_proc(format!("/proc/{tid}/fdinfo/{descriptor}")).ok()?;
        let flags = String::from_utf8_lossy(&info).split_once("flags:")?.1.split_whitespace().next()?.to_owned();
        let path = format!("/proc/{tid}/fd/{descriptor}");
        let kind = std::fs::metadata(&path).ok()?.file_type();
        let is_stream = match self.number {
            libc::SYS_recvfrom | libc::SYS_recvmsg => {
                socket_protocol(&path).is_some_and(|name| name.contains("TCP") || name.contains("STREAM"))
            }
            _ => kind.is_fifo() || kind.is_socket() || kind.is_char_device(),
        };
        Some(is_stream && i32::from_str_radix(&flags, 8).ok()? & libc::O_NONBLOCK == 0)
    }
}

fn read_words(process: &Process, at: Address, count: usize) -> Option<Vec<u64>> {
    Some(process.read_vec(at, 8 * count).ok()?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

/// If a thread has stopped in the rest of a transfer: its registers as if it had made all that it has
/// so far in its own call, and whether that call has met with an error or an end.
pub(crate) fn unwrapped(tracer: &Tracer, now: &user_regs_struct) -> Option<(user_regs_struct, bool)> {
    Syscall::of(now).form()?;
    let frame = read_words(tracer.process(), Address(now.rsp), FRAME_WORDS)?;
    let [MARK, done, rsi, rdx, rip, _, eflags, rsp, _] = frame[..] else { return None };
    (tracer.stub().ok()?.transferred.0 == now.rip).then_some(())?;
    let more = (now.rax as i64).max(0) as u64;
    let has_ended = more == 0 && restart::interrupted_call(now).is_none();
    Some((user_regs_struct { rax: done.wrapping_add(more), rsi, rdx, rip, eflags, rsp, ..*now }, has_ended))
}

/// Whether a thread has stopped on its way out of a transfer that would have gone on.
pub(crate) fn is_cut_short(process: &Process, tid: Tid, registers: &user_regs_struct) -> bool {
    let call = Syscall::of(registers);
    registers.rax as i64 > 0
        && call.buffers_after(process, registers.rax).is_some_and(|rest| !rest.is_empty())
        && (call.form() == Some(Form::Ring) || call.waits_for_all(tid) == Some(true))
}

/// A `recvmmsg` that is stopped with some of its messages returns those, and leaves the interruption in its
/// socket as an error for the next call. This takes the error out.
pub(crate) fn clear_interruption(process: &Process, registers: &user_regs_struct) {
    let Syscall { number, arguments: [socket, _, wanted, flags, ..] } = Syscall::of(registers);
    let waits_for_all = flags as i32 & (libc::MSG_WAITFORONE | libc::MSG_DONTWAIT) == 0;
    if number == libc::SYS_recvmmsg && waits_for_all && (1..u64::from(wanted as u32)).contains(&registers.rax) {
        _ = borrow_descriptor(process.pid(), socket as i32).map(|socket| getsockopt(&socket, sockopt::SocketError));
    }
}

impl Stopped<'_> {
    /// Sets the thread up to make the rest of its transfer when it is let go.
    pub(crate) fn continue_transfer(&self) -> Result<()> {
        let (process, r) = (self.tracer.process(), *self.registers);
        let call = Syscall::of(&r);
        let rest = call.buffers_after(process, r.rax).filter(|rest| !rest.is_empty()).context("nothing is left")?;
        let mut words = vec![MARK, r.rax, r.rsi, r.rdx, r.rip, r.cs, r.eflags, r.rsp, r.ss];
        words.extend(rest.as_flattened());
        let message_words = size_of::<libc::msghdr>() / 8;
        let frame = self.find_room(8 * (words.len() + message_words) as u64, 0)?;
        let (vector, message) = ((frame + 8 * FRAME_WORDS as u64).0, (frame + 8 * words.len() as u64).0);
        // A stream has no use for the address, and the control data has gone with the first part.
        words.extend([0, 0, vector, rest.len() as u64, 0, 0, 0]);
        let [rsi, rdx] = match call.form() {
            Some(Form::Vector) => [vector, rest.len() as u64],
            Some(Form::Message) => [message, r.rdx],
            _ => rest[0],
        };
        process.write(frame, &Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes)))?;
        // A signal that is pending still ends the call, as it would have.
        let (rip, rax) = (self.tracer.stub()?.transferred.0, ERESTARTNOHAND as u64);
        Ok(self.tracee.set_registers(user_regs_struct { rip, rax, rsi, rdx, rsp: frame.0, ..r })?)
    }
}
