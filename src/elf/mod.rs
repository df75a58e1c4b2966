//! ELF files, read in place.

mod binary;
mod container;
mod dynamic;
mod frames;
mod symbols;

pub use binary::{Binary, Section};
pub(crate) use binary::{LAYOUT, string_at};
pub use container::{Builder, container};
pub use dynamic::{Dynamic, Relocation, kept_relocations};
pub use frames::{EncodedPointer, ExceptionTable, Form, Frame, FrameRecords, frames};
pub use symbols::{Reach, Symbol, SymbolKind, Symbols, demangle};
