//! All that is particular to x86-64 in redirecting a function. Pure: bytes in, bytes out.

mod prefix;
mod site;
mod stubs;
mod tails;

pub use site::{Function, Reach, Site};
pub use stubs::Stubs;
pub use tails::{Memory, Survey};

use anyhow::{Context, Result};
use hotfix_injector::Address;
use iced_x86::{Code, Decoder, DecoderOptions, Encoder, Instruction};
use std::ops::Range;

/// The length of `jmp rel32`.
pub const JUMP: u64 = 5;
/// The length of `jmp rel8`.
const SHORT_JUMP: u64 = 2;
/// A store that crosses one can be fetched half done.
pub const CACHE_LINE: u64 = 64;

pub fn in_one_line(at: Address, len: u64) -> bool {
    at.0 % CACHE_LINE + len <= CACHE_LINE
}

/// A jump of [`JUMP`] bytes.
pub fn jump(from: Address, to: Address) -> Result<Vec<u8>> {
    encode_jump(Code::Jmp_rel32_64, from, to)
}

/// Whether `bytes` are a jump of [`JUMP`] bytes, to wherever.
pub fn is_jump(bytes: &[u8]) -> bool {
    decode(bytes, Address(0)).next().is_some_and(|first| first.code() == Code::Jmp_rel32_64)
}

fn encode_jump(code: Code, from: Address, to: Address) -> Result<Vec<u8>> {
    let mut encoder = Encoder::new(64);
    let encoded = encoder.encode(&Instruction::with_branch(code, to.0)?, from.0);
    encoded.with_context(|| format!("a jump at {from} cannot reach {to}"))?;
    Ok(encoder.take_buffer())
}

fn decode(bytes: &[u8], at: Address) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, at.0, DecoderOptions::NONE).into_iter()
}

fn range_of(instruction: &Instruction) -> Range<Address> {
    Address(instruction.ip())..Address(instruction.next_ip())
}

/// Where a direct jump, conditional or not, leads.
fn jump_target(instruction: &Instruction) -> Option<Address> {
    let target = instruction.near_branch_target();
    (target != 0 && !instruction.is_call_near()).then_some(Address(target))
}

#[cfg(test)]
mod tests;
