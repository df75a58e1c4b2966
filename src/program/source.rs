//! What DWARF says of an item.

use super::{Class, Id, Program, TLS_BASE};
use crate::dwarf::{DebugInfo, Entity, Storage, UnitInfo};
use crate::refusal::Place;
use crate::types;
use anyhow::Result;

impl Program<'_> {
    /// Asks the debug info, if there is any.
    pub fn ask<T: Default>(&self, question: impl FnOnce(&DebugInfo) -> Result<T>) -> Result<T> {
        self.debug.map_or_else(|| Ok(T::default()), question)
    }

    pub fn entity(&self, id: Id) -> Result<Option<Entity>> {
        let start = self[id].span.start;
        let near = || self.users(id).next().map(|user| self[user].span.start);
        self.ask(|debug| match self[id].class {
            Class::Code => debug.function_at(start),
            Class::ThreadLocal => debug.variable_at(Storage::ThreadLocal(start.since(TLS_BASE) as u64), near()),
            _ => debug.variable_at(Storage::Static(start), near()),
        })
    }

    pub fn place(&self, id: Id) -> Result<Option<Place>> {
        Ok(self.entity(id)?.and_then(|entity| entity.place))
    }

    /// How function `id` was compiled.
    pub fn unit(&self, id: Id) -> Result<Option<UnitInfo>> {
        self.ask(|debug| debug.unit_at(self[id].span.start)?.map(|unit| debug.unit(unit)).transpose())
    }

    /// The file that was compiled to make `id`; empty if that is not known.
    pub fn source_file(&self, id: Id) -> Result<String> {
        let from_symbol = || self[id].symbols.first().map_or("", |symbol| symbol.file).into();
        Ok(self.entity(id)?.map_or_else(from_symbol, |entity| entity.unit_file))
    }

    /// The size of an element, if `id` is or may be an array.
    pub fn stride(&self, id: Id) -> Result<Option<u64>> {
        match self.entity(id)? {
            Some(variable) => self.ask(|debug| types::array_stride(debug, &variable)),
            // C++'s type information is the one large thing without a description that is sure to be no array.
            None => Ok((self[id].span.len() > 8 && !self[id].symbol().starts_with("_ZTI")).then_some(8)),
        }
    }
}

/// gcc's callers use what they know of a callee's registers; LLVM's use what they know of its effects.
pub fn is_gcc(unit: &UnitInfo) -> bool {
    unit.producer.starts_with("GNU ")
}
