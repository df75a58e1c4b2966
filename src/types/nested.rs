//! Where a record differs, counting the changes inside the members that it holds by value.

use super::difference::{Aspect, Difference, extent};
use super::graph::{Graph, PairId};
use super::model::{Kind, TOO_DEEP};
use crate::dwarf::MAX_DEPTH;
use crate::refusal::Comparison;
use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

/// A member with more changed places counts as changed throughout; nesting could otherwise multiply them without end.
const MAX_PLACES: usize = 64;

#[derive(Default)]
pub(super) struct Nested(FxHashMap<PairId, Option<Difference>>);

impl Nested {
    pub fn difference(&mut self, graph: &mut Graph, id: PairId) -> Result<Option<Difference>> {
        self.within(graph, id, 0)
    }

    fn within(&mut self, graph: &mut Graph, id: PairId, depth: usize) -> Result<Option<Difference>> {
        ensure!(depth < MAX_DEPTH, TOO_DEEP);
        if let Some(known) = self.0.get(&id) {
            return Ok(known.clone());
        }
        let pair = graph.examine(id)?;
        let (mut difference, links) = (pair.difference.clone(), pair.links.clone());
        let Kind::Record(record) = pair.new.kind()? else { return Ok(difference) };
        for link in links.into_iter().filter(|link| !link.via.through_pointer) {
            let Some(inner) = self.within(graph, link.to, depth + 1)? else { continue };
            let unchanged = || Difference::new(Aspect::Fields, Comparison { key: String::new(), rows: Vec::new() });
            let bytes = &mut difference.get_or_insert_with(unchanged).bytes;
            for field in record.layout()?.fields.iter().filter(|field| field.name == link.via.name) {
                let shift = |offset: u64| offset.saturating_add(field.offset());
                if matches!(field.ty.kind()?, Kind::Record(_)) && (1..=MAX_PLACES).contains(&inner.bytes.len()) {
                    bytes.extend(inner.bytes.iter().map(|place| shift(place.start)..shift(place.end)));
                } else {
                    bytes.push(extent(field)?);
                }
            }
        }
        self.0.insert(id, difference.clone());
        Ok(difference)
    }
}
