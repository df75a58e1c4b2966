//! `/proc/<id>/maps`. The `procfs` crate rejects the file when a path is not UTF-8.

use crate::Address;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What the names of our mappings begin with.
pub(crate) const LABEL_PREFIX: &str = "hotfix:";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Protection {
    pub const NONE: Self = Self { read: false, write: false, execute: false };
    pub const READ: Self = Self { read: true, ..Self::NONE };
    pub const READ_WRITE: Self = Self { write: true, ..Self::READ };
    pub const READ_EXECUTE: Self = Self { execute: true, ..Self::READ };

    /// As `mmap` takes it.
    pub fn bits(self) -> i32 {
        i32::from(self.read) * libc::PROT_READ
            + i32::from(self.write) * libc::PROT_WRITE
            + i32::from(self.execute) * libc::PROT_EXEC
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub range: Range<Address>,
    pub protection: Protection,
    pub shared: bool,
    pub offset: u64,
    pub inode: u64,
    /// A file's path, a name such as `[stack]`, or nothing.
    pub path: PathBuf,
    /// Whether the file has been deleted or replaced.
    pub deleted: bool,
}

impl Mapping {
    /// The name that it was given, if hotfix mapped it.
    pub fn label(&self) -> Option<&str> {
        self.path.to_str()?.strip_prefix("/memfd:")?.strip_prefix(LABEL_PREFIX)
    }

    /// Whether the kernel calls it `name`, such as `[vdso]`.
    pub fn is(&self, name: &str) -> bool {
        self.path.as_os_str() == name
    }

    /// The one of the sorted `mappings` that holds `address`.
    pub fn holding(mappings: &[Self], address: Address) -> Option<&Self> {
        let index = mappings.partition_point(|mapping| mapping.range.end <= address);
        mappings.get(index).filter(|mapping| mapping.range.contains(&address))
    }

    pub(crate) fn parse_all(text: &[u8]) -> Vec<Self> {
        text.split(|&byte| byte == b'\n').filter_map(Self::parse).collect()
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let &[read, write, execute, sharing] = field()?.as_bytes() else { return None };
        let (offset, _device, inode) = (hex(field()?)?, field()?, field()?.parse().ok()?);
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        let deleted = path.strip_suffix(b" (deleted)");
        Some(Self {
            range: Address(hex(start)?)..Address(hex(end)?),
            protection: Protection { read: read == b'r', write: write == b'w', execute: execute == b'x' },
            shared: sharing == b's',
            offset,
            inode,
            path: OsStr::from_bytes(deleted.unwrap_or(path)).into(),
            deleted: deleted.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_odd_paths_and_knows_our_own() {
        let mappings = Mapping::parse_all(
            b"1000-2000 r-xp 00003000 fe:00 42     /a b/\xff.so (deleted)\n\
              2000-3000 rw-s 00000000 00:00 0 \n\
              5000-6000 r--p 00000000 00:01 7      /memfd:hotfix:journal (deleted)\n",
        );
        assert_eq!(mappings[0].path.as_os_str().as_bytes(), b"/a b/\xff.so");
        assert_eq!((mappings[0].offset, mappings[0].inode, mappings[0].deleted), (0x3000, 42, true));
        assert!(mappings[1].shared && mappings[1].is(""));
        assert_eq!(mappings.iter().map(Mapping::label).collect::<Vec<_>>(), [None, None, Some("journal")]);
        assert_eq!(Mapping::holding(&mappings, Address(0x2000)), Some(&mappings[1]));
        assert_eq!(Mapping::holding(&mappings, Address(0x3000)), None);
    }
}
