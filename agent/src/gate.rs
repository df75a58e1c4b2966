//! The gate: every call of a function that is being switched comes through here.

use crate::{Class, Control, Entry, Phase, Pin, Record, Route, Slot, Version, Word};
use core::arch::{asm, naked_asm};
use core::sync::atomic::Ordering::SeqCst;

/// Entered by a jump, with the function's [`Route`] pushed on top of the return address. It goes on to one
/// version with the stack and every register as they were at the call: gcc's callers keep values in
/// whatever registers the old function left alone. Legacy SSE moves keep the upper halves of vectors.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn hotfix_gate() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_def_cfa_offset 16",
        "push rbp",
        ".cfi_def_cfa_offset 24",
        ".cfi_offset rbp, -24",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        ".irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "push \\register",
        ".endr",
        "and rsp, -16",
        "sub rsp, 16 * 16",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "mov rdi, [rbp + 8]",
        "lea rsi, [rbp + 16]",
        "call {destination}",
        "mov [rbp + 8], rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "lea rsp, [rbp - 9 * 8]",
        ".irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax",
        "pop \\register",
        ".endr",
        "pop rbp",
        ".cfi_def_cfa rsp, 16",
        ".cfi_restore rbp",
        "add rsp, 8",
        ".cfi_def_cfa_offset 8",
        // Signal frames spare the red zone.
        "jmp [rsp - 8]",
        ".cfi_endproc",
        destination = sym destination,
    )
}

/// The code for a call whose return address lies at `slot`. It never waits for another thread.
extern "C" fn destination(route: &Route, slot: u64) -> u64 {
    // SAFETY: hotfix wrote the address before any code led here, and never unmaps the journal.
    let control = unsafe { &*(route.control.load(SeqCst) as *const Control) };
    loop {
        let state = control.state.load(SeqCst);
        let (before, after) = (route.before.load(SeqCst), route.after.load(SeqCst));
        let (class, tail_callers) = (Class(route.class.load(SeqCst) as u8), route.tail_callers.load(SeqCst));
        let (records, capacity) = (control.records.load(SeqCst), control.capacity.load(SeqCst));
        if control.state.load(SeqCst) != state {
            continue;
        }
        let phase = match Phase::of(state) {
            Phase::Before => return before,
            Phase::After => return after,
            phase => phase,
        };
        // SAFETY: the state did not move, so both values describe one table, and no table is ever unmapped.
        let records = unsafe { core::slice::from_raw_parts(records as *const Record, capacity as usize) };
        let thread = thread_pointer(control);
        let Some((index, record)) = find(records, Record::key(thread), phase) else { return after };
        let word = record.word.load(SeqCst);
        if control.state.load(SeqCst) != state {
            continue;
        }
        let entry = Entry { slot: Slot::at(slot), class, tail_callers, thread_pointer: Slot::at(thread) };
        let (pin, version) = match Word(word).pin().enter(phase, entry) {
            // One thread's slot says nothing of the others in the crowd.
            (Pin::Ticket(_), version) if index == Record::CROWD => (Pin::Held, version),
            decision => decision,
        };
        // Even an unchanged word is exchanged: that fails if hotfix or a signal handler got in between.
        match record.word.compare_exchange(word, Word::from(pin).0, SeqCst, SeqCst).map(|_| version) {
            Ok(Some(Version::Old)) => return before,
            Ok(Some(Version::New)) => return after,
            Ok(None) | Err(_) => {}
        }
    }
}

/// The thread's record. After the switch, a thread that has none needs none.
fn find(records: &[Record], key: u64, phase: Phase) -> Option<(u64, &Record)> {
    for index in Record::places(key, records.len() as u64) {
        let record = records.get(index as usize)?;
        let owner = match record.key.load(SeqCst) {
            0 if phase == Phase::Switched => return None,
            0 => record.key.compare_exchange(0, key, SeqCst, SeqCst).err().unwrap_or(key),
            owner => owner,
        };
        if owner == key {
            return Some((index, record));
        }
    }
    Some((Record::CROWD, records.get(Record::CROWD as usize)?))
}

/// Names the thread without a system call, which a seccomp filter might punish.
fn thread_pointer(control: &Control) -> u64 {
    let pointer;
    if control.has_fsgsbase.load(SeqCst) != 0 {
        // SAFETY: the kernel says that it has enabled the instruction.
        unsafe { asm!("rdfsbase {}", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
    } else {
        // SAFETY: the ABI has the thread pointer point to itself, and hotfix has checked that it does.
        unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(readonly, nostack, preserves_flags)) };
    }
    pointer
}
