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
        binary.section(SECTION).map(|section| Self::decode(binary.contents(section))).transpose()
    }

    fn decode(section: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "it is a damaged built patch; build or copy it again";
        let (version, rest) = section.split_first_chunk().context(DAMAGED)?;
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
        postcard::from_bytes(&bytes).context(DAMAGED)
    }

    pub fn to_file(&self) -> Result<Vec<u8>> {
        elf::container(SECTION, &self.encode()?)
    }

    fn encode(&self) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        ZlibEncoder::new(&*postcard::to_stdvec(self)?, Compression::default()).read_to_end(&mut packed)?;
        Ok([&VERSION.to_le_bytes()[..], &plan::digest([&*packed]), &packed].concat())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::{FileAddress, Span};
    use crate::analysis::Replaced;
    use crate::plan::*;
    use crate::refusal::Place;

    /// [`sample`], as format 1 stores it. Every later release must read these very bytes.
    const FORMAT_1: &str = "\
        0100000014f1365f0cdf17062230a68a81ef7f24e44833c66e2a20cb6340143b9fe7e26a789c958bd90a82501445ef3ad7ac249b6f93\
        4d9a4d2ff54d6119418510d5ef6785cfe28273581bf626e106b142c7bbc88703dc092ce2918f174c7360cc249c29e685fa14ec0b51c1\
        85e6982e16da7695ed62bb42592a55db510ae3801847441b47a58765a5a95432161778a1a8fd854c24139d0a5764ff80272ed4e1ddc8\
        816533075a0338b7879d115d0f430f4e7d060c575a91ac377c9ffc6c4b98c3075b492d8c";

    /// A value with every field and variant, no two alike.
    fn sample() -> Built {
        let (at, span) = (FileAddress, |start| Span::new(FileAddress(start), 7));
        let reasons = [Reason::Code, Reason::ExceptionTable, Reason::Constant("c".into()), Reason::Callee("d".into())];
        let values = [
            Value::Image(at(1)),
            Value::Module(at(2)),
            Value::ModuleWord(at(3)),
            Value::ModuleTlsId,
            Value::Import(4),
            Value::Variable(5),
        ];
        let fields = [Field::Absolute64, Field::Absolute32, Field::Relative32].into_iter().cycle();
        let kinds = [ImportKind::Address, ImportKind::TlsId, ImportKind::TlsOffset, ImportKind::ThreadPointerOffset];
        let image = Image {
            segments: [Access::Read, Access::ReadExecute, Access::ReadWrite]
                .map(|access| Segment { span: span(6), access })
                .into(),
            chunks: vec![Chunk { start: at(7), bytes: vec![8, 9] }],
            fixups: fields.zip(values).map(|(field, value)| Fixup { at: at(10), field, value, addend: -11 }).collect(),
            imports: kinds
                .map(|kind| Import {
                    name: "i".into(),
                    version: Some("v".into()),
                    weak: true,
                    kind,
                    resolver: Some(at(12)),
                })
                .into(),
            libraries: vec!["l".into()],
            search_path: vec!["/s".into()],
            unpacked: vec![Unpacked { name: "u".into(), bytes: vec![13] }],
            unwinder: Some(Unwinder::Llvm(at(14))),
            variables: vec![Variable {
                name: "w".into(),
                identity: [15; 32],
                file: Some(37),
                layout: [16; 32],
                is_constructed: true,
                span: span(17),
            }],
            functions: vec![Function { name: "g".into(), span: span(18) }],
            eh_frame: span(19),
            bundled_eh_frames: vec![span(20)],
            constructors: vec![at(21)],
            bundled_constructors: vec![at(22)],
            exports: vec![("e".into(), at(23))],
            on_attach: Some(at(24)),
            on_detach: Some(at(25)),
            hooks: 38,
            premises: [Topic::Layout, Topic::InitialValue, Topic::Referent]
                .map(|topic| Premise { topic, name: "p".into(), identity: 39, digest: 40 })
                .into(),
            keeps_values: true,
            alignment: 41,
        };
        let (name, body, parts, landings, padding) =
            ("f".into(), span(26), vec![span(27)], vec![at(28)], vec![span(29)]);
        let original = Original { name, body, parts, digest: [30; 32], landings, padding };
        let replacement =
            |reason| Replacement { original: original.clone(), entry: at(31), reason, assumes: vec![at(32)] };
        let place = Some(Place { file: "f.c".into(), line: 33 });
        let replaced = vec![Replaced { name: "f".into(), reason: Reason::Code, place }];
        Built {
            verdict: Verdict {
                patch: "p".into(),
                module: "m".into(),
                replaced,
                added: vec!["a".into()],
                notes: vec!["n".into()],
            },
            plan: Plan {
                build_id: vec![34],
                replacements: reasons.map(replacement).into(),
                unchanged: vec![at(35)],
                image,
            },
            contents: Some([36; 32]),
            no_change: None,
        }
    }

    #[test]
    fn format_1_opens_whole() {
        let (read, wanted) = (Built::decode(&hex::decode(FORMAT_1).unwrap()).unwrap(), sample());
        assert_eq!((read.verdict, read.plan, read.contents), (wanted.verdict, wanted.plan, wanted.contents));
    }

    #[test]
    fn any_damaged_byte_is_noticed() {
        let whole = sample().encode().unwrap();
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            assert!(Built::decode(&damaged).is_err() && Built::decode(&whole[..at]).is_err(), "byte {at}");
        }
    }
}
