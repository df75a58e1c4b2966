//! The layer that patches and probes share: making a function's calls go elsewhere.

use super::Session;
use super::journal::words;
use super::ledger::{Home, Ledger, Redirect, Splice};
use super::ranges::Claims;
use super::x86::{self, Function, JUMP, Reach, Site, Stubs};
use crate::address::Span;
use crate::plan::{self, Original};
use crate::refusal::{Rule, Violation};
use anyhow::Result;
use hotfix_agent::Route;
use hotfix_injector::{Address, Mapping, Module, Process};
use std::ops::Range;

/// How much is left free above the heap: all that a jump can reach, unless the function would be refused. A heap
/// that meets an island goes on in mappings of its own.
const HEAP_ROOM: [u64; 2] = [1 << 32, 1 << 30];

/// Why a function cannot be redirected.
pub type Obstacle = Box<Violation>;

/// The module's code as it was before any jump was written.
pub(super) struct Pristine<'a> {
    pub process: &'a Process,
    pub claims: &'a Claims,
}

impl Pristine<'_> {
    pub fn read(&self, range: Range<Address>) -> Result<Vec<u8>> {
        let mut bytes = self.process.read_vec(range.start, range.end.0.saturating_sub(range.start.0) as usize)?;
        self.claims.restore(range.start, &mut bytes);
        Ok(bytes)
    }

    /// The function, if the process runs the very bytes that `original` was made from.
    pub fn function(&self, module: &Module, original: &Original) -> Result<Result<Function, Obstacle>> {
        let spans = spans_of(module, original);
        let is_inside = |span: &Range<Address>| module.range.start <= span.start && span.end <= module.range.end;
        let code = spans.iter().filter(|span| is_inside(span)).map(|span| self.read(span.clone()));
        let mut code = code.collect::<Result<Vec<_>>>()?;
        if code.len() < spans.len() || plan::digest(code.iter().map(Vec::as_slice)) != original.digest {
            return Ok(Err(altered(&original.name)));
        }
        let (body, mut bytes) = (&spans[0], code.swap_remove(0));
        let len = bytes.len();
        bytes.extend(self.read(body.end..body.end + JUMP).unwrap_or_default());
        let padding = original.padding.iter().map(|&span| place(module, span)).filter(is_inside);
        let padding: Vec<_> = padding.filter_map(|span| Some((span.start, self.read(span).ok()?))).collect();
        let landings = original.landings.iter().map(|landing| module.bias + landing.0).collect();
        Ok(Ok(Function::new(body.start, bytes, len, spans.len() > 1, landings, &padding)))
    }
}

impl Session<'_> {
    /// Prepares to redirect a function, unless that has been done, and returns its entry: its key in the ledger.
    /// None of the module's code changes yet.
    pub fn redirect(&mut self, module: &Module, original: &Original) -> Result<Result<Address, Obstacle>> {
        let pristine = Pristine { process: self.process(), claims: &self.claims };
        match pristine.function(module, original)? {
            Ok(function) => self.redirect_all(module, &[(original, function)]).map(|made| made.map(|made| made[0])),
            Err(obstacle) => Ok(Err(obstacle)),
        }
    }

    /// The same for functions that have been verified.
    pub(super) fn redirect_all(
        &mut self,
        module: &Module,
        functions: &[(&Original, Function)],
    ) -> Result<Result<Vec<Address>, Obstacle>> {
        let agent = self.agent(Some(&module.range))?.function("hotfix_gate")?;
        let inode = Mapping::holding(&self.mappings, module.range.start).map_or(0, |mapping| mapping.inode);
        let home = Home { path: module.path.to_string_lossy().into_owned(), inode };
        self.ledger_mut().modules.insert(module.range.start, home);
        let mut entries = Vec::new();
        for (original, function) in functions {
            let entry = module.bias + original.body.start.0;
            if !self.ledger().redirects.contains_key(&entry) {
                let Some(redirect) = self.make_redirect(module, original, function, agent)? else {
                    return Ok(Err(no_site(&original.name)));
                };
                redirect.claim(&mut self.claims);
                self.ledger_mut().redirects.insert(entry, redirect);
            }
            entries.push(entry);
        }
        Ok(Ok(entries))
    }

    /// Gives each function's calls to a probe first, or no longer. The probe is entered as the function would be,
    /// and must go on to the `next` of the function's route. A thread may be in it for any time after its removal.
    pub fn intercept(&mut self, probes: impl IntoIterator<Item = (Address, Option<Address>)>) -> Result<()> {
        let ledger = self.ledger_mut();
        for (entry, probe) in probes {
            if let Some(redirect) = ledger.redirects.get_mut(&entry) {
                redirect.probe = probe;
                ledger.unsettled.insert(entry);
            }
        }
        self.commit()?;
        self.reroute()?;
        self.tidy()
    }

    fn make_redirect(
        &mut self,
        module: &Module,
        original: &Original,
        function: &Function,
        agent: Address,
    ) -> Result<Option<Redirect>> {
        let mut room = Address(0)..Address(0);
        let sites = function.sites(|range| self.claims.is_free(range));
        for (heap_room, site) in HEAP_ROOM.into_iter().flat_map(|room| sites.iter().map(move |site| (room, site))) {
            let len = Stubs::room(function, site)?;
            if len > room.end - room.start {
                let start = self.allocate_code(Some(&module.range), len, Stubs::ALIGNMENT)?;
                room = start..start + len;
            }
            let hop = match &site.reach {
                Reach::Near | Reach::Overwrite => None,
                Reach::Padding(padding) => Some(*padding),
                Reach::Pun { window, .. } => match self.find_island(window, room.start, heap_room)? {
                    None => continue,
                    island => island,
                },
            };
            let route = self.allocate_data(size_of::<Route>() as u64, 8)?;
            let stubs = Stubs::new(function, site, room.start, route, agent)?;
            let trampoline = stubs.trampoline.0;
            self.process()
                .write(route, &words([trampoline, trampoline, trampoline, self.journal.control().0, 0, 0]))?;
            self.process().write(room.start, &stubs.bytes)?;
            let end = room.start + stubs.bytes.len() as u64;
            return self.describe(module, original, site, hop, route, (stubs, end)).map(Some);
        }
        Ok(None)
    }

    fn describe(
        &self,
        module: &Module,
        original: &Original,
        site: &Site,
        hop: Option<Address>,
        route: Address,
        (stubs, end): (Stubs, Address),
    ) -> Result<Redirect> {
        let pristine = Pristine { process: self.process(), claims: &self.claims };
        let splice = |at, jump: Vec<u8>| -> Result<_> {
            Ok(Splice { at, original: pristine.read(at..at + jump.len() as u64)?, jump })
        };
        let (padding, island) = match (hop, &site.reach) {
            (Some(island), Reach::Pun { .. }) => {
                self.process().write(island, &x86::jump(island, stubs.undo)?)?;
                (None, Some(island))
            }
            (Some(padding), _) => (Some(splice(padding, x86::jump(padding, stubs.undo)?)?), None),
            (None, _) => (None, None),
        };
        // An island is too far off to reach every patch.
        let last_jump = hop.unwrap_or(site.at);
        let can_steer = site.needs_no_undo() && island.is_none() && x86::in_one_line(last_jump, JUMP);
        let entry = module.bias + original.body.start.0;
        let before_undo = hop.into_iter().chain([stubs.undo]).map(|at| (at, site.at));
        Ok(Redirect {
            name: original.name.clone(),
            module: module.range.start,
            spans: spans_of(module, original),
            site: splice(site.at, site.jump_to(hop.unwrap_or(stubs.undo))?)?,
            site_end: site.claim().end,
            needs_stop: site.reach == Reach::Overwrite,
            padding,
            island,
            steer: if can_steer { last_jump } else { stubs.steer },
            route,
            gate: stubs.gate,
            trampoline: stubs.trampoline..end,
            copies_all: site.copies_all,
            copies: stubs.copies,
            hops: before_undo.chain([(stubs.steer, entry), (stubs.gate, entry)]).collect(),
            probe: None,
        })
    }
}

impl Redirect {
    fn claim(&self, claims: &mut Claims) {
        claims.add(self.site.at..self.site_end, &self.site.original);
        self.padding.iter().for_each(|padding| claims.add(padding.range(), &padding.original));
        self.island.iter().for_each(|&island| claims.add(island..island + JUMP, &[]));
    }
}

impl Ledger {
    pub(super) fn claims(&self) -> Claims {
        let mut claims = Claims::default();
        self.redirects.values().for_each(|redirect| redirect.claim(&mut claims));
        claims
    }
}

pub(super) fn place(module: &Module, span: Span) -> Range<Address> {
    span.at(module.bias)
}

fn spans_of(module: &Module, original: &Original) -> Vec<Range<Address>> {
    [&original.body].into_iter().chain(&original.parts).map(|&span| place(module, span)).collect()
}

pub(super) fn altered(name: &str) -> Obstacle {
    let summary = format!("was checked against other code than the process runs for `{name}`");
    Violation::new(Rule::Target, name, summary)
        .because("A breakpoint, a uprobe or another tool has changed the function in memory.")
        .advise("Remove that change, and try again.")
        .into()
}

pub(super) fn no_site(name: &str) -> Obstacle {
    Violation::new(Rule::Unsupported, name, format!("needs a jump in `{name}`, which has no room for one"))
        .because("The function is too short, or is entered within its first bytes, and has no padding nearby.")
        .advise(format!("Fix its callers instead, and leave it alone with --skip '{name}'."))
        .into()
}
