//! Line tables: the names of source files, and the line of each instruction.

use super::unit::UnitRef;
use super::{DebugInfo, Lazy, Reader, reader};
use crate::address::{FileAddress, Span};
use anyhow::{Context, Result, ensure};
use gimli::{IncompleteLineProgram, constants as dw};
use std::ops::Range;
use std::path::Path;

/// Each name repeats its folder, so the size of the table is no bound.
const MAX_FILE_NAMES: usize = 16 << 20;
/// The lines of a unit of this size take about half a millisecond to read.
const LARGE_UNIT: usize = 128 << 10;

/// From `address` on, the code belongs to this line. Several rows may share an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LineRow {
    pub address: FileAddress,
    /// Zero for code that belongs to no line.
    pub line: u32,
    /// The unit's number for the file; see [`DebugInfo::place_at`].
    pub file: u32,
}

#[derive(Default)]
pub(super) struct LineTable {
    files: Lazy<Vec<Option<String>>>,
    rows: Lazy<Rows>,
}

#[derive(Default)]
struct Rows {
    rows: Vec<LineRow>,
    /// Runs of rows with rising addresses, sorted by address.
    sequences: Vec<(Span, Range<usize>)>,
}

impl<'a> UnitRef<'a> {
    /// The unit whose line table this one uses: a split unit uses its skeleton's.
    fn line_owner(self) -> Result<Self> {
        if self.slot.signature().is_some() { Ok(self) } else { self.home() }
    }

    fn line_program(self) -> Result<Option<IncompleteLineProgram<Reader<'a>>>> {
        let Some(gimli::AttributeValue::DebugLineRef(offset)) = self.root()?.value(dw::DW_AT_stmt_list) else {
            return Ok(None);
        };
        let program = gimli::DebugLine::from(reader(&self.slot.sections.line)).program(offset, 8, None, None);
        program.map(Some).context("bad line table")
    }

    /// A source file's path, relative to the folder in which the compiler ran if it lies there.
    pub fn file_name(self, number: u64) -> Result<Option<&'a str>> {
        let owner = self.line_owner()?;
        let files = owner.unit.lines.files.get(|| {
            let Some(program) = owner.line_program()? else { return Ok(Vec::new()) };
            let header = program.header();
            let names = (0..=header.file_names().len() as u64).map(|number| {
                let file = header.file(number)?;
                let folder = file.directory(header).filter(|_| file.directory_index() != 0);
                let folder = folder.and_then(|folder| owner.string(folder)).unwrap_or_default();
                let path = Path::new(folder).join(owner.string(file.path_name())?);
                let path = path.strip_prefix(".").unwrap_or(&path).to_string_lossy();
                Some(path[..path.floor_char_boundary(libc::PATH_MAX as usize)].to_owned())
            });
            let mut total = 0;
            let within_limit = |name: Option<String>| {
                total += name.as_ref().map_or(0, String::len);
                ensure!(total <= MAX_FILE_NAMES, "a unit has more than {} MiB of file names", MAX_FILE_NAMES >> 20);
                Ok(name)
            };
            names.map(within_limit).collect()
        })?;
        Ok(files.get(number as usize).and_then(Option::as_deref))
    }

    fn read_rows(self) -> Result<Rows> {
        let mut table = Rows::default();
        let Some(program) = self.line_program()? else { return Ok(table) };
        let mut rows = program.rows();
        let mut first = 0;
        while let Some((_, row)) = rows.next_row().context("bad line table")? {
            if !row.end_sequence() {
                let line = row.line().map_or(0, |line| line.get() as u32);
                table.rows.push(LineRow { address: FileAddress(row.address()), line, file: row.file_index() as u32 });
                continue;
            }
            let range = table.rows.get(first).map(|start| gimli::Range { begin: start.address.0, end: row.address() });
            match range.and_then(|range| self.info.live(range)) {
                Some(span) => table.sequences.push((span, first..table.rows.len())),
                None => table.rows.truncate(first),
            }
            first = table.rows.len();
        }
        table.sequences.sort_by_key(|(span, _)| span.start);
        Ok(table)
    }
}

impl DebugInfo {
    /// The rows for one piece of a function, by address, starting with those in force at its start.
    pub fn lines(&self, span: Span) -> Result<&[LineRow]> {
        let Some(unit) = self.unit_at(span.start)? else { return Ok(&[]) };
        let table = self.naming_file(|| {
            let unit = self.skeleton(unit)?;
            unit.unit.lines.rows.get(|| unit.read_rows())
        })?;
        let before = &table.sequences[..table.sequences.partition_point(|(run, _)| run.start <= span.start)];
        let Some((_, run)) = before.last().filter(|(run, _)| run.contains(span.start)) else { return Ok(&[]) };
        let rows = &table.rows[run.clone()];
        let rows = &rows[..rows.partition_point(|row| row.address < span.end)];
        let in_force = rows[..rows.partition_point(|row| row.address <= span.start)].last().map(|row| row.address);
        Ok(&rows[rows.partition_point(|row| Some(row.address) < in_force)..])
    }

    /// Whether [`Self::lines`] would first have to read a table that is worth a thread.
    pub fn lines_are_slow(&self, span: Span) -> Result<bool> {
        let unit = self.unit_at(span.start)?.map(|unit| self.skeleton(unit)).transpose()?;
        Ok(unit.is_some_and(|unit| unit.slot.bytes.len() > LARGE_UNIT && !unit.unit.lines.rows.is_known()))
    }

    /// The line that the instruction at `address` was compiled from.
    pub fn place_at(&self, address: FileAddress) -> Result<Option<crate::refusal::Place>> {
        let (Some(unit), Some(row)) = (self.unit_at(address)?, self.lines(Span::new(address, 1))?.last()) else {
            return Ok(None);
        };
        let file = self.naming_file(|| self.skeleton(unit)?.file_name(row.file.into()))?;
        Ok(file.map(|file| crate::refusal::Place { file: file.into(), line: row.line.into() }))
    }
}
