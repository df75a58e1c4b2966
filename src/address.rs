//! Addresses as ELF files state them. Addresses in a process are the injector's type.

use hotfix_injector::Address;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Range;

/// A virtual address in an ELF file, before any load bias is added.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileAddress(pub u64);

impl FileAddress {
    /// Wraps as the processor does: files are untrusted, and a wild address simply names nothing.
    pub fn offset(self, by: i64) -> Self {
        Self(self.0.wrapping_add_signed(by))
    }

    /// The signed distance from `origin` to this address.
    pub fn since(self, origin: Self) -> i64 {
        self.0.wrapping_sub(origin.0) as i64
    }
}

impl fmt::Debug for FileAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for FileAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A half-open range of file addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub start: FileAddress,
    pub end: FileAddress,
}

impl Span {
    pub fn new(start: FileAddress, len: u64) -> Self {
        let end = FileAddress(start.0.saturating_add(len));
        Self { start, end }
    }

    /// Where it is in a process that has the file's address zero at `bias`.
    pub fn at(self, bias: Address) -> Range<Address> {
        bias + self.start.0..bias + self.end.0
    }

    /// The least span that covers both.
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    pub fn len(self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn contains(self, address: FileAddress) -> bool {
        self.start <= address && address < self.end
    }
}
