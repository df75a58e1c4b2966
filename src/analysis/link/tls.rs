//! Thread-locals. Each thread has the module's block already, so new code is pointed into that.

use super::{Linker, Location, NOWHERE};
use crate::plan::{ImportKind, Value};
use crate::program::{Class, Id, Pointer, Program, TLS_BASE, Target, TlsModel, TlsVariable, Word};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use iced_x86::Register;
use iced_x86::code_asm::{CodeAssembler, qword_ptr, rax, rdi};

const NO_ROOM: &str = "Running threads have no room for it. Use pthread_key_create, or a table keyed by thread.";

fn offset_in_block(program: &Program, id: Id) -> i64 {
    program[id].span.start.since(TLS_BASE)
}

/// An executable's block ends at the thread pointer.
fn block_start(program: &Program) -> Option<i64> {
    let segment = program.tls_segment().filter(|_| program.dynamic.is_executable)?;
    let end = segment.p_vaddr.checked_add(segment.p_memsz)?.checked_next_multiple_of(segment.p_align.max(1))?;
    Some(segment.p_vaddr.wrapping_sub(end) as i64)
}

impl Linker<'_, '_, '_> {
    /// The slot by which new code finds `variable`, or the whole block.
    pub(super) fn thread_local_slot(&mut self, model: TlsModel, variable: Option<TlsVariable>) -> Result<Location> {
        let (old_id, offset) = match variable {
            None => return self.block_slot(model),
            Some(TlsVariable::Item(id, offset)) => match self.study.matching.old_of(id) {
                Some(old_id) => {
                    self.used.variables.push((old_id, id));
                    (old_id, offset)
                }
                None => return self.refuse_new(id).map(|()| NOWHERE),
            },
            Some(TlsVariable::Import(symbol)) => match self.private(symbol)? {
                Some(old_id) => (old_id, 0),
                None => return self.imported_slot(model, symbol),
            },
        };
        let in_block = offset_in_block(self.old, old_id).wrapping_add(offset);
        let is_shared = self.old.is_exported(old_id) || model != TlsModel::Dynamic;
        let own_slot = is_shared.then(|| self.module_slot(model, TlsVariable::Item(old_id, offset))).flatten();
        match (own_slot, model, block_start(self.old)) {
            (Some(slot), ..) => Ok(slot),
            (_, TlsModel::Dynamic, _) => Ok(self.dynamic_slot(in_block)),
            (_, TlsModel::Static, Some(start)) => {
                Ok(self.image.slot(&[Location::number(start.wrapping_add(in_block))]))
            }
            _ => self.refuse_model(),
        }
    }

    fn module_slot(&self, model: TlsModel, variable: TlsVariable) -> Option<Location> {
        let is_tls = |word: &&Word| matches!(word.pointer, Pointer::ThreadLocal(..));
        let mut slots = self.old.all_words().iter().filter(is_tls);
        slots
            .find(|slot| self.old.follow(slot) == Target::ThreadLocal(model, Some(variable)))
            .map(|slot| Value::Module(slot.at).into())
    }

    fn dynamic_slot(&mut self, in_block: i64) -> Location {
        let id = if self.static_block_start().is_some() { Location::number(0) } else { Value::ModuleTlsId.into() };
        self.image.slot(&[id, Location::number(in_block)])
    }

    /// Code that asks for the whole block has its variables' offsets built in, so all must have moved alike.
    fn block_slot(&mut self, model: TlsModel) -> Result<Location> {
        let (old, new) = (self.old, self.new);
        match self.common_shift(
            |id| !new.is_exported(id),
            |old_id, id| offset_in_block(old, old_id) - offset_in_block(new, id),
        )? {
            Some(shift) if model == TlsModel::Dynamic => Ok(self.dynamic_slot(shift)),
            Some(shift) => {
                let wanted = Pointer::ThreadLocal(model, Some(TLS_BASE.offset(shift)));
                let slot = old.all_words().iter().find(|word| word.pointer == wanted && word.symbol == 0);
                slot.map_or_else(|| self.refuse_model(), |slot| Ok(Value::Module(slot.at).into()))
            }
            None => Ok(NOWHERE),
        }
    }

    /// How far the thread-locals `among` have all moved; refuses if there is no one answer.
    fn common_shift(&mut self, among: impl Fn(Id) -> bool, shift: impl Fn(Id, Id) -> i64) -> Result<Option<i64>> {
        let mut common = None;
        for id in self.new.of_class(Class::ThreadLocal).filter(|&id| among(id)) {
            let Some(old_id) = self.study.matching.old_of(id) else { return self.refuse_new(id).map(|()| None) };
            if *common.get_or_insert(shift(old_id, id)) != shift(old_id, id) {
                return self.refuse_moved().map(|()| None);
            }
            self.used.variables.push((old_id, id));
        }
        Ok(common.or(Some(0)))
    }

    fn imported_slot(&mut self, model: TlsModel, symbol: u32) -> Result<Location> {
        let own_slot =
            self.module_symbol(symbol).and_then(|symbol| self.module_slot(model, TlsVariable::Import(symbol)));
        let kinds: &[_] = match (own_slot, model) {
            (Some(slot), _) => return Ok(slot),
            (_, TlsModel::Dynamic) => &[ImportKind::TlsId, ImportKind::TlsOffset],
            (_, TlsModel::Static) => &[ImportKind::ThreadPointerOffset],
            (_, TlsModel::Descriptor) => return self.refuse_model(),
        };
        let values: Vec<_> = kinds.iter().map(|&kind| self.library_symbol(symbol, kind)).collect();
        Ok(self.image.slot(&values))
    }

    /// An executable's code has offsets from the thread pointer built in, with no relocation to show where.
    pub(super) fn check_thread_pointer(&mut self, function: Id) -> Result<()> {
        let (old, new) = (self.old, self.new);
        // Small positive offsets are the C library's own, such as the stack guard's.
        let uses_block = |found: iced_x86::Instruction| {
            let is_fixed = found.memory_base() == Register::None && found.memory_index() == Register::None;
            found.segment_prefix() == Register::FS && !(is_fixed && (1..4096).contains(&found.memory_displacement64()))
        };
        let Some(start) = block_start(new).filter(|_| new.instructions(new[function].span).any(uses_block)) else {
            return Ok(());
        };
        let moved = block_start(old).unwrap_or(0).wrapping_sub(start);
        let shift = self.common_shift(
            |_| true,
            |old_id, id| moved.wrapping_add(offset_in_block(old, old_id) - offset_in_block(new, id)),
        )?;
        if shift.is_some_and(|shift| shift != 0) { self.refuse_moved() } else { Ok(()) }
    }

    /// Where the block is, in an executable that has no `__tls_get_addr` to ask.
    fn static_block_start(&self) -> Option<i64> {
        block_start(self.old).filter(|_| self.old.dynamic.needed.is_empty())
    }

    /// Stands in for `__tls_get_addr` in a static executable, if that is the function's `name`.
    pub(super) fn static_tls_get_addr(&mut self, name: &str) -> Result<Option<Location>> {
        let Some(start) = self.static_block_start().filter(|_| name == "__tls_get_addr") else { return Ok(None) };
        let mut code = CodeAssembler::new(64)?;
        code.mov(rax, qword_ptr(0).fs())?;
        code.add(rax, qword_ptr(rdi + 8))?;
        code.add(rax, i32::try_from(start)?)?;
        code.ret()?;
        Ok(Some(Value::Image(self.image.code(name, code, Some(Vec::new()))?).into()))
    }

    fn refuse_new(&mut self, id: Id) -> Result<()> {
        let name = self.new[id].name();
        let violation = Violation::new(Rule::ThreadLocal, &name, format!("adds the thread-local `{name}`"));
        self.findings.refuse(violation.at(self.new.place(id)?).advise(NO_ROOM));
        Ok(())
    }

    fn refuse_moved(&mut self) -> Result<()> {
        let fault = "uses thread-locals by offsets that differ from those in the process";
        self.refuse(
            Rule::ThreadLocal,
            fault,
            "Keep every thread-local, in the same order; or declare them `extern` in a part.",
        )
    }

    fn refuse_model(&mut self) -> Result<Location> {
        let fault = "reaches a thread-local in another way than the module does";
        let advice = "Compile the patch with -ftls-model=global-dynamic -mtls-dialect=gnu.";
        self.refuse(Rule::ThreadLocal, fault, advice).map(|()| NOWHERE)
    }
}
