//! A plan with its verdict, and the file that `hotfix build` keeps them in.
//!
//! The file is ELF with one section, `.hotfix`: a 32-bit format version, the SHA-256 of the rest,
//! and a zlib stream of [`Built`] in postcard's encoding.

use crate::analysis::{Analysis, Verdict};
use crate::elf::{self, Binary};
use crate::plan::{self, Digest, Plan};
use crate::refusal::{Refusal, Rule, Violation};
use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::{ZlibDecoder, ZlibEncoder};
use serde::{Deserialize, Serialize};
use std::io::Read;

const SECTION: &str = ".hotfix";
/// Any change to [`Built`], [`Plan`] or [`Verdict`] needs a new version, and a reader for this one.
const VERSION: u32 = 1;
const SIZE_LIMIT: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub struct Built {
    pub verdict: Verdict,
    pub plan: Plan,
    /// Tells the build apart if it has no build-id.
    contents: Option<Digest>,
    /// Why the plan replaces nothing, if so.
    #[serde(skip)]
    no_change: Option<Violation>,
}

impl Built {
    pub fn new(old: &Binary, Analysis { verdict, plan, no_change }: Analysis) -> Self {
        Self { contents: plan.build_id.is_empty().then(|| loaded_digest(old)), verdict, plan, no_change }
    }

    /// The patch that `binary` holds, if `hotfix build` made it.
    pub fn read(binary: &Binary) -> Result<Option<Self>> {
        const DAMAGED: &str = "it is a damaged built patch; build or copy it again";
        let Some(section) = binary.section(SECTION) else { return Ok(None) };
        let (version, rest) = binary.contents(section).split_first_chunk().context(DAMAGED)?;
        let version = u32::from_le_bytes(*version);
        ensure!(
            version == VERSION,
            "it is a built patch of format {version}, and this hotfix reads {VERSION}; upgrade"
        );
        let (digest, packed) = rest.split_first_chunk().context(DAMAGED)?;
        ensure!(*digest == plan::digest([packed]), DAMAGED);
        let mut bytes = Vec::new();
        ZlibDecoder::new(packed).take(SIZE_LIMIT).read_to_end(&mut bytes).context(DAMAGED)?;
        ensure!((bytes.len() as u64) < SIZE_LIMIT, "it unpacks to more than the limit of 1 GiB");
        postcard::from_bytes(&bytes).map(Some).context(DAMAGED)
    }

    pub fn to_file(&self) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        ZlibEncoder::new(&*postcard::to_stdvec(self)?, Compression::default()).read_to_end(&mut packed)?;
        elf::container(SECTION, &[&VERSION.to_le_bytes()[..], &plan::digest([&*packed]), &packed].concat())
    }

    pub fn is_for(&self, old: &Binary) -> bool {
        old.build_id() == self.plan.build_id && self.contents.is_none_or(|contents| contents == loaded_digest(old))
    }

    pub fn require_build(&self, old: &Binary, patch: &str) -> Result<()> {
        if self.is_for(old) { Ok(()) } else { Err(self.other_build(&format!("{} is", old.name())).refuse(patch)) }
    }

    /// `found` starts the clause "... another build".
    pub fn other_build(&self, found: &str) -> Violation {
        let module = &self.verdict.module;
        let build = hex::encode(self.contents.as_ref().map_or(&*self.plan.build_id, |contents| &contents[..8]));
        Violation::new(
            Rule::OtherProgram,
            module,
            format!("is for build {build} of {module}, and {found} another build"),
        )
        .advise("Run `hotfix build` again, with the build that is running as OLD.")
    }

    pub fn require_change(&self) -> Result<()> {
        self.no_change.clone().map_or(Ok(()), |violation| Err(violation.refuse(&self.verdict.patch)))
    }

    /// Only the process can tell that a plan restores nothing, and only the analysis why it replaces nothing.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let violations = error.downcast_ref::<Refusal>().map_or(&[][..], |refusal| &refusal.violations);
        match self.require_change() {
            Err(fuller) if violations.iter().any(|violation| violation.rule == Rule::NoChange) => fuller,
            _ => error,
        }
    }
}

/// The digest of the sections that get loaded, which stripping leaves as they are.
fn loaded_digest(binary: &Binary) -> Digest {
    let loaded = binary.sections().iter().filter(|section| section.has(goblin::elf::section_header::SHF_ALLOC));
    plan::digest(loaded.map(|section| binary.contents(section)))
}
