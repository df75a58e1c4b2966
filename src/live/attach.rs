//! Putting a plan in force.

use super::image::Candidate;
use super::ledger::{Ledger, Patch};
use super::redirect::{self, Obstacle, Pristine};
use super::x86::Function;
use super::{Attached, Outcome, Session, enter, status};
use crate::plan::{Digest, Original, Plan};
use crate::refusal::{Refusal, Rule, Violation};
use anyhow::Result;
use hotfix_injector::{Address, Error, Mapping, Module, Process};
use std::ffi::{OsStr, OsString};
use std::time::{Duration, SystemTime};

/// How [`Patch::attach`](crate::Patch::attach) goes about it.
#[derive(Clone, Debug)]
pub struct AttachOptions {
    /// How long to wait for calls in progress.
    pub timeout: Duration,
    /// Do not wait: calls in progress go on in old code, and call into new.
    pub allow_active: bool,
    /// For `hotfix_on_attach`.
    pub arg: Option<OsString>,
    /// Check all that can be checked, and change nothing.
    pub dry_run: bool,
    /// Record the patch as the daemon's rather than as attached by hand.
    pub deployed: bool,
}

impl Default for AttachOptions {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(5), allow_active: false, arg: None, dry_run: false, deployed: false }
    }
}

/// Switches `process` to the plan, which was made for `module`.
///
/// The error may hold a [`Refusal`], [`Busy`](super::Busy) or [`Unfinished`](super::Unfinished).
pub fn attach(
    process: &Process,
    module: &Module,
    (name, plan): (&OsStr, &Plan),
    options: &AttachOptions,
) -> Result<Attached> {
    let attachment = Attachment { process, module, name, plan, options, digest: plan.digest(), user: user() };
    let name = name.to_string_lossy();
    if plan.build_id != module.build_id {
        return Err(other_build(module, plan).refuse(&name));
    }
    if options.dry_run {
        return attachment.rehearse();
    }
    enter(process, options.timeout, |session| attachment.carry_out(session)).map_err(|error| {
        let Some(Error::Unsafe { reason, advice }) = error.downcast_ref() else { return error };
        let violation = Violation::new(Rule::Target, &*name, format!("cannot be loaded safely: {reason}"));
        violation.advise(format!("To go on, {advice}.")).refuse(&name)
    })
}

/// Who is running hotfix, even through sudo: the login name, or else the user id.
pub fn user() -> String {
    let uid = nix::unistd::getuid();
    let name = std::env::var("SUDO_USER").ok().or_else(|| Some(nix::unistd::User::from_uid(uid).ok()??.name));
    name.unwrap_or(uid.to_string())
}

struct Attachment<'a> {
    process: &'a Process,
    module: &'a Module,
    plan: &'a Plan,
    name: &'a OsStr,
    options: &'a AttachOptions,
    digest: Digest,
    user: String,
}

/// A plan that has passed every check against one state of the target.
struct Checked<'a> {
    functions: Vec<(&'a Original, Function)>,
    /// What will be in force, but for the new patch's image, which is yet to be chosen.
    patches: Vec<Patch>,
    candidate: Candidate<'a>,
    report: Attached,
}

impl<'a> Attachment<'a> {
    fn rehearse(&self) -> Result<Attached> {
        let mut ledger = status::ledger(self.process)?;
        if self.is_in_force(&ledger) {
            return Ok(Attached { outcome: Outcome::AlreadyAttached, ..self.report() });
        }
        let report = self.check(&mut ledger, &self.process.mappings()?)?.report;
        Ok(Attached { outcome: Outcome::DryRun, ..report })
    }

    fn carry_out(&self, session: &mut Session) -> Result<Attached> {
        let AttachOptions { allow_active, ref arg, .. } = *self.options;
        session.finish(allow_active)?;
        if self.is_in_force(session.ledger()) {
            return Ok(Attached { outcome: Outcome::AlreadyAttached, ..self.report() });
        }
        let Checked { functions, mut patches, candidate, report } =
            self.check(&mut session.journal.ledger, &session.mappings)?;
        if let Err(obstacle) = session.redirect_all(self.module, &functions)? {
            session.commit()?;
            return Err(self.refusal(vec![*obstacle]));
        }
        let image = session.load(&candidate)?;
        patches.last_mut().expect("the new patch is on top").image = image;
        let earlier = self.earlier_version(session.ledger()).filter(|_| candidate.succession.takes_hooks);
        let handover = earlier.map(|earlier| [earlier.image, image]);
        session
            .switch_to((patches, handover), allow_active, |session| session.start(&candidate, image, arg.as_deref()))?;
        Ok(Attached { longest_pause: session.tracer.longest_pause(), stopped_all: session.has_stopped_all, ..report })
    }

    fn earlier_version<'l>(&self, ledger: &'l Ledger) -> Option<&'l Patch> {
        ledger.patches.iter().find(|patch| patch.name == self.name)
    }

    fn is_in_force(&self, ledger: &Ledger) -> bool {
        let image = self.earlier_version(ledger).map(|patch| &ledger.images[patch.image]);
        image.is_some_and(|image| image.digest == self.digest && image.module == self.module.range.start)
    }

    /// Reads the target, and leaves it and the ledger as they were.
    fn check(&self, ledger: &mut Ledger, mappings: &[Mapping]) -> Result<Checked<'a>> {
        let mut violations = Vec::new();
        let functions = self.verify_code(ledger, &mut violations)?;
        let earlier = self.earlier_version(ledger).map(|patch| &ledger.images[patch.image]);
        let outcome = if earlier.is_some() { Outcome::Updated } else { Outcome::Attached };

        let mut patches: Vec<_> = ledger.patches.iter().filter(|it| it.name != self.name).cloned().collect();
        let mut candidate = Candidate::new(
            (self.process, mappings),
            self.module,
            (self.plan, self.digest),
            (self.name, self.options.arg.as_deref()),
            ledger,
        )?;
        earlier.into_iter().for_each(|earlier| candidate.succeed(earlier, &mut violations));
        let is_unchanged = |&entry: &Address| {
            self.plan.unchanged.binary_search_by_key(&(entry - self.module.bias), |entry| entry.0).is_ok()
        };
        let restores = ledger.code_in_force(&patches).into_keys().filter(is_unchanged).collect();
        let time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as u32);
        let (name, deployed) = (self.name.into(), self.options.deployed);
        patches.push(Patch { name, image: ledger.images.len(), restores, time, user: self.user.clone(), deployed });

        // The rules of the stack need to see the image, though not where it will be.
        ledger.images.push(candidate.at(Address(0)));
        violations.extend(ledger.conflicts(&patches));
        let after = ledger.code_in_force(&patches);
        ledger.images.pop();
        let restored = ledger.code_in_force(&ledger.patches).into_keys().filter(|entry| !after.contains_key(entry));
        let report = Attached { outcome, restored: restored.map(|it| ledger.name_of(it)).collect(), ..self.report() };
        if report.replaced.is_empty() && report.restored.is_empty() && self.plan.image.on_attach.is_none() {
            violations.push(no_change(self.module));
        }
        if violations.is_empty() {
            Ok(Checked { functions, patches, candidate, report })
        } else {
            Err(self.refusal(violations))
        }
    }

    fn verify_code(&self, ledger: &Ledger, violations: &mut Vec<Violation>) -> Result<Vec<(&'a Original, Function)>> {
        let claims = ledger.claims();
        let pristine = Pristine { process: self.process, claims: &claims };
        let mut functions = Vec::new();
        for original in self.plan.replacements.iter().map(|replacement| &replacement.original) {
            let is_redirected = ledger.redirects.contains_key(&(self.module.bias + original.body.start.0));
            let with_site = |function: Function| -> Result<_, Obstacle> {
                let has_site = is_redirected || !function.sites(|range| claims.is_free(range)).is_empty();
                has_site.then_some(function).ok_or_else(|| redirect::no_site(&original.name))
            };
            match pristine.function(self.module, original)?.and_then(with_site) {
                Ok(function) => functions.push((original, function)),
                Err(obstacle) => violations.push(*obstacle),
            }
        }
        Ok(functions)
    }

    fn report(&self) -> Attached {
        let replaced = self.plan.replacements.iter().map(|replacement| replacement.original.name.clone());
        Attached { replaced: replaced.collect(), ..Attached::default() }
    }

    fn refusal(&self, violations: Vec<Violation>) -> anyhow::Error {
        Refusal { patch: self.name.to_string_lossy().into_owned(), violations }.into()
    }
}

fn other_build(module: &Module, plan: &Plan) -> Violation {
    let path = module.path.display();
    let (running, checked) = (hex::encode(&module.build_id), hex::encode(&plan.build_id));
    Violation::new(Rule::OtherProgram, path.to_string(), format!("was checked against another build of {path}"))
        .because(format!("The process runs build-id {running}, and the patch is for {checked}."))
        .advise("Make the patch against the build that is running.")
}

fn no_change(module: &Module) -> Violation {
    let path = module.path.display();
    Violation::new(Rule::NoChange, path.to_string(), format!("changes nothing in {path}"))
        .because("Each of its functions is just like the one that is running.")
        .advise("Check that the fix was saved and compiled into this file.")
}
