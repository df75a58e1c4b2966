//! The probes' way in and out, and all else that only assembly can say.

use super::board::{Board, LINKS, STUB};
use super::program::Frame;
use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering};

// Every register is kept, since gcc's callers hold values in whatever their callee leaves alone. Legacy SSE
// moves keep the upper halves of vectors. Signal frames spare the red zone, so jumps may go through it.
global_asm!(
    ".macro each_vector move, numbers:vararg",
    ".irp n, \\numbers",
    "\\move movups, xmm\\n, 16*\\n",
    ".endr",
    ".endm",
    ".macro all_vectors_if_used move",
    "cmp byte ptr [rip + hotfix_board + {uses_vectors}], 0",
    "je 3f",
    "each_vector \\move, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "3:",
    ".endm",
    ".macro each_register move",
    "all_vectors_if_used \\move",
    ".set offset_of_next, {general}",
    ".irp register, rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11",
    ".ifnc \\register, rsp",
    "\\move mov, \\register, offset_of_next",
    ".endif",
    ".set offset_of_next, offset_of_next + 8",
    ".endr",
    ".endm",
    ".macro save mnemonic, register, place",
    "\\mnemonic [rsp + \\place], \\register",
    ".endm",
    ".macro restore mnemonic, register, place",
    "\\mnemonic \\register, [rsp + \\place]",
    ".endm",
    // Calls `function(frame, board)`, and leaves its result in the frame's place for rsp.
    ".macro with_frame function",
    "each_register save",
    ".cfi_rel_offset rbp, {general} + 6 * 8",
    "mov rbp, rsp",
    ".cfi_def_cfa_register rbp",
    "and rsp, -16",
    "mov rdi, rbp",
    "lea rsi, [rip + hotfix_board]",
    "call \\function",
    "mov rsp, rbp",
    ".cfi_def_cfa_register rsp",
    "mov [rsp + {general} + 7 * 8], rax",
    "each_register restore",
    ".cfi_restore rbp",
    ".endm",
    //
    // Each function's own stub pushes the address of its `Site`, and jumps here.
    ".section .enter, \"ax\"",
    "hotfix_enter:",
    ".cfi_startproc",
    ".cfi_def_cfa_offset 16",
    "sub rsp, {site}",
    ".cfi_def_cfa_offset {frame}",
    "each_vector save, 0, 1, 2, 3, 4, 5, 6, 7",
    "with_frame {enter}",
    "cmp qword ptr [rsp + {general} + 7 * 8], 0",
    "jnz 2f",
    "add rsp, {frame} - 8",
    ".cfi_def_cfa_offset 8",
    "jmp [rsp - 8]",
    // The link calls the function, which puts the link's own address where the caller's was. So the stack is as
    // the caller laid it out, and the processor still predicts both returns.
    "2:",
    ".cfi_def_cfa_offset {frame}",
    "add rsp, {frame}",
    ".cfi_def_cfa_offset 0",
    "jmp [rsp - {frame} + {general} + 7 * 8]",
    ".cfi_endproc",
    //
    "hotfix_leave:",
    ".cfi_startproc",
    "sub rsp, {frame} - 8",
    ".cfi_def_cfa_offset {frame}",
    "each_vector save, 0, 1",
    "with_frame {leave}",
    "add rsp, {frame} - 8",
    ".cfi_def_cfa_offset 8",
    "ret",
    ".cfi_endproc",
    //
    // One rule unwinds every link. Its `Link` is at (rip & -16) + 0x20000. The caller's stack pointer is rsp, plus
    // 8 once (rip & 15) >= 10 shows that the push is done.
    ".section .links, \"ax\"",
    ".cfi_startproc",
    ".macro address_of_link",
    ".cfi_escape 0x80, 0, 0x09, 0xf0, 0x1a, 0x23, 0x80, 0x80, 0x08",
    ".endm",
    ".macro stack_pointer",
    ".cfi_escape 0x77, 0, 0x80, 0, 0x3f, 0x1a, 0x3a, 0x2a, 0x33, 0x24, 0x22",
    ".endm",
    // DW_CFA_def_cfa_expression: the stack pointer plus the link's skew.
    ".cfi_escape 0x0f, 24",
    "address_of_link",
    ".cfi_escape 0x23, 8, 0x06",
    "stack_pointer",
    ".cfi_escape 0x22",
    // DW_CFA_val_expression, for rsp.
    ".cfi_escape 0x16, 7, 11",
    "stack_pointer",
    // DW_CFA_expression, for the return address.
    ".cfi_escape 0x10, 16, 9",
    "address_of_link",
    ".rept {links}",
    "2:",
    "call [rsp - 16]",
    "push qword ptr [rip + 2b + {links} * {stub}]",
    "jmp hotfix_leave",
    "int3",
    ".endr",
    ".cfi_endproc",
    "hotfix_board:",
    ".text",
    uses_vectors = const offset_of!(Board, uses_vectors),
    general = const offset_of!(Frame, general),
    site = const offset_of!(Frame, site),
    frame = const size_of::<Frame>(),
    links = const LINKS,
    stub = const STUB,
    enter = sym super::record::enter,
    leave = sym super::record::leave,
);

const _: () = assert!(LINKS * STUB == 0x20000 && offset_of!(Board, links) == 0, "the links' unwind rule says so");

/// The thread's id, from where libc keeps it. A system call would cost more than all the rest of a probe.
#[inline(always)]
pub fn tid(offset: u64) -> u32 {
    let tid;
    // SAFETY: hotfix found the id of one thread there, and libc lays out all its threads alike.
    unsafe { asm!("mov {:e}, fs:[{}]", out(reg) tid, in(reg) offset, options(readonly, nostack, preserves_flags)) };
    tid
}

/// Adds one, and gives the count before, for a counter that no other thread uses. If a signal handler gets in between,
/// the total is still right; the two draw one number, and the reader counts the one that nobody drew as lost.
#[inline(always)]
pub fn count_alone(counter: &AtomicU64) -> u64 {
    let before = counter.load(Ordering::Relaxed);
    // SAFETY: it touches only the counter.
    unsafe { asm!("add qword ptr [{}], 1", in(reg) counter, options(nostack)) };
    before
}

/// Copies from an address that may be bad, up to the first page that cannot be read, and gives the count. Only
/// the kernel can do that without a signal, whatever other threads unmap meanwhile. `errno` is not touched.
///
/// # Safety
/// `length` bytes at `to` may be written.
pub unsafe fn read(tid: u32, from: u64, to: *mut u8, length: usize) -> u64 {
    const PROCESS_VM_READV: i64 = 310;
    let (local, remote) = ([to as u64, length as u64], [from, length as u64]);
    let result: i64;
    // SAFETY: the call writes only where the caller allows.
    unsafe {
        asm!(
            "syscall",
            inout("rax") PROCESS_VM_READV => result,
            in("rdi") u64::from(tid), in("rsi") &local, in("rdx") 1_u64, in("r10") &remote, in("r8") 1_u64, in("r9") 0_u64,
            out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    result.max(0) as u64
}

/// The word at a byte offset in a record.
pub fn word_in(record: &[AtomicU64], offset: usize) -> Option<u64> {
    // SAFETY: the bounds are checked, and only the thread whose call it is writes to the record.
    (offset + 8 <= size_of_val(record))
        .then(|| unsafe { record.as_ptr().byte_add(offset).cast::<u64>().read_unaligned() })
}
