//! Tells from a function's instructions whether it may use a type that DWARF does not tie to it.

use super::difference::{Aspect, Difference};
use super::model::{Kind, Type};
use crate::dwarf::Node;
use anyhow::Result;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

/// The numbers in a function's code that a layout or an enumerator could have put there.
#[derive(Default)]
pub(super) struct Numbers {
    /// Of loads and stores through a pointer, with how many there are of each.
    accessed: FxHashMap<u64, u32>,
    /// Added to a register with no access: how the address of a field is taken.
    added: FxHashSet<u64>,
    /// Compared, tested or stored.
    constants: FxHashSet<i64>,
    indexes: bool,
}

impl Numbers {
    pub fn of(function: Node) -> Result<Self> {
        let mut numbers = Self::default();
        for span in function.spans()? {
            let code = function.info().files().module().bytes(span).unwrap_or_default();
            for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
                numbers.note(&instruction);
            }
        }
        Ok(numbers)
    }

    /// The offsets that this code accesses and `new` does less often, provided that `new` has others instead.
    pub fn moved_accesses(&self, new: &Self) -> Vec<u64> {
        let surplus = |of: &Self, over: &Self| -> Vec<u64> {
            let more = of.accessed.iter().filter(|&(offset, count)| over.accessed.get(offset) < Some(count));
            more.map(|(&offset, _)| offset).collect()
        };
        if surplus(new, self).is_empty() { Vec::new() } else { surplus(self, new) }
    }

    fn note(&mut self, instruction: &Instruction) {
        let (mnemonic, base) = (instruction.mnemonic(), instruction.memory_base());
        if mnemonic == Mnemonic::Nop || instruction.op0_register() == Register::RSP {
            return;
        }
        for operand in 0..instruction.op_count() {
            if let Ok(value) = instruction.try_immediate(operand) {
                match mnemonic {
                    Mnemonic::Add | Mnemonic::Sub => self.added.insert(value),
                    _ => self.constants.insert(value as i32 as i64),
                };
            } else if instruction.op_kind(operand) == OpKind::Memory {
                let displacement = instruction.memory_displacement64();
                let in_frame = base == Register::RSP || (base == Register::RBP && (displacement as i64) < 0);
                if in_frame || instruction.segment_prefix() == Register::FS || base == Register::RIP {
                    continue;
                }
                if mnemonic == Mnemonic::Lea {
                    self.added.insert(displacement);
                } else {
                    self.indexes |= instruction.memory_index() != Register::None;
                    *self.accessed.entry(displacement).or_default() += 1;
                }
            }
        }
    }
}

/// Whether code that went from `old` to `new` may use the changed parts of a type.
pub(super) fn may_use(old: &Numbers, new: &Numbers, types: (Type, Type), difference: &Difference) -> Result<bool> {
    if let (Kind::Enum(was), Kind::Enum(is)) = (types.0.kind()?, types.1.kind()?) {
        return Ok(may_use_values(old, new, &renumbered(&was.enumerators()?, &is.enumerators()?)));
    }
    let (old_size, size) = (types.0.size()?.unwrap_or(0), types.1.size()?.unwrap_or(0));
    let is_changed = |offset: &u64| difference.bytes.iter().any(|bytes| bytes.contains(offset));
    let starts_field = |offset: &u64| difference.bytes.iter().any(|bytes| bytes.start == *offset);
    let has_size = |code: &Numbers, size| code.added.contains(&size) || code.constants.contains(&(size as i64));
    // A pointer into the middle, as container_of has, shifts every offset.
    let shifted = old.moved_accesses(new).iter().any(|offset| !new.accessed.contains_key(offset));
    let scales = has_size(new, size.trailing_zeros().into()) && !new.accessed.is_empty();
    let steps = new.indexes || has_size(new, size) || scales;
    Ok(new.accessed.keys().any(is_changed)
        || new.added.symmetric_difference(&old.added).any(|offset| *offset > 1 && starts_field(offset))
        || shifted
        || (size != old_size && steps)
        || (difference.aspect == Aspect::Vtable && !new.accessed.is_empty()))
}

/// The old and new values of enumerators whose old value now has another name. An enum that no
/// variable has may be only a list of constants, and editing one of those is an ordinary fix.
fn renumbered(old: &[(&str, i128)], new: &[(&str, i128)]) -> Vec<i64> {
    let old_values: FxHashMap<&str, i128> = old.iter().copied().collect();
    let arrivals = new.iter().filter(|&&(name, value)| old_values.get(name) != Some(&value));
    let taken: FxHashSet<i128> = arrivals.map(|&(_, value)| value).collect();
    let moved = new.iter().filter_map(|&(name, value)| Some([*old_values.get(name)?, value]));
    moved.filter(|[was, is]| was != is && taken.contains(was)).flatten().map(|value| value as i64).collect()
}

fn may_use_values(old: &Numbers, new: &Numbers, values: &[i64]) -> bool {
    let all =
        |code: &Numbers| code.constants.iter().copied().chain(code.added.iter().map(|&n| -(n as i32 as i64))).collect();
    let (was, is): (FxHashSet<i64>, FxHashSet<i64>) = (all(old), all(new));
    // A comparison may be off by one, and a set of values becomes a mask or a table.
    let shows = |number: i64, value: i64| {
        number >= 0 && (number.abs_diff(value) <= 1 || (0..63).contains(&value) && number >> value & 1 == 1)
    };
    // Values that are swapped leave the same numbers in the code, and a test for zero needs none.
    values.iter().any(|&value| value == 0 || new.indexes || was.union(&is).any(|&number| shows(number, value)))
}
