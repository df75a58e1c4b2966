use super::fleet::{StoreOptions, summary};
use super::output::{GOOD, Output, WARNING};
use super::time;
use anyhow::{Context, Result, bail, ensure};
use hotfix::fleet::catalog::Catalog;
use hotfix::fleet::deployment::Deployment;
use hotfix::fleet::overview::{Outcome, Overview};
use hotfix::fleet::record::{Release, sha256};
use hotfix::fleet::rollout::Rollout;
use hotfix::fleet::store::Location;
use hotfix::refusal::{Rule, Violation};
use hotfix::text::Plain;
use hotfix::{Patch, Rules};
use regex::bytes::Regex;
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const CANARY_BAKE: Duration = Duration::from_secs(60);

/// Record that every process of a build should have a patch
///
/// PATCH is the output of `hotfix build`. Each `hotfix daemon` on the store then attaches it to the processes that run
/// that build, now and after any restart. It replaces an earlier patch of the same name for the same build.
///
/// If a patched process crashes while the patch is baking, the patch comes off everywhere and is quarantined.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix build release/shop patch.so -o fix-total.so
  hotfix deploy fix-total.so --wait
  hotfix deploy fix-total.so --canary 10% --bake 60s --store etcd://10.0.0.1:2379 --key ~/.ssh/id_ed25519")]
pub struct Arguments {
    /// A patch that `hotfix build` made
    patch: PathBuf,
    /// Only processes whose command line matches
    #[arg(long = "match", value_name = "REGEX", value_parser = Regex::new)]
    pattern: Option<Regex>,
    /// Patch this share of the fleet's processes first
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    canary: Option<u8>,
    /// How long the first processes must run the patch without a crash (60s with --canary)
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    bake: Option<Duration>,
    /// Deploy even a patch that is quarantined, or deployed already
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    publishing: Publishing,
}

/// For `deploy` and `undeploy`.
#[derive(clap::Args)]
pub struct Publishing {
    /// Sign with this SSH key: a private key, or the public half of one in ssh-agent
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Show progress, and end with the outcome
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    pub store: StoreOptions,
}

fn percentage(text: &str) -> Result<u8, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| (1..=100).contains(percent));
    percent.ok_or("give a whole percentage from 1% to 100%")
}

pub fn run(Arguments { patch, pattern, canary, bake, force, publishing }: Arguments, output: Output) -> Result<()> {
    let (name, build_id) = identify(&patch)?;
    let file = std::fs::read(&patch).with_context(|| format!("cannot read {}", patch.display()))?;
    let release = Release {
        sha256: sha256(&file),
        build_id,
        pattern: pattern.map(|pattern| pattern.to_string()),
        canary: canary.unwrap_or(100),
        bake: bake.or(canary.and(Some(CANARY_BAKE))).unwrap_or_default(),
        ..Release::default()
    };
    let catalog = publishing.store.open()?;
    if !force {
        let orders = catalog.orders()?;
        if let Some(quarantine) = orders.quarantine_of(&release) {
            return Err(refuse(&name, quarantine));
        }
        if let Some(standing) = orders.standing(&name, &release, publishing.key.as_deref()) {
            return publishing.follow(&catalog, &standing, "already deployed", output);
        }
    }
    let release = catalog.upload(&file, release)?;
    publishing.publish(&catalog, &name, Some(release), output)
}

/// The patch's name, and the build-id that it is for.
fn identify(path: &Path) -> Result<(String, String)> {
    let (patch, shown) = (Patch::open(path, Rules::default())?, path.display());
    let Some(build_id) = patch.build_id() else {
        bail!("{shown} does not say which build it is for; deploy what `hotfix build OLD {shown} -o FILE` makes of it");
    };
    ensure!(!build_id.is_empty(), "daemons find processes by build-id, and the program of {shown} has none");
    let name = patch.name().to_str().context("the name of a deployed patch must be UTF-8; rename the file")?;
    ensure!(!name.starts_with('.'), "the name of a deployed patch cannot begin with a dot; rename the file");
    Ok((name.into(), hex::encode(build_id)))
}

fn refuse(name: &str, quarantine: &Rollout) -> anyhow::Error {
    Violation::new(Rule::Quarantined, name, format!("is {quarantine}"))
        .advise("Deploy a corrected patch, or add --force if this one was not to blame.")
        .refuse(name)
}

impl Publishing {
    pub fn publish(&self, catalog: &Catalog, name: &str, release: Option<Release>, output: Output) -> Result<()> {
        let verb = if release.is_some() { "deployed" } else { "undeployed" };
        let deployment = catalog.publish(name, release, self.key.as_deref())?;
        if self.key.is_none() && matches!(self.store.location()?, Location::Etcd(..)) {
            output.note(format_args!("{WARNING}warning:{WARNING:#} daemons with --trust will refuse it without --key"));
        }
        self.follow(catalog, &deployment, verb, output)
    }

    fn follow(&self, catalog: &Catalog, deployment: &Deployment, verb: &str, output: Output) -> Result<()> {
        let (name, id) = (&deployment.record.name, &deployment.id);
        let json = json!({"result": verb.replace(' ', "-"), "patch": name, "record": id});
        output.result(json, format_args!("{GOOD}{verb}{GOOD:#} {}", Plain(name)))?;
        if self.wait {
            return wait(catalog, deployment, output);
        }
        if !catalog.has_live_node().unwrap_or(true) {
            output.note("No daemon is running on this store yet: start `hotfix daemon`.");
        }
        Ok(())
    }
}

fn wait(catalog: &Catalog, deployment: &Deployment, output: Output) -> Result<()> {
    let (name, began, mut shown) = (&deployment.record.name, Instant::now(), String::new());
    loop {
        let reading = Instant::now();
        let overview = Overview::read(catalog).context("the record stands, but its progress cannot be followed")?;
        let now = overview.deployments.iter().find(|now| now.id == deployment.id);
        let now = now.with_context(|| format!("a later record of {name} has ended this one"))?;
        let (rows, outcome) = (overview.rows(now), overview.outcome(now));
        let (json, text) = summary(now, &rows);
        match outcome {
            // A daemon that was started along with this command needs a moment.
            Some(Outcome::NoDaemon) if began.elapsed() < Duration::from_secs(3) => {}
            Some(Outcome::NoDaemon) => bail!("the record stands, but no daemon is running on this store"),
            Some(Outcome::Done) => return output.result(json, text),
            Some(Outcome::Quarantined) => return Err(refuse(name, &now.rollout)),
            Some(Outcome::Failed(problem)) => bail!("{text}; {problem}"),
            None if text != shown => output.result(json, &text).map(|()| shown = text)?,
            None => {}
        }
        // A short wait ends promptly, and a long one is light on the store.
        let pause = (began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500));
        std::thread::sleep(pause.max(reading.elapsed() * 4));
    }
}
