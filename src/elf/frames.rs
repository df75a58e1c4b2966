//! Unwind records (`.eh_frame`) and exception tables, with the places where they hold addresses.

use super::Binary;
use crate::address::{FileAddress, Span};
use anyhow::{Context, Result, bail, ensure};
use gimli::{BaseAddresses, CieOrFde, DwEhPe, EhFrame, EndianSlice, LittleEndian, Reader, UnwindSection};
use rustc_hash::{FxHashMap, FxHashSet};

/// How a field holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Absolute64,
    Absolute32,
    /// A distance from the field's own address plus `origin`.
    Relative32 {
        origin: i32,
    },
    /// A short jump's distance from the end of the field.
    Relative8,
}

impl Form {
    pub fn width(self) -> u64 {
        match self {
            Self::Absolute64 => 8,
            Self::Absolute32 | Self::Relative32 { .. } => 4,
            Self::Relative8 => 1,
        }
    }

    /// The address held by the field that starts `bytes` and is loaded at `at`.
    pub fn read(self, at: FileAddress, bytes: &[u8]) -> Option<FileAddress> {
        Some(match self {
            Self::Absolute64 => FileAddress(u64::from_le_bytes(*bytes.first_chunk()?)),
            Self::Absolute32 => FileAddress(u32::from_le_bytes(*bytes.first_chunk()?).into()),
            Self::Relative32 { origin } => {
                at.offset(i64::from(origin) + i64::from(i32::from_le_bytes(*bytes.first_chunk()?)))
            }
            Self::Relative8 => at.offset(1 + i64::from(*bytes.first()? as i8)),
        })
    }

    fn of(encoding: u8) -> Result<Self> {
        let encoding = DwEhPe(encoding);
        Ok(match (encoding.application(), encoding.format()) {
            (gimli::DW_EH_PE_pcrel, gimli::DW_EH_PE_sdata4) => Self::Relative32 { origin: 0 },
            (gimli::DW_EH_PE_absptr, gimli::DW_EH_PE_udata4) => Self::Absolute32,
            (gimli::DW_EH_PE_absptr, gimli::DW_EH_PE_absptr) => Self::Absolute64,
            _ => bail!("its unwind data uses pointer encoding {:#x}", encoding.0),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct EncodedPointer {
    pub at: FileAddress,
    pub form: Form,
    pub target: FileAddress,
    /// Whether `target` only holds the address that is meant.
    pub is_indirect: bool,
}

/// A stretch of code that has an unwind record.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub code: Span,
    pub record: FileAddress,
    pub exception_table: Option<FileAddress>,
}

/// All of a file's unwind records, sorted by code address.
pub fn frames(binary: &Binary) -> Result<Vec<Frame>> {
    let Some(section) = binary.section(".eh_frame") else { return Ok(Vec::new()) };
    let table = EhFrame::new(binary.contents(section), LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.header.sh_addr);
    let (mut entries, mut shared, mut frames) = (table.entries(&bases), FxHashMap::default(), Vec::new());
    while let Some(entry) = entries.next()? {
        match entry {
            CieOrFde::Cie(cie) => drop(shared.insert(cie.offset(), cie)),
            CieOrFde::Fde(partial) => {
                let fde = partial.parse(|_, _, at| shared.get(&at.0).cloned().ok_or(gimli::Error::NotCieId))?;
                let record = section.span().start.offset(fde.offset() as i64);
                let table = fde.lsda().map(|pointer| FileAddress(pointer.pointer()));
                // A null pointer that is encoded relative to its own field comes out as that field's address.
                let exception_table = table.filter(|&table| table.0 != 0 && !section.span().contains(table));
                let code = Span::new(FileAddress(fde.initial_address()), fde.len());
                frames.push(Frame { code, record, exception_table });
            }
        }
    }
    frames.sort_unstable_by_key(|frame| frame.code);
    Ok(frames)
}

/// Reads loaded bytes, and knows its address.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    bytes: EndianSlice<'a, LittleEndian>,
    end: FileAddress,
}

impl<'a> Cursor<'a> {
    fn new(binary: &'a Binary, at: FileAddress) -> Result<Self> {
        let bytes = binary.bytes_from(at).with_context(|| format!("its unwind data at {at} is not in the file"))?;
        Ok(Self { bytes: EndianSlice::new(bytes, LittleEndian), end: at.offset(bytes.len() as i64) })
    }

    fn at(&self) -> FileAddress {
        self.end.offset(-(self.bytes.len() as i64))
    }

    /// A pointer, unless it is null.
    fn pointer(&mut self, encoding: u8) -> Result<Option<EncodedPointer>> {
        let (at, form) = (self.at(), Form::of(encoding)?);
        let field = self.bytes.split(form.width() as usize)?.slice();
        let target = form.read(at, field).filter(|_| field.iter().any(|&byte| byte != 0));
        Ok(target.map(|target| EncodedPointer { at, form, target, is_indirect: DwEhPe(encoding).is_indirect() }))
    }

    /// Reads a record's length, and gives the whole record's span.
    fn record(&mut self) -> Result<Span> {
        Ok(Span::new(self.at(), 4 + u64::from(self.bytes.read_u32()?)))
    }
}

/// A frame's own record (FDE) and the one that it shares (CIE), ready to be copied elsewhere.
pub struct FrameRecords {
    pub shared: Span,
    pub personality: Option<EncodedPointer>,
    pub own: Span,
    pub code: EncodedPointer,
    pub exception_table: Option<EncodedPointer>,
}

impl Frame {
    pub fn records(&self, binary: &Binary) -> Result<FrameRecords> {
        let mut fde = Cursor::new(binary, self.record)?;
        let own = fde.record()?;
        let mut cie = Cursor::new(binary, fde.at().offset(-i64::from(fde.bytes.read_u32()?)))?;
        let shared = cie.record()?;
        cie.bytes.skip(5)?;
        let augmentation = cie.bytes.read_null_terminated_slice()?.slice();
        ensure!(augmentation.starts_with(b"z"), "its unwind data has an unknown form");
        // The two alignment factors, the return register and the augmentation's length.
        (0..4).try_for_each(|_| cie.bytes.skip_leb128())?;
        let (mut personality, mut code_encoding, mut table_encoding) = (None, 0, None);
        for letter in &augmentation[1..] {
            match letter {
                b'P' => personality = cie.bytes.read_u8().map(|encoding| cie.pointer(encoding))??,
                b'L' => table_encoding = Some(cie.bytes.read_u8()?),
                b'R' => code_encoding = cie.bytes.read_u8()?,
                _ => {}
            }
        }
        let code = fde.pointer(code_encoding)?.context("its unwind record names no code")?;
        fde.bytes.skip(code.form.width() as usize)?;
        fde.bytes.skip_leb128()?;
        let exception_table = table_encoding.map(|encoding| fde.pointer(encoding)).transpose()?.flatten();
        Ok(FrameRecords { shared, personality, own, code, exception_table })
    }
}

/// A function's call sites, actions and caught types (its LSDA).
pub struct ExceptionTable {
    pub span: Span,
    pub landing_pads: Vec<FileAddress>,
    pub types: Vec<EncodedPointer>,
}

impl ExceptionTable {
    /// Reads the table at `start`, for the code at `entry`. The format states no length, so this finds the last part.
    pub fn read(binary: &Binary, start: FileAddress, entry: FileAddress) -> Result<Self> {
        let omit = gimli::DW_EH_PE_omit.0;
        let mut table = Cursor::new(binary, start)?;
        ensure!(table.bytes.read_u8()? == omit, "its landing pads are in another section");
        let type_encoding = table.bytes.read_u8()?;
        let type_offset = if type_encoding == omit { 0 } else { table.bytes.read_uleb128()? };
        let type_base = table.at().offset(type_offset as i64);
        let fixed_width = DwEhPe(table.bytes.read_u8()?).format() != gimli::DW_EH_PE_uleb128;
        let length = table.bytes.read_uleb128()?;
        let mut sites = table.bytes.split(length as usize)?;
        let (mut landing_pads, mut actions) = (Vec::new(), Vec::new());
        while !sites.is_empty() {
            let mut field = || if fixed_width { sites.read_u32().map(u64::from) } else { sites.read_uleb128() };
            let (_start, _length, pad) = (field()?, field()?, field()?);
            landing_pads.extend((pad != 0).then_some(entry.offset(pad as i64)));
            actions.extend(sites.read_uleb128()?.checked_sub(1).map(|offset| table.at().offset(offset as i64)));
        }
        let (mut end, mut type_count, mut seen) = (table.at().max(type_base), 0, FxHashSet::default());
        while let Some(action) = actions.pop() {
            if !seen.insert(action) {
                continue;
            }
            let mut record = Cursor::new(binary, action)?;
            let filter = record.bytes.read_sleb128()?;
            let (link, next) = (record.at(), record.bytes.read_sleb128()?);
            actions.extend((next != 0).then_some(link.offset(next)));
            (end, type_count) = (end.max(record.at()), type_count.max(filter));
            if filter < 0 && type_encoding != omit {
                let mut allowed = Cursor::new(binary, type_base.offset(!filter))?;
                while let index @ 1.. = allowed.bytes.read_uleb128()? {
                    type_count = type_count.max(index as i64);
                }
                end = end.max(allowed.at());
            }
        }
        let mut types = Vec::new();
        for index in (1..=type_count.min(type_offset as i64)).rev() {
            let at = type_base.offset(index.wrapping_mul(-(Form::of(type_encoding)?.width() as i64)));
            types.extend(Cursor::new(binary, at)?.pointer(type_encoding)?);
        }
        Ok(Self { span: Span { start, end }, landing_pads, types })
    }
}
