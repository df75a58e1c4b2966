//! Which functions and data differ, once each address is replaced by what it names.
//!
//! Matched functions and variables compare by identity wherever they are mentioned. Everything else
//! (constants, clones, tables) compares by content, so a change in it spreads to all that use it.

use super::bytes::{is_text, location, same_outside, same_plain_constant};
use super::matching::Matching;
use super::{blocks, edges, lines};
use crate::address::{FileAddress, Span};
use crate::bundle::Libraries;
use crate::elf::EncodedPointer;
use crate::plan::Reason;
use crate::program::flow::Evidence;
use crate::program::{Class, Id, Pointer, Program, Reference, Region, Route, Target, TlsVariable, Use, Word, names};
use anyhow::Result;
use rustc_hash::FxHashMap;

/// An old and a new thing to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Items(Id, Id),
    /// Constants that hold pointers, and that at least one side has no name for.
    Bytes(Span, Span),
    /// What follows two pieces of unnamed tables.
    Rest(Span, Span),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// Its own bytes differ.
    Own,
    ExceptionTable,
    /// Where the old one names the first, the new one names the second.
    Names(Target, Target),
    /// It depends on this other node.
    Through(usize),
}

pub struct Diff<'p, 'a> {
    old: &'p Program<'a>,
    new: &'p Program<'a>,
    matching: &'p Matching,
    libraries: &'p Libraries,
    index: FxHashMap<Node, usize>,
    nodes: Vec<Node>,
    causes: Vec<Option<Cause>>,
    /// A node, and one that depends on it.
    edges: Vec<(usize, usize)>,
    /// The node that is being compared.
    current: usize,
}

impl<'p, 'a> Diff<'p, 'a> {
    /// Compares each of `pairs`, and all that they depend on.
    pub fn new(
        old: &'p Program<'a>,
        new: &'p Program<'a>,
        matching: &'p Matching,
        libraries: &'p Libraries,
        pairs: impl Iterator<Item = (Id, Id)>,
    ) -> Result<Self> {
        let (index, nodes, causes, edges) = Default::default();
        let mut diff = Self { old, new, matching, libraries, index, nodes, causes, edges, current: 0 };
        diff.index.reserve(new.ids().count());
        pairs.for_each(|(old, new)| _ = diff.add(Node::Items(old, new)));
        // Crafted tables could pair every constant with every other.
        let limit = (old.binary.data().len() + new.binary.data().len()) / 8;
        while let Some(&node) = diff.nodes.get(diff.current) {
            anyhow::ensure!(diff.nodes.len() <= limit, "the two files' constants refer to each other without end");
            let cause = match node {
                Node::Items(old, new) if diff.new[new].class == Class::Code => diff.compare_code(old, new)?,
                Node::Items(old, new) => diff.compare_data(old, new)?,
                Node::Bytes(old, new) => diff.compare_bytes(old, new, Vec::new())?,
                Node::Rest(old, new) => diff.compare_rest(old, new),
            };
            diff.causes.push(cause);
            diff.current += 1;
        }
        diff.spread();
        Ok(diff)
    }

    fn spread(&mut self) {
        self.edges.sort_unstable();
        let mut changed: Vec<_> = (0..self.nodes.len()).filter(|&node| self.causes[node].is_some()).collect();
        let mut next = 0;
        while let Some(&node) = changed.get(next) {
            next += 1;
            let edges = &self.edges[self.edges.partition_point(|&(from, _)| from < node)..];
            for &(_, dependent) in edges.iter().take_while(|&&(from, _)| from == node) {
                if self.causes[dependent].is_none() {
                    self.causes[dependent] = Some(Cause::Through(node));
                    changed.push(dependent);
                }
            }
        }
    }

    /// Why two items that were compared differ.
    pub fn cause(&self, old: Id, new: Id) -> Option<Cause> {
        self.causes[*self.index.get(&Node::Items(old, new))?]
    }

    pub fn node(&self, index: usize) -> Node {
        self.nodes[index]
    }

    /// Everything that was compared.
    pub fn results(&self) -> impl Iterator<Item = (Node, Option<Cause>)> {
        self.nodes.iter().copied().zip(self.causes.iter().copied())
    }

    pub fn reason(&self, cause: Cause) -> Reason {
        let constant = |address| match self.new.item_at(address) {
            Some(id) => format!("`{}`", self.new[id].name()),
            None if self.new.c_string(address).is_some_and(is_text) => "a string".into(),
            None => "a constant".into(),
        };
        match cause {
            Cause::ExceptionTable => Reason::ExceptionTable,
            Cause::Names(_, Target::Unnamed(address)) => Reason::Constant(constant(address)),
            Cause::Through(node) => match (self.nodes[node], self.causes[node]) {
                (Node::Items(_, id), Some(inner)) if names::is_cold(self.new[id].symbol()) => self.reason(inner),
                (Node::Items(_, id), _) if self.new[id].class == Class::Code => Reason::Callee(self.new[id].name()),
                (Node::Items(_, id), _) => Reason::Constant(constant(self.new[id].span.start)),
                (Node::Bytes(..) | Node::Rest(..), _) => Reason::Constant("a table".into()),
            },
            Cause::Own | Cause::Names(..) => Reason::Code,
        }
    }

    fn add(&mut self, node: Node) -> usize {
        *self.index.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        })
    }

    /// Makes the current node differ if `node` does. For now they count as the same.
    fn depend_on(&mut self, node: Node) -> bool {
        let node = self.add(node);
        self.edges.push((node, self.current));
        true
    }

    fn compare_code(&mut self, old_id: Id, new_id: Id) -> Result<Option<Cause>> {
        let (old, new) = (self.old, self.new);
        let (old_span, new_span) = (old[old_id].span, new[new_id].span);
        let fields = new.references(new_id).iter().map(|reference| Span::new(reference.at, reference.form.width()));
        let same_bytes = old_span.len() == new_span.len()
            && (same_outside(old.bytes(old_span), new.bytes(new_span), new_span.start, fields)
                || lines::only_lines_moved((old, old_id), (new, new_id))?);
        if !same_bytes {
            return Ok(Some(Cause::Own));
        }
        let mut old_references = old.references(old_id).iter().peekable();
        for reference in new.references(new_id) {
            let at = old_span.start.offset(reference.at.since(new_span.start));
            while old_references.next_if(|other| other.at < at).is_some() {}
            let Some(other) = old_references.next_if(|other| other.at == at) else { return Ok(Some(Cause::Own)) };
            // A stub or a slot leads to an item's start, which saves following it.
            let is_same_item = |id: Id| {
                matches!(new[id].class, Class::Code | Class::Variable)
                    && (reference.is_branch() || other.route == reference.route)
                    && other.item.and_then(|item| self.matching.new_of(item)) == Some(id)
            };
            if reference.route != Route::Direct && reference.item.is_some_and(is_same_item) {
                continue;
            }
            let is_location = |program, it: &Reference| it.item.is_none() && location(program, it.address).is_some();
            if reference.how == Use::Address && is_location(new, reference) && is_location(old, other) {
                continue;
            }
            let targets = (old.target(other), new.target(reference));
            if !self.same_target(targets, reference.how)? && !self.same_edge(other, (new_id, reference))? {
                return Ok(Some(Cause::Names(targets.0, targets.1)));
            }
            self.depend_on_whole_table(other, (new_id, reference));
        }
        Ok((!self.same_exception_tables(old_id, new_id)?).then_some(Cause::ExceptionTable))
    }

    /// An unnamed table may be read on past an entry whose address other code takes. C's are only the compiler's own,
    /// which it indexes; Rust's are any `const`, and are passed on as slices too.
    fn depend_on_whole_table(&mut self, other: &Reference, (function, reference): (Id, &Reference)) {
        let (old, new) = (self.old, self.new);
        if (reference.how, reference.route, reference.item) == (Use::Address, Route::Direct, None)
            && blocks::is_in_table(new, reference.address)
            && (new.is_rust(Some(function)) || new.evidence(function, reference) == Evidence::Indexed)
        {
            self.depend_on(Node::Rest(old.extent(other.address), new.extent(reference.address)));
        }
    }

    /// Makes the current node depend on the pieces that follow these.
    fn compare_rest(&mut self, old: Span, new: Span) -> Option<Cause> {
        let (old, new) = blocks::continuation((self.old, old), (self.new, new))?;
        self.depend_on(Node::Bytes(old, new));
        self.depend_on(Node::Rest(old, new));
        None
    }

    fn same_edge(&mut self, old: &Reference, (function, new): (Id, &Reference)) -> Result<bool> {
        if new.how != Use::Address || new.route != Route::Direct {
            return Ok(false);
        }
        let Some(owner) = self.shared_owner(old.address, new.address)? else { return Ok(false) };
        // To count a change as none is the worse mistake, so it takes some sign that the neighbour is meant.
        let (program, evidence) = (self.new, self.new.evidence(function, new));
        let is_meant = match edges::used_item(program, new.address, evidence) {
            Some(used) => used == owner.1,
            None if evidence == Evidence::Limit => true,
            None if program.constant_at(program.target(new)).is_some() => false,
            None => new.item.is_none() || program.users(owner.1).all(|user| user == function),
        };
        Ok(is_meant && self.same_items(owner, Use::Address))
    }

    /// Matched neighbours from which both addresses are the same distance, as the ends of an array are.
    fn shared_owner(&self, old: FileAddress, new: FileAddress) -> Result<Option<(Id, Id)>> {
        for id in edges::neighbours(self.new, new, Evidence::None) {
            let is_aligned = |&other: &Id| old.since(self.old[other].span.start) == new.since(self.new[id].span.start);
            if let Some(other) = self.matching.old_of(id).filter(is_aligned)
                && edges::may_own(self.new, id, new)?
            {
                return Ok(Some((other, id)));
            }
        }
        Ok(None)
    }

    fn same_exception_tables(&mut self, old_id: Id, new_id: Id) -> Result<bool> {
        // A table that cannot be read is refused later, if its function is needed.
        let (Ok(olds), Ok(news)) = (self.old.exception_tables(old_id), self.new.exception_tables(new_id)) else {
            return Ok(self.old.exception_tables(old_id).is_err() && self.new.exception_tables(new_id).is_err());
        };
        for (old, new) in olds.iter().zip(&news) {
            let fields = new.types.iter().map(|pointer| Span::new(pointer.at, pointer.form.width()));
            if old.types.len() != new.types.len()
                || !same_outside(self.old.bytes(old.span), self.new.bytes(new.span), new.span.start, fields)
            {
                return Ok(false);
            }
            for (&old, &new) in old.types.iter().zip(&new.types) {
                // clang's slots for types have no symbols, so it is what they hold that counts.
                let held = |program: &Program, pointer: EncodedPointer| {
                    program.word_at(pointer.target).filter(|_| pointer.is_indirect).copied().unwrap_or(pointer.into())
                };
                if !self.same_word(&held(self.old, old), &held(self.new, new))? {
                    return Ok(false);
                }
            }
        }
        Ok(olds.len() == news.len())
    }

    fn compare_data(&mut self, old_id: Id, new_id: Id) -> Result<Option<Cause>> {
        let (old, new) = (self.old[old_id].span, self.new[new_id].span);
        if old.len() != new.len() {
            return Ok(Some(Cause::Own));
        }
        let Some(cause) = self.compare_bytes(old, new, Vec::new())? else { return Ok(None) };
        let moved = lines::moved_fields((self.old, old_id), (self.new, new_id))?;
        if moved.is_empty() { Ok(Some(cause)) } else { self.compare_bytes(old, new, moved) }
    }

    /// Bytes that one side lacks count as zero. The new side's fields in `noise` do not count.
    fn compare_bytes(&mut self, old_span: Span, new_span: Span, mut noise: Vec<Span>) -> Result<Option<Cause>> {
        let (old, new) = (self.old, self.new);
        let in_old = |at: FileAddress| old_span.start.offset(at.since(new_span.start));
        let words = new.words(new_span).iter().filter(|word| !word.guessed);
        noise.extend(words.clone().filter_map(|word| location(old, in_old(word.at)).and(location(new, word.at))));
        noise.sort_unstable();
        let mut fields: Vec<_> = words.clone().map(Word::span).chain(noise.iter().copied()).collect();
        fields.sort_unstable();
        let has_partner = |word: &Word| new.word_at(new_span.start.offset(word.at.since(old_span.start))).is_some();
        if !old.words(old_span).iter().all(|word| word.guessed || has_partner(word))
            || !same_outside(old.bytes(old_span), new.bytes(new_span), new_span.start, fields.into_iter())
        {
            return Ok(Some(Cause::Own));
        }
        for word in words.filter(|word| noise.binary_search_by_key(&word.at, |field| field.start).is_err()) {
            let Some(other) = old.word_at(in_old(word.at)).filter(|other| other.form == word.form) else {
                return Ok(Some(Cause::Own));
            };
            if !self.same_word(other, word)? {
                return Ok(Some(Cause::Names(old.follow(other), new.follow(word))));
            }
        }
        Ok(None)
    }

    fn same_word(&mut self, old: &Word, new: &Word) -> Result<bool> {
        if self.same_target((self.old.follow(old), self.new.follow(new)), Use::Address)? {
            return Ok(true);
        }
        let (Pointer::Address(old), Pointer::Address(new)) = (old.pointer, new.pointer) else { return Ok(false) };
        let is_end = |&(_, id): &(Id, Id)| self.new[id].class == Class::Variable && self.new[id].span.end == new;
        Ok(self.shared_owner(old, new)?.filter(is_end).is_some())
    }

    fn same_target(&mut self, targets: (Target, Target), how: Use) -> Result<bool> {
        let (old, new) = (self.old, self.new);
        if let (Some(old_start), Some(new_start)) = (old.constant_at(targets.0), new.constant_at(targets.1)) {
            return Ok(self.same_constant(targets, old_start, new_start, how));
        }
        Ok(match targets {
            (_, Target::Import(symbol, _)) if self.libraries.provides(new.import_name(symbol)) => false,
            (Target::Item(a, a_offset), Target::Item(b, b_offset)) if a_offset == b_offset => {
                let is_inside_code = new[b].class == Class::Code && b_offset != 0;
                if is_inside_code { self.depend_on(Node::Items(a, b)) } else { self.same_items((a, b), how) }
            }
            (Target::Resolved(a), Target::Resolved(b)) => self.same_items((a, b), how),
            (Target::Import(a, a_addend), Target::Import(b, b_addend)) => {
                (old.import_name(a), a_addend) == (new.import_name(b), b_addend)
            }
            // What the module has, an excerpt of it imports.
            (Target::Item(a, offset), Target::Import(b, addend)) => {
                offset == addend && old[a].is_named(new.import_name(b))
            }
            (Target::Resolved(a), Target::Import(b, 0)) => old[a].is_named(new.import_name(b)),
            (Target::Unnamed(a), Target::Unnamed(b)) => {
                let is_code_end = |program: &Program, at: FileAddress| program.is_in(at.offset(-1), Region::Code);
                old.marker(a) == new.marker(b) || is_code_end(old, a) && is_code_end(new, b)
            }
            (Target::ThreadLocal(a_model, a), Target::ThreadLocal(b_model, b)) if a_model == b_model => match (a, b) {
                (Some(TlsVariable::Item(a, a_offset)), Some(TlsVariable::Item(b, b_offset))) => {
                    a_offset == b_offset && self.matching.new_of(a) == Some(b)
                }
                (Some(TlsVariable::Import(a)), Some(TlsVariable::Import(b))) => {
                    old.import_name(a) == new.import_name(b)
                }
                (a, b) => a.is_none() && b.is_none(),
            },
            _ => false,
        })
    }

    fn same_items(&mut self, (old, new): (Id, Id), how: Use) -> bool {
        let (class, counterpart) = (self.new[new].class, self.matching.new_of(old));
        match class {
            _ if self.old[old].class != class => false,
            Class::Constant => self.depend_on(Node::Items(old, new)),
            _ if counterpart == Some(new) => true,
            Class::Code => {
                // Programs compare the addresses of functions, but Rust promises nothing about them.
                let is_another =
                    counterpart.is_some() && how == Use::Address && !names::is_rust(self.new[new].symbol());
                !is_another
                    && counterpart.is_none_or(|counterpart| self.depend_on(Node::Items(old, counterpart)))
                    && self.depend_on(Node::Items(old, new))
            }
            _ => false,
        }
    }

    fn same_constant(&mut self, targets: (Target, Target), old: FileAddress, new: FileAddress, how: Use) -> bool {
        let in_rust = self.new.is_rust(match self.nodes[self.current] {
            Node::Items(_, id) => Some(id),
            Node::Bytes(..) | Node::Rest(..) => None,
        });
        // Programs compare the addresses of their named constants, so all users must agree on which one they have.
        let (old_item, new_item) = (targets.0.item(), targets.1.item());
        let is_counterpart = new_item.is_some() && old_item.and_then(|id| self.matching.new_of(id)) == new_item;
        let has_identity =
            |program: &Program, id: Option<Id>| id.is_some_and(|id| names::has_identity(program[id].symbol()));
        let spans = match (how, targets) {
            (Use::Access(width), _) => (Span::new(old, width.into()), Span::new(new, width.into())),
            _ if !is_counterpart && (has_identity(self.old, old_item) || has_identity(self.new, new_item)) => {
                return false;
            }
            (_, (Target::Item(a, a_offset), Target::Item(b, b_offset))) if a_offset == b_offset => {
                return self.depend_on(Node::Items(a, b));
            }
            _ => (self.old.constant_extent(old, in_rust), self.new.constant_extent(new, in_rust)),
        };
        if self.new.words(spans.1).is_empty() && self.old.words(spans.0).iter().all(|word| word.guessed) {
            return same_plain_constant((self.old, spans.0), (self.new, spans.1), in_rust);
        }
        // Where a table ends is known only if its neighbour is used, which may differ between builds.
        let is_exact = spans.0.len() == spans.1.len() || location(self.new, new).is_some();
        let ends_alike = |program: &Program, span: Span, shorter: u64| {
            let tail = Span { start: span.start.offset(shorter as i64), ..span };
            program.words(tail).iter().all(|word| word.guessed) && program.bytes(tail).iter().all(|&byte| byte == 0)
        };
        let shorter = spans.0.len().min(spans.1.len());
        let length = match is_exact || ends_alike(self.old, spans.0, shorter) && ends_alike(self.new, spans.1, shorter)
        {
            true => shorter,
            false => spans.0.len().max(spans.1.len()),
        };
        self.depend_on(Node::Bytes(Span::new(old, length), Span::new(new, length)))
    }
}
