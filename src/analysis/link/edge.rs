//! Which item an address belongs to, where its neighbours could claim it and would bind it elsewhere.

use super::{Linker, Location, NOWHERE};
use crate::address::{FileAddress, Span};
use crate::analysis::bytes::is_text;
use crate::analysis::{edges, listed};
use crate::plan::Value;
use crate::program::flow::Evidence;
use crate::program::{Class, Id, Pointer, Reference, Region, Route, Use};
use crate::refusal::Rule;
use anyhow::Result;
use rustc_hash::FxHashSet;

/// An item that an address may be for; `None` is the unnamed constant that holds it.
type Reading = Option<Id>;

impl Linker<'_, '_, '_> {
    /// The address that an instruction of `function` holds.
    pub(super) fn address_in_code(&mut self, function: Id, reference: &Reference) -> Result<Location> {
        let address = reference.address;
        if let Use::Access(width) = reference.how {
            if reference.item.is_none() && self.new.constant_at(self.new.target(reference)).is_some() {
                self.reach_unnamed(Span::new(address, width.into()));
                return Ok(Value::Image(address).into());
            }
            return self.take(Some(function), reference.item, address);
        }
        let evidence = self.new.evidence(function, reference);
        if let Some(end) = self.table_end(function, reference, evidence)? {
            return Ok(end);
        }
        let (readings, chosen) = self.choose(function, reference, evidence)?;
        match chosen {
            Some(None) => match self.old_string(function, reference) {
                Some(string) => Ok(string),
                None => self.take(Some(function), None, address),
            },
            Some(reading) => self.take(Some(function), reading, address),
            None => self.undecided(&readings, address),
        }
    }

    fn choose(
        &self,
        function: Id,
        reference: &Reference,
        evidence: Evidence,
    ) -> Result<(Vec<Reading>, Option<Reading>)> {
        let readings = self.readings(reference.address, evidence)?;
        let chosen = match readings[..] {
            [] => Some(None),
            [only] => Some(only),
            _ => self.decide(function, reference, evidence, &readings),
        };
        Ok((readings, chosen))
    }

    /// The constants that `function` had best have copies of: among copies, every reading of an edge is right.
    pub(super) fn constants_to_copy(&self, function: Id) -> Result<FxHashSet<Id>> {
        let new = self.new;
        let is_only_read = |id: Id| {
            let reads = |(user, reference): (Id, &Reference)| {
                reference.how != Use::Address
                    || matches!(
                        new.evidence(user, reference),
                        Evidence::Offset(_) | Evidence::Indexed | Evidence::Limit
                    )
            };
            new[id].class == Class::Constant
                && (self.bound(id).is_none() || new.holders(id).next().is_none() && new.uses(id).all(reads))
        };
        let mut copies = FxHashSet::default();
        let is_to_constant =
            |reference: &&Reference| reference.how == Use::Address && new.is_in(reference.address, Region::Constant);
        for reference in new.references(function).iter().filter(is_to_constant) {
            if let (readings, None) = self.choose(function, reference, new.evidence(function, reference))?
                && readings.iter().flatten().all(|&id| is_only_read(id))
            {
                copies.extend(readings.into_iter().flatten());
            }
        }
        Ok(copies)
    }

    /// The address that a pointer in `holder` holds.
    pub(super) fn address_in_data(&mut self, holder: Span, address: FileAddress) -> Result<Location> {
        let new = self.new;
        let readings = self.readings(address, Evidence::None)?;
        // A pair of pointers to an array's start and end is all the evidence that data can give.
        let is_pointed_to =
            |id: Id| new.words(holder).iter().any(|word| word.pointer == Pointer::Address(new[id].span.start));
        let is_rival = |&id: &Id| new[id].span.end == address && is_pointed_to(id) && !self.is_string(id);
        let is_array_of_pointers = new.words(holder).len() > 4;
        if readings.len() > 1 && !is_array_of_pointers && readings[1..].iter().flatten().any(is_rival) {
            return self.undecided(&readings, address);
        }
        self.take(None, readings.first().copied().flatten(), address)
    }

    fn take(&mut self, function: Option<Id>, reading: Reading, address: FileAddress) -> Result<Location> {
        let Some(id) = reading else { return self.unnamed(function, address) };
        if self.new[id].class == Class::Constant && self.bound(id).is_none() {
            self.reach_own_neighbours(address)?;
        }
        self.item(id, address.since(self.new[id].span.start))
    }

    /// Among copies every reading is right, as long as each is there.
    pub(super) fn reach_own_neighbours(&mut self, address: FileAddress) -> Result<()> {
        for id in edges::neighbours(self.new, address, Evidence::None) {
            let is_own = self.new[id].class == Class::Constant && self.bound(id).is_none();
            if is_own
                && !self.reached.contains(&id)
                && self.new.users(id).any(|user| self.reached.contains(&user))
                    | (self.new.users(id).next().is_none() && self.new.holders(id).next().is_none())
                && edges::may_own(self.new, id, address)?
            {
                self.reach(id);
            }
        }
        Ok(())
    }

    /// What holds `address`, if anything does, and then the neighbours that would put it elsewhere.
    fn readings(&self, address: FileAddress, evidence: Evidence) -> Result<Vec<Reading>> {
        let new = self.new;
        let holder = new.item_at(address);
        let is_held = holder.is_some() || new.constant_at(new.resolve(address)).is_some();
        let mut readings = Vec::from_iter(is_held.then_some(holder));
        if holder.is_some_and(|id| new[id].class == Class::Code) {
            return Ok(readings);
        }
        for id in edges::neighbours(new, address, evidence) {
            let is_own_variable = new[id].class == Class::Variable && self.bound(id).is_none();
            let is_elsewhere =
                readings.iter().all(|&other| self.in_module(other, address) != self.in_module(Some(id), address));
            if (is_elsewhere || is_own_variable) && edges::may_own(new, id, address)? {
                readings.push(Some(id));
            }
        }
        Ok(readings)
    }

    /// Where in the module `address` is by this reading, if it is there at all.
    fn in_module(&self, reading: Reading, address: FileAddress) -> Option<FileAddress> {
        let id = reading?;
        Some(self.old[self.bound(id)?].span.start.offset(address.since(self.new[id].span.start)))
    }

    fn is_string(&self, id: Id) -> bool {
        let span = self.new[id].span;
        self.new.c_string(span.start).is_some_and(|string| string.len() as u64 == span.len() && is_text(string))
    }

    fn decide(&self, function: Id, reference: &Reference, evidence: Evidence, readings: &[Reading]) -> Option<Reading> {
        let (old, new, address) = (self.old, self.new, reference.address);
        if let Evidence::Offset(offset) = evidence {
            let used = edges::used_item(new, address, evidence);
            if readings.contains(&used) && (used.is_some() || offset >= 0) {
                return Some(used);
            }
        }
        let is_elsewhere =
            |other: &Reference| other.address != address || other.how != Use::Address || other.route != Route::Direct;
        let is_used_here = |reading: &Reading| {
            new.references(function)
                .iter()
                .any(|other| reading.is_some() && other.item == *reading && is_elsewhere(other))
        };
        // Compilers drop a static that nothing uses.
        let has_no_other_use = |reading: &Reading| {
            reading.is_some_and(|id| {
                !new.uses(id).any(|(_, other)| is_elsewhere(other))
                    && new.holders(id).next().is_none()
                    && !new.is_exported(id)
            })
        };
        let count = |references: &[Reference], to| {
            references.iter().filter(|other| other.how == Use::Address && Some(other.address) == to).count()
        };
        let before = self.counterpart(function).map_or(&[][..], |id| old.references(id));
        let is_padding = readings[0].is_none() && new.bytes(new.extent(address)).iter().all(|&byte| byte == 0);
        let times = count(new.references(function), Some(address));
        let holder = readings[0];
        // Where the old build has the same things side by side, its use of the address says nothing of the neighbour.
        let place_before = |reading: &Reading| {
            let place = reading.and_then(|id| {
                Some(old[self.study.matching.old_of(id)?].span.start.offset(address.since(new[id].span.start)))
            });
            let is_holder_there = |&place: &FileAddress| match holder {
                Some(id) => old.item_at(place).is_some_and(|other| self.study.matching.old_of(id) == Some(other)),
                None => !is_padding && old.item_at(place).is_none(),
            };
            place.filter(|place| *reading == holder || !is_holder_there(place))
        };
        let was_used = |reading: &Reading| count(before, place_before(reading)) > 0;
        let was_used_as_often = |reading: &Reading| count(before, place_before(reading)) >= times;
        let only = |test: &dyn Fn(&Reading) -> bool| match readings.iter().copied().filter(test).collect::<Vec<_>>()[..]
        {
            [only] => Some(only),
            _ => None,
        };

        if evidence == Evidence::Limit {
            return only(&is_used_here).or_else(|| only(&was_used));
        }
        let is_held = holder.map_or(!is_padding || evidence != Evidence::Indexed, |id| new[id].span.contains(address));
        let has_sign = |reading: &Reading| {
            reading.is_some_and(|id| !self.is_string(id))
                && (is_used_here(reading) || has_no_other_use(reading) || was_used(reading))
        };
        match only(&was_used).filter(was_used_as_often) {
            Some(reading) if is_held && reading == holder => return Some(holder),
            Some(reading) if has_no_other_use(&reading) || is_used_here(&reading) && !has_no_other_use(&holder) => {
                return Some(reading);
            }
            _ => {}
        }
        if !is_held {
            return only(&has_sign);
        }
        let is_constant = holder.is_none_or(|id| new[id].class == Class::Constant);
        let is_only_read_here = |reading: &Reading| !has_no_other_use(reading) && !was_used(reading);
        let is_plain = match evidence {
            Evidence::Indexed => readings[1..].iter().all(|reading| is_only_read_here(reading) || !has_sign(reading)),
            _ => {
                !readings[1..].iter().any(has_sign)
                    && (is_constant || has_no_other_use(&holder) || self.is_inside(holder, address))
            }
        };
        is_plain.then_some(holder)
    }

    /// Whether `address` is past the start of what holds it, where an array's end can be only by overshooting.
    fn is_inside(&self, holder: Reading, address: FileAddress) -> bool {
        holder.is_some_and(|id| self.new[id].span.start != address)
    }

    /// The old version of `function`, even of a clone or a cold part.
    pub(super) fn counterpart(&self, function: Id) -> Option<Id> {
        let namesake = || self.old.named(self.new[function].symbol()).next().map(|(id, _)| id);
        self.study.matching.old_of(function).or_else(namesake)
    }

    fn undecided(&mut self, readings: &[Reading], address: FileAddress) -> Result<Location> {
        if readings.iter().all(|&reading| self.in_module(reading, address).is_none()) {
            readings.iter().flatten().try_for_each(|&id| self.own(id).map(drop))?;
            return self.take(None, readings[0], address);
        }
        let names =
            listed(readings.iter().map(|reading| reading.map_or("a constant".into(), |id| self.new[id].name())));
        let fault = format!("takes an address at the edge of {names}, and they do not lie that way in the process");
        let advice = "Nothing shows which one is meant. Declare new variables after all others, or pass a length instead of an end.";
        self.refuse(Rule::Ambiguous, &fault, advice).map(|()| NOWHERE)
    }
}
