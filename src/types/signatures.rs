//! How the signatures of two functions, or of two function pointers, differ.

use super::abi::{Transport, transport};
use super::difference::{Aspect, Difference};
use super::graph::{Graph, Link, Via};
use super::model::{Kind, Signature, Type};
use super::table::{Cell, Fate, changed_row, side_by_side};
use crate::dwarf::{Language, Node};
use anyhow::Result;

impl<'a> Graph<'a> {
    pub fn of_functions(
        &mut self,
        old: Node<'a>,
        new: Node<'a>,
        links: &mut Vec<Link<'a>>,
    ) -> Result<Option<Difference>> {
        let (was, mut is) = (Signature::of(old)?, Signature::of(new)?);
        if !(was.is_prototype && is.is_prototype) {
            (is.parameters, is.variadic) = (was.parameters.clone(), was.variadic);
        }
        let names = [""].into_iter().chain(is.parameters.iter().map(|parameter| parameter.name.unwrap_or_default()));
        let mut fates = vec![Fate { was: None, same_type: false }; is.parameters.len() + 1];
        let mut rows = Vec::new();
        for (index, ((before, ty), name)) in was.types().zip(is.types()).zip(names).enumerate() {
            let same_type = self.agree(before, Via::new(name, ty), links)?;
            if same_type && let Some((before, after)) = changed_transport(before, ty)? {
                rows.extend(changed_row(&format!("passing of {ty}"), before, after));
            }
            fates[index] = Fate { was: Some(index), same_type };
        }
        let rest = |signature: &Signature| if signature.variadic { "..." } else { "none" };
        rows.extend(changed_row("more", rest(&was), rest(&is)));
        // `nocall` only marks a private function that the optimiser has fitted to its callers.
        if ![was.convention, is.convention].contains(&gimli::DW_CC_nocall) {
            rows.extend(changed_row("convention", was.convention.to_string(), is.convention.to_string()));
        }
        if was.parameters.len() == is.parameters.len() && rows.is_empty() && fates.iter().all(|fate| fate.same_type) {
            return Ok(None);
        }
        let mut comparison = side_by_side("parameter", signature_cells(&was), signature_cells(&is), &fates);
        comparison.rows.extend(rows);
        Ok(Some(Difference::new(Aspect::Signature, comparison)))
    }
}

/// A record can travel differently with the same fields: once it has a destructor, for instance.
fn changed_transport(old: Type, new: Type) -> Result<Option<(String, String)>> {
    let (Kind::Record(was), Kind::Record(is)) = (old.kind()?, new.kind()?) else { return Ok(None) };
    if was.size() != is.size() || is.0.language()? == Language::Rust {
        return Ok(None);
    }
    let describe = |transport| match transport {
        Transport::Eightbytes(classes) => format!("in registers {classes:?}").to_lowercase(),
        Transport::Memory => "in memory".into(),
        Transport::Reference => "by address".into(),
    };
    Ok(transport(old)?.map(describe).zip(transport(new)?.map(describe)).filter(|(old, new)| old != new))
}

fn signature_cells(signature: &Signature) -> Vec<Cell> {
    let result = Cell { order: i128::MAX, key: "result".into(), text: signature.result.to_string() };
    let parameters = signature.parameters.iter().zip(1..).map(|(parameter, order)| Cell {
        order,
        key: order.to_string(),
        text: parameter.ty.declare(parameter.name.unwrap_or_default()),
    });
    [result].into_iter().chain(parameters).collect()
}
