//! The operations that the command line, the daemon and other programs share.

use crate::analysis::{self, Job, Rules, Verdict};
use crate::built::Built;
use crate::bundle::Libraries;
use crate::elf::Binary;
use crate::live::{self, AttachOptions, Attached, Busy};
use crate::locate;
use crate::plan::{Digest, Plan};
use anyhow::{Context, Result, ensure};
use hotfix_injector::{Module, Process};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// What [`build`] puts into a patch besides the changed code.
#[derive(Clone, Debug, Default)]
pub struct BuildOptions {
    /// Libraries that load from memory, private to the patch.
    pub bundle: Vec<PathBuf>,
    /// Libraries that go to a private folder, for the system's loader.
    pub unpack: Vec<PathBuf>,
    /// Names that later patches may use.
    pub export: Vec<String>,
}

/// What an analysis depends on besides the patch: a build-id, and whether calls may mix.
type Occasion = (Vec<u8>, bool);

/// A patch file: a compiled fix, a rebuilt module, or the output of [`build`].
pub struct Patch {
    name: OsString,
    binary: Binary,
    rules: Rules,
    built: Option<Arc<Built>>,
    analysed: Mutex<HashMap<Occasion, Arc<Built>>>,
}

impl Patch {
    pub fn open(path: &Path, rules: Rules) -> Result<Self> {
        let binary = Binary::open(path)?;
        let built = Built::read(&binary).with_context(|| format!("cannot use {}", path.display()))?;
        ensure!(
            built.is_none() || rules.only.is_empty() && rules.skip.is_empty(),
            "{} is a built patch, whose functions are settled; give --only and --skip to `hotfix build`",
            path.display()
        );
        let name = path.file_name().unwrap_or_default().into();
        Ok(Self { name, binary, rules, built: built.map(Arc::new), analysed: Mutex::default() })
    }

    /// Its file's name.
    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Of a built patch: the build-id that it is for, which is empty if that build has none.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.built.as_ref().map(|built| &*built.plan.build_id)
    }

    /// Of a built patch: the digest that [`status`](crate::status) will show.
    pub fn digest(&self) -> Option<Digest> {
        self.built.as_ref().map(|built| built.plan.digest())
    }

    /// Of a built patch: the verdict with which it was built.
    pub fn built_verdict(&self) -> Option<Verdict> {
        self.built.as_ref().map(|built| self.verdict(built))
    }

    /// Checks the patch against the module that it belongs to, loads it, and switches the process to it.
    ///
    /// The error may hold a [`Refusal`](crate::Refusal), [`Busy`](crate::Busy) or [`Unfinished`](crate::Unfinished).
    pub fn attach(&self, process: &Process, options: &AttachOptions) -> Result<(Verdict, Attached)> {
        let modules = process.modules()?;
        let (module, built) = match &self.built {
            Some(built) => (locate::by_build(&modules, built, &self.binary.name())?, built.clone()),
            None => {
                let module = locate::by_names(&modules, &self.binary, &self.search(Some(process)))?;
                (module, self.analyse_once(process, module, options.allow_active)?)
            }
        };
        let has_taker = options.arg.is_none() || built.plan.image.on_attach.is_some();
        ensure!(has_taker, "--arg is for `hotfix_on_attach`, and {} has no such function", self.binary.name());
        let attach = |built: &Built| {
            let attached = live::attach(process, module, (&self.name, &built.plan), options)
                .map_err(|error| built.explain(error))?;
            Ok((self.verdict(built), attached))
        };
        attach(&built).or_else(|error: anyhow::Error| match self.sparing(process, module, &error) {
            Some(built) => attach(&built),
            None => Err(error),
        })
    }

    /// PIC alone can make a worker's loop differ, and only the process shows that it does not return.
    /// If that is all that kept the process busy, this gives the plan that leaves such functions alone.
    fn sparing(&self, process: &Process, module: &Module, error: &anyhow::Error) -> Option<Built> {
        let threads = &error.downcast_ref::<Busy>().filter(|_| self.built.is_none())?.threads;
        let stuck: Vec<_> = threads.iter().map(|thread| thread.function.clone()).collect::<Option<_>>()?;
        let frames = threads.iter().flat_map(|thread| &thread.stack);
        let lasting: Vec<_> = frames.map(|call| call.function.clone()).chain(stuck.clone()).collect();
        let built = self.analyse_live(process, module, false, &lasting).ok()?;
        let replaced = &built.verdict.replaced;
        (!replaced.is_empty() && replaced.iter().all(|replaced| !stuck.contains(&replaced.name))).then_some(built)
    }

    fn analyse_once(&self, process: &Process, module: &Module, calls_may_mix: bool) -> Result<Arc<Built>> {
        let mut analysed = self.analysed.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let key = (module.build_id.clone(), calls_may_mix);
        if let Some(built) = analysed.get(&key).filter(|_| !module.build_id.is_empty()) {
            return Ok(built.clone());
        }
        let built = Arc::new(self.analyse_live(process, module, calls_may_mix, &[])?);
        analysed.insert(key, built.clone());
        Ok(built)
    }

    fn analyse_live(
        &self,
        process: &Process,
        module: &Module,
        calls_may_mix: bool,
        lasting: &[String],
    ) -> Result<Built> {
        let (search, libraries) = (self.search(Some(process)), &Libraries::open(&[], &[])?);
        self.analyse(
            &Binary::of_module(module)?,
            &Job { rules: &self.rules, search, exports: &[], libraries, calls_may_mix, lasting },
        )
    }

    fn analyse(&self, old: &Binary, job: &Job) -> Result<Built> {
        Ok(Built::new(old, analysis::analyse(old, &self.binary, job)?))
    }

    /// The analysis with no process, which therefore must settle what a process would have answered.
    fn analyse_files(&self, old: &Binary, options: &BuildOptions) -> Result<Built> {
        let libraries = &Libraries::open(&options.bundle, &options.unpack)?;
        let job = Job {
            rules: &self.rules,
            search: self.search(None),
            exports: &options.export,
            libraries,
            calls_may_mix: false,
            lasting: &[],
        };
        let mut built = self.analyse(old, &job)?;
        built.require_change()?;
        libraries.add_to(&mut built.plan.image, old)?;
        Ok(built)
    }

    fn search(&self, process: Option<&Process>) -> crate::dwarf::Search {
        crate::dwarf::Search { debug_file: self.rules.debug_file.clone(), root: process.map(Process::root) }
    }

    fn verdict(&self, built: &Built) -> Verdict {
        Verdict { patch: self.binary.name(), ..built.verdict.clone() }
    }
}

/// The verdict that [`Patch::attach`] would reach for a process that runs `old`.
pub fn check(old: &Path, patch: &Path, rules: &Rules) -> Result<Verdict> {
    let (old, patch) = (Binary::open(old)?, Patch::open(patch, rules.clone())?);
    if let Some(built) = &patch.built {
        built.require_build(&old, &patch.binary.name())?;
        return Ok(patch.verdict(built));
    }
    let built = patch.analyse_files(&old, &BuildOptions::default())?;
    analysis::find_imports(&old, &patch.binary, &built.plan)?;
    Ok(built.verdict)
}

/// Makes a self-contained patch that takes `old` to `new`, and returns its bytes.
pub fn build(old: &Path, new: &Path, rules: &Rules, options: &BuildOptions) -> Result<(Verdict, Vec<u8>)> {
    let (old, patch) = (Binary::open(old)?, Patch::open(new, rules.clone())?);
    ensure!(patch.built.is_none(), "{} is a built patch already", new.display());
    let mut built = patch.analyse_files(&old, options)?;
    // It must mean the same whatever was attached before it.
    built.plan = Plan { unchanged: Vec::new(), ..built.plan };
    let bytes = built.to_file()?;
    Ok((built.verdict, bytes))
}
