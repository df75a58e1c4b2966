//! Fix a running Linux x86-64 process without a restart.

pub mod address;
pub mod analysis;
pub mod dwarf;
pub mod elf;
pub mod live;
pub mod plan;
pub mod refusal;
pub mod text;
pub mod types;
