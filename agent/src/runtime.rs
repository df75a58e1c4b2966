//! What libc would provide. The target may have any libc or none, and may be in the middle of it.

use core::arch::asm;

/// Returns the result, or a negated `errno`; the thread's own `errno` is not touched.
pub unsafe fn syscall(number: u64, first: u64, second: u64, third: u64) -> i64 {
    let result;
    // SAFETY: the caller vouches for the call's effect.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number => result, in("rdi") first, in("rsi") second, in("rdx") third,
            out("rcx") _, out("r11") _,
            options(nostack),
        );
    }
    result
}

/// Nothing in the agent may panic: there is no harmless way to stop a thread of the target. A path to a
/// panic keeps this reference alive, and so fails the link.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn the_agent_must_have_no_path_to_a_panic() -> !;
    }
    the_agent_must_have_no_path_to_a_panic()
}

// The compiler may call these two for any copy or fill. They are hidden, so that unused ones are dropped.
core::arch::global_asm!(
    ".macro routine name",
    ".section .text.\\name, \"ax\"",
    ".globl \\name",
    ".hidden \\name",
    "\\name:",
    ".endm",
    "routine memcpy",
    ".cfi_startproc",
    "mov rax, rdi",
    "mov rcx, rdx",
    "rep movsb",
    "ret",
    ".cfi_endproc",
    "routine memset",
    ".cfi_startproc",
    "mov r8, rdi",
    "mov eax, esi",
    "mov rcx, rdx",
    "rep stosb",
    "mov rax, r8",
    "ret",
    ".cfi_endproc",
    ".text",
);
