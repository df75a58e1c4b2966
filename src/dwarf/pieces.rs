//! What LLVM makes of a static whose address is not taken: it splits the fields, and shrinks each that takes two values.

use super::{Node, Reader, Storage};
use crate::address::FileAddress;
use gimli::{AttributeValue, Operation, constants as dw};

/// One bit that stands for a variable, or for a field of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag {
    /// In the variable.
    pub offset: u64,
    /// While the bit is clear, as it is at first, and once it is set.
    pub values: [u64; 2],
}

impl Node<'_> {
    /// As [`Self::storage`], but for a static that is split into its fields, the place of each.
    pub fn storages(self) -> Vec<Storage> {
        self.pieces().into_iter().map(|(_, storage)| storage).collect()
    }

    /// As [`Self::storages`], each with its offset in the variable.
    pub fn pieces(self) -> Vec<(u64, Storage)> {
        match self.storage() {
            Some(whole) if self.flags().is_empty() => vec![(0, whole)],
            _ => self.split().unwrap_or_default().into_iter().map(|(offset, storage, _)| (offset, storage)).collect(),
        }
    }

    pub fn flags(self) -> Vec<Flag> {
        self.split().unwrap_or_default().into_iter().filter_map(|(.., flag)| flag).collect()
    }

    /// `None` for any other location, such as that of a local whose value is the address of something else.
    fn split(self) -> Option<Vec<(u64, Storage, Option<Flag>)>> {
        let expression = self.value(dw::DW_AT_location)?.exprloc_value()?;
        let starts = [dw::DW_OP_addr, dw::DW_OP_addrx, dw::DW_OP_GNU_addr_index, dw::DW_OP_piece];
        expression.0.first().filter(|&&code| starts.contains(&gimli::DwOp(code)))?;
        let mut operations = expression.operations(self.unit.slot.encoding);
        let operations: Vec<_> = std::iter::from_fn(|| operations.next().ok()?).collect();
        let (mut pieces, mut offset) = (Vec::new(), 0u64);
        for piece in operations.split_inclusive(|operation| matches!(operation, Operation::Piece { .. })) {
            let (piece, size) = match piece {
                [piece @ .., Operation::Piece { size_in_bits, .. }] => (piece, size_in_bits / 8),
                whole => (whole, 0),
            };
            if let [first, rest @ ..] = piece {
                let address = match *first {
                    Operation::Address { address } => address,
                    Operation::AddressIndex { index } => self.unit.address(AttributeValue::DebugAddrIndex(index))?,
                    _ => return None,
                };
                let flag = if rest.is_empty() { None } else { Some(Flag { offset, values: flag_values(rest)? }) };
                pieces.extend((address != 0).then_some((offset, Storage::Static(FileAddress(address)), flag)));
            }
            offset = offset.wrapping_add(size);
        }
        Some(pieces)
    }
}

/// The expression is `bit * step + first`.
fn flag_values(operations: &[Operation<Reader>]) -> Option<[u64; 2]> {
    let [Operation::Deref { .. }, terms @ .., Operation::StackValue] = operations else { return None };
    let (step, first) = terms.split_at(terms.iter().position(|operation| *operation == Operation::Mul)?);
    let number = |operations: &[Operation<Reader>]| match *operations {
        [Operation::UnsignedConstant { value }, Operation::Not, ..] => Some(!value),
        [Operation::UnsignedConstant { value } | Operation::PlusConstant { value }, ..] => Some(value),
        [] => Some(0),
        _ => None,
    };
    let (step, first) = (number(step)?, number(&first[1..])?);
    Some([first, first.wrapping_add(step)])
}
