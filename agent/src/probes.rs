//! The root of a second shared object: the probes' code, which only a process that is probed gets.
#![no_std]

pub mod probe;
#[expect(dead_code, reason = "its system call takes too few arguments for the one that probes make")]
mod runtime;
