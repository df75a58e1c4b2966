//! What the journal records. Any change to these types needs a new [`super::journal::VERSION`].

use crate::plan::Digest;
use anyhow::{Result, ensure};
use hotfix_injector::Address;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::Range;

/// Nothing in it is ever unmapped or used for another purpose, so no stale pc or pointer can go astray.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub regions: Vec<Region>,
    /// One for each build of hotfix that has been here.
    pub agents: Vec<Agent>,
    /// Where threads' records go during a change.
    pub records: Range<Address>,
    /// By their first address.
    pub modules: BTreeMap<Address, Home>,
    /// By the function's entry.
    pub redirects: BTreeMap<Address, Redirect>,
    /// Redirects whose code may not be as the rest of the ledger says. They are listed before it is touched.
    pub unsettled: BTreeSet<Address>,
    pub images: Vec<Loaded>,
    /// In force, oldest first.
    pub patches: Vec<Patch>,
    pub change: Option<Change>,
    /// The code that probes have put into the target, each piece with its `.eh_frame`. A return address that
    /// points there may stand for any other.
    pub probe_code: Vec<(Range<Address>, Range<Address>)>,
    pub probing: Probing,
}

/// What goes with the last piece of [`Ledger::probe_code`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probing {
    /// Tells the code of one build of hotfix from another's.
    pub checksum: u32,
    /// The bias of each module whose unwinder knows the code.
    pub unwinders: Vec<Address>,
    /// The memory of each session that has ever been needed.
    pub sessions: Vec<Address>,
    /// By a redirect's route: its stub for probes, and its `Site`.
    pub sites: BTreeMap<Address, (Address, Address)>,
}

/// A mapping that is handed out piece by piece.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    pub range: Range<Address>,
    /// Where the part begins that has not been handed out.
    pub free: Address,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Data,
    Code,
    /// A page for jumps that have to be at particular addresses.
    Island,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub checksum: u32,
    pub code: Range<Address>,
    pub eh_frame: Range<Address>,
}

/// A module in which something is redirected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Home {
    pub path: String,
    pub inode: u64,
}

/// The means to send one function's calls anywhere. It is made once, and outlives every patch and probe.
///
/// Calls go from `site`, perhaps through `padding` or `island` and code that undoes what ran before the site,
/// to the jump at `steer`. That one is all that changes while the function stays redirected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redirect {
    pub name: String,
    pub module: Address,
    /// The original's body, then its parts.
    pub spans: Vec<Range<Address>>,
    pub site: Splice,
    /// Where the jump at the site ends, which may be beyond the bytes that are written.
    pub site_end: Address,
    /// Whether the site can be written only with all threads stopped.
    pub needs_stop: bool,
    pub padding: Option<Splice>,
    pub island: Option<Address>,
    /// The site, the padding, or a jump of our own.
    pub steer: Address,
    /// Its [`hotfix_agent::Route`].
    pub route: Address,
    pub gate: Address,
    /// Stands in for the entry of the original.
    pub trampoline: Range<Address>,
    /// Whether the trampoline is a copy of the whole body.
    pub copies_all: bool,
    /// Instructions of the trampoline, each with the one of the original at which the state is the same.
    pub copies: Vec<(Address, Address)>,
    /// The same for the jumps on the way to the gate.
    pub hops: Vec<(Address, Address)>,
    /// Code that gets each call first, and goes on to the route's `next`.
    pub probe: Option<Address>,
}

/// Bytes of a module that get replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Splice {
    pub at: Address,
    pub original: Vec<u8>,
    pub jump: Vec<u8>,
}

impl Splice {
    pub fn range(&self) -> Range<Address> {
        self.at..self.at + self.original.len() as u64
    }
}

/// A plan's image in the target. It stays after a detach, since pointers to it may have escaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub digest: Digest,
    pub module: Address,
    pub bias: Address,
    /// Sorted.
    pub functions: Vec<(String, Range<Address>)>,
    pub eh_frame: Range<Address>,
    pub bundled_eh_frames: Vec<Range<Address>>,
    /// By the entry of the function that each replaces.
    pub bodies: BTreeMap<Address, Body>,
    pub variables: Vec<Kept>,
    /// The identity and digest of each [`crate::plan::Premise`].
    pub premises: Vec<(u64, u64)>,
    /// A fingerprint of the addresses outside it that it is bound to. They move when a library is loaded again.
    pub bindings: u64,
    /// A fingerprint of its hooks, and of the argument that `hotfix_on_attach` was last given.
    pub hooks: u64,
    pub readiness: Readiness,
    /// Whether its `hotfix_on_attach` has had its turn, and `on_detach` has not.
    pub is_hooked: bool,
    pub on_detach: Option<Address>,
    /// The name of the folder that holds its unpacked libraries while it is in force.
    pub folder: Option<String>,
    /// The names that later patches may import.
    pub exports: Vec<(String, Address)>,
    /// The images whose exports it has imported. They stay attached for as long as it does.
    pub needs: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Body {
    pub code: Address,
    /// As in [`crate::plan::Replacement`].
    pub assumes: Vec<Address>,
}

/// A variable that a patch added. It lies in the image of the first version that had it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    pub identity: Digest,
    pub file: Option<u64>,
    pub layout: Digest,
    pub at: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Readiness {
    /// Its constructors have yet to run.
    Linked,
    Constructed,
    /// Its constructors did not finish, or its module has gone: it cannot be attached again.
    Spoiled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Patch {
    pub name: OsString,
    /// An index into [`Ledger::images`].
    pub image: usize,
    /// Functions that it takes from earlier patches, to run the original.
    pub restores: Vec<Address>,
    /// Seconds since 1970.
    pub time: u32,
    pub user: String,
    pub deployed: bool,
}

/// A switch that has begun. The phase in the journal's header says how far it has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// What will be in force.
    pub patches: Vec<Patch>,
    /// The functions whose code changes.
    pub gated: BTreeSet<Address>,
    /// An image whose hooks have had their turn, and the one that takes that over.
    pub handover: Option<[usize; 2]>,
}

impl Ledger {
    /// Checks all that hotfix indexes with. A wild address can do no more than fail to be read, or harm the
    /// process that made it up.
    pub fn validate(&self) -> Result<()> {
        let is_known = |entry: &Address| self.redirects.contains_key(entry);
        let coming = self.change.iter().flat_map(|change| &change.patches);
        for patch in self.patches.iter().chain(coming) {
            let image = self.images.get(patch.image).filter(|image| image.bodies.keys().all(is_known));
            ensure!(image.is_some() && patch.restores.iter().all(is_known), "a patch names what is not there");
        }
        let gated = self.change.iter().flat_map(|change| &change.gated);
        ensure!(gated.chain(&self.unsettled).all(is_known), "a change names what is not there");
        let handed = self.change.iter().flat_map(|change| change.handover.iter().flatten());
        let mut needs = self.images.iter().flat_map(|image| &image.needs).chain(handed);
        ensure!(needs.all(|&need| need < self.images.len()), "an image needs one that is not there");
        for redirect in self.redirects.values() {
            let is_sound = |it: &Splice| (1..=8).contains(&it.original.len()) && it.jump.len() == it.original.len();
            ensure!(!redirect.spans.is_empty() && redirect.splices().all(is_sound), "a redirect is malformed");
        }
        Ok(())
    }

    pub fn is_gated(&self, entry: Address) -> bool {
        self.change.as_ref().is_some_and(|change| change.gated.contains(&entry))
    }

    pub fn name_of(&self, entry: Address) -> String {
        self.redirects.get(&entry).map_or_else(|| entry.to_string(), |redirect| redirect.name.clone())
    }

    /// Drops all that belonged to a module that has been unloaded.
    pub fn forget(&mut self, module: Address) {
        self.modules.remove(&module);
        self.redirects.retain(|_, redirect| redirect.module != module);
        for image in self.images.iter_mut().filter(|image| image.module == module) {
            (image.readiness, image.is_hooked) = (Readiness::Spoiled, false);
        }
        let stays = |patch: &Patch| {
            let image = &self.images[patch.image];
            image.module != module
                && image.bodies.keys().chain(&patch.restores).all(|it| self.redirects.contains_key(it))
        };
        self.patches.retain(stays);
        self.unsettled.retain(|entry| self.redirects.contains_key(entry));
        if let Some(change) = &mut self.change {
            change.patches.retain(stays);
            change.gated.retain(|entry| self.redirects.contains_key(entry));
        }
    }
}

impl Redirect {
    pub fn splices(&self) -> impl Iterator<Item = &Splice> {
        [&self.site].into_iter().chain(&self.padding)
    }
}

impl Loaded {
    pub fn function_at(&self, at: Address) -> Option<&(String, Range<Address>)> {
        let index = self.functions.partition_point(|(_, range)| range.end <= at);
        self.functions.get(index).filter(|(_, range)| range.contains(&at))
    }
}
