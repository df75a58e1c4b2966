//! What the body of a function declares, with all that is inlined into it.

use super::model::Type;
use super::rust::environment;
use crate::dwarf::Node;
use anyhow::Result;
use gimli::constants as dw;
use rustc_hash::FxHashSet;

#[derive(Default)]
pub(super) struct Body<'a> {
    /// The origins of the function and of those inlined into it.
    pub functions: Vec<Node<'a>>,
    pub locals: Vec<Local<'a>>,
}

/// A variable or a parameter; with no name, a function's result or a closure's captures.
#[derive(Clone, Copy)]
pub(super) struct Local<'a> {
    /// The origin of the function that declares it.
    pub function: Node<'a>,
    pub name: &'a str,
    pub ty: Type<'a>,
}

impl<'a> Body<'a> {
    /// Origins are read, not their instances, which may leave out what was optimised away.
    pub fn of(function: Node<'a>) -> Result<Self> {
        Self::without(function, &mut FxHashSet::default())
    }

    /// Leaves out the origins in `seen`, and adds the others to it.
    pub fn without(function: Node<'a>, seen: &mut FxHashSet<Node<'a>>) -> Result<Self> {
        let mut body = Self::default();
        let is_llvm = function.info().unit(function.unit())?.producer.contains("clang");
        for instance in [function].into_iter().chain(function.inlined_copies()?) {
            let origin = instance.origin()?;
            if seen.insert(origin) || instance == function {
                body.functions.push(origin);
                body.locals.push(Local { function: origin, name: "", ty: Type::of(origin)? });
                body.locals.extend(environment(origin)?.map(|ty| Local { function: origin, name: "", ty }));
                body.add_block(origin, origin)?;
            }
            // LLVM describes some variables only in the instance.
            if is_llvm && instance != origin {
                body.add_block(origin, instance)?;
            }
        }
        Ok(body)
    }

    fn add_block(&mut self, function: Node<'a>, block: Node<'a>) -> Result<()> {
        for child in block.children()? {
            match child.tag() {
                dw::DW_TAG_variable | dw::DW_TAG_formal_parameter if child.has(dw::DW_AT_type) => {
                    self.locals.push(Local { function, name: child.name().unwrap_or_default(), ty: Type::of(child)? });
                }
                dw::DW_TAG_lexical_block
                | dw::DW_TAG_try_block
                | dw::DW_TAG_catch_block
                | dw::DW_TAG_GNU_formal_parameter_pack => self.add_block(function, child)?,
                _ => {}
            }
        }
        Ok(())
    }
}
