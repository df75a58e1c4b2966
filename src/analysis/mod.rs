//! From two files to a plan or a refusal.

mod verdict;

pub use verdict::{Replaced, Rules, Verdict};
