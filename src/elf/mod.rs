//! ELF files, read in place.

mod binary;

pub use binary::{Binary, Section};
