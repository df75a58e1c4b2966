//! Addresses in the target.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::{Add, Sub};

/// The size of a page.
pub const PAGE: u64 = 4096;

/// An address in another process. Arithmetic wraps as the processor's does: what a target holds is
/// untrusted, and a wild address simply cannot be read.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address(pub u64);

impl Address {
    pub fn offset(self, by: i64) -> Self {
        Self(self.0.wrapping_add_signed(by))
    }

    /// The signed distance from `origin` to this address.
    pub fn since(self, origin: Self) -> i64 {
        (self - origin) as i64
    }

    /// `alignment` is a power of two.
    pub fn align_down(self, alignment: u64) -> Self {
        Self(self.0 & !(alignment - 1))
    }

    /// `alignment` is a power of two.
    pub fn align_up(self, alignment: u64) -> Self {
        (self + (alignment - 1)).align_down(alignment)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }
}

impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub<u64> for Address {
    type Output = Self;

    fn sub(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes))
    }
}

impl Sub for Address {
    type Output = u64;

    fn sub(self, origin: Self) -> u64 {
        self.0.wrapping_sub(origin.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
