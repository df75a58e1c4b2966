//! The code that a change switches away from: where it is, and which of its functions can tail-call which.

use super::Session;
use super::journal::words;
use super::ledger::{Loaded, Purpose, Redirect};
use super::lookout::Zones;
use super::redirect::Pristine;
use super::x86::{Memory, Survey};
use anyhow::Result;
use hotfix_agent::{Class, Route};
use hotfix_injector::{Address, Mapping};
use std::collections::{BTreeMap, HashMap};
use std::mem::offset_of;
use std::ops::Range;

/// By the entries of the gated functions.
pub struct OldCode(BTreeMap<Address, Version>);

struct Version {
    survey: Survey,
    is_original: bool,
    class: Class,
    /// As in [`hotfix_agent::Entry`].
    tail_callers: u64,
}

struct View<'a> {
    pristine: Pristine<'a>,
    mappings: &'a [Mapping],
    image: Option<&'a Loaded>,
}

impl Memory for View<'_> {
    fn pristine(&self, range: Range<Address>) -> Result<Vec<u8>> {
        self.pristine.read(range)
    }

    fn is_writable(&self, at: Address) -> bool {
        Mapping::holding(self.mappings, at).is_none_or(|mapping| mapping.protection.write)
    }

    fn patch_function(&self, at: Address) -> Option<Range<Address>> {
        Some(self.image?.function_at(at)?.1.clone())
    }
}

impl OldCode {
    /// For the change that the ledger records. The same ledger always gives the same classes.
    pub fn survey(session: &Session) -> Result<Self> {
        let ledger = session.ledger();
        let owners = ledger.owners(&ledger.patches);
        let (mut versions, mut parts) = (BTreeMap::new(), HashMap::new());
        for &entry in ledger.change.iter().flat_map(|change| &change.gated) {
            let redirect = &ledger.redirects[&entry];
            let body = owners.get(&entry).and_then(|owner| Some((owner.patch.image, owner.body?.code)));
            let pristine = Pristine { process: session.process(), claims: &session.claims };
            let view = View { pristine, mappings: &session.mappings, image: body.map(|(it, _)| &ledger.images[it]) };
            let spans = match body.zip(view.image) {
                Some(((index, code), image)) => {
                    with_cold_parts(image, parts.entry(index).or_insert_with(|| cold_parts(image)), code)
                }
                None => redirect.spans.clone(),
            };
            let mut survey = Survey::new(spans, &view)?;
            if body.is_none() && redirect.copies_all {
                // The copy's branches to the entry stay in the copy.
                survey.targets.retain(|&target| target != entry);
            }
            versions
                .insert(entry, Version { survey, is_original: body.is_none(), class: Class::NONE, tail_callers: 0 });
        }
        Ok(Self(versions).classified())
    }

    fn classified(mut self) -> Self {
        // Sharing a class only makes a ticket slower to redeem.
        let mut classes = (Class::ANY.0 + 1..Class::COUNT).map(Class).cycle();
        let mut edges = Vec::new();
        for (&entry, Version { survey, .. }) in &self.0 {
            let callees: Vec<_> = survey.targets.iter().copied().filter(|to| self.0.contains_key(to)).collect();
            if survey.jumps_anywhere {
                edges.push((entry, Class::ANY, Vec::new()));
            } else if !callees.is_empty() {
                edges.extend(classes.next().map(|class| (entry, class, callees)));
            }
        }
        for (entry, class, callees) in edges {
            self.0.entry(entry).and_modify(|caller| caller.class = class);
            for callee in callees {
                self.0.entry(callee).and_modify(|callee| callee.tail_callers |= class.bit());
            }
        }
        self
    }

    /// Tells the gates about tail calls. They must not be pinning yet.
    pub fn publish(&self, session: &Session) -> Result<()> {
        self.0.iter().try_for_each(|(entry, version)| {
            let at = session.ledger().redirects[entry].route + offset_of!(Route, class) as u64;
            session.process().write(at, &words([version.class.0.into(), version.tail_callers]))
        })
    }

    pub fn zones(&self, session: &Session) -> Zones {
        let ledger = session.ledger();
        let ours = ledger.regions.iter().filter(|region| region.purpose != Purpose::Data);
        let probes = || ledger.probe_code.iter().map(|(code, _)| code.clone());
        let mut passages: Vec<_> = ours.map(|region| region.range.clone()).chain(probes()).collect();
        let mut old = Vec::new();
        for (&entry, version) in &self.0 {
            let redirect: &Redirect = &ledger.redirects[&entry];
            // A thread here may have come by a tail call from old code.
            passages.push(entry..redirect.site.at + 1);
            passages.extend(redirect.padding.as_ref().map(|padding| padding.range()));
            let is_copied = version.is_original && redirect.copies_all;
            old.extend(is_copied.then(|| (redirect.trampoline.clone(), (entry, version.class))));
            // A call that is still in the original of a copied loop comes back through the gate.
            let class = if is_copied { Class::ANY } else { version.class };
            old.extend(version.survey.spans.iter().map(|span| (span.clone(), (entry, class))));
        }
        let copies = ledger.redirects.values().filter(|redirect| redirect.copies_all);
        let elsewhere = copies.map(|redirect| (redirect.trampoline.clone(), ())).collect();
        let detours = probes().map(|code| (code, ())).collect();
        Zones { old: old.into_iter().collect(), elsewhere, detours, ..Zones::passages(passages) }
    }
}

/// The cold parts in a patch, by their [`stem`].
type ColdParts<'a> = HashMap<&'a str, Vec<Range<Address>>>;

fn cold_parts(image: &Loaded) -> ColdParts<'_> {
    let mut parts = ColdParts::new();
    for (name, range) in image.functions.iter().filter(|(name, _)| name.contains(".cold")) {
        parts.entry(stem(name)).or_default().push(range.clone());
    }
    parts
}

/// What `f`, `f.part.0.cold` and `f [clone .cold]` have in common.
fn stem(name: &str) -> &str {
    name.split_once('.').map_or(name, |(stem, _)| stem.trim_end_matches(" [clone "))
}

/// The image's function at `code`, and its cold parts, which a jump table may be the only way to.
fn with_cold_parts(image: &Loaded, parts: &ColdParts, code: Address) -> Vec<Range<Address>> {
    let Some((name, body)) = image.function_at(code) else { return vec![code..code] };
    [body].into_iter().chain(parts.get(stem(name)).into_iter().flatten()).cloned().collect()
}
