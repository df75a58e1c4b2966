use super::output::{HEADING, Output, WARNING, count};
use super::table::Table;
use anyhow::{Context, Result, ensure};
use hotfix::fleet::catalog::Catalog;
use hotfix::fleet::deployment::Deployment;
use hotfix::fleet::overview::{Overview, Row, State};
use hotfix::fleet::store::{Credentials, Location};
use hotfix::text::Plain;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Show each deployment's state on each node
///
/// The numbers are what each node's daemon has seen in its processes. Those of a node that is down are the last that
/// it gave.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfix fleet
  hotfix fleet --store etcd://10.0.0.1:2379 --json")]
pub struct Arguments {
    /// First drop a node that is down for good, so that it holds no rollout up
    #[arg(long, value_name = "NODE")]
    forget: Vec<String>,
    #[command(flatten)]
    store: StoreOptions,
}

/// For every command that uses the store.
#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub struct StoreOptions {
    /// A directory, or etcd://HOST:PORT[,HOST:PORT...][/PREFIX], or etcds://... for TLS
    ///
    /// The default is /var/lib/hotfix for root, and ~/.local/state/hotfix for others.
    #[arg(long, value_name = "STORE")]
    store: Option<PathBuf>,
    /// The authority that signed etcd's certificate (PEM)
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// A certificate to show to etcd (PEM)
    #[arg(long, value_name = "FILE", requires = "etcd_key")]
    etcd_cert: Option<PathBuf>,
    /// The key of that certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME", requires = "etcd_password_file")]
    etcd_user: Option<String>,
    /// That user's password is here
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

impl StoreOptions {
    pub fn location(&self) -> Result<Location> {
        let credentials = Credentials {
            authority: self.etcd_ca.clone(),
            certificate: self.etcd_cert.clone().zip(self.etcd_key.clone()),
            user: self.etcd_user.clone().zip(self.etcd_password_file.clone()),
        };
        Location::new(self.store.as_deref(), credentials)
    }

    pub fn open(&self) -> Result<Catalog> {
        Catalog::open(&self.location()?)
    }
}

pub fn run(Arguments { forget, store }: Arguments, output: Output) -> Result<()> {
    let catalog = store.open()?;
    for name in forget {
        let node = catalog.nodes()?.into_iter().find(|node| node.name == name);
        let node = node.with_context(|| format!("no node is named {name:?}"))?;
        ensure!(!node.up, "{name} is up; stop its daemon first");
        catalog.forget(&node)?;
    }
    let overview = Overview::read(&catalog)?;
    for (key, error) in &overview.unreadable {
        let warning = format!("the store's record {key} is not obeyed: {error:#}");
        output.note(format_args!("{WARNING}warning:{WARNING:#} {}", Plain(warning)));
    }
    let mut sections = Vec::new();
    for deployment in overview.shown() {
        let rows = overview.rows(deployment);
        let (mut json, text) = summary(deployment, &rows);
        json["nodes"] = json!(rows);
        let is_over = deployment.record.release.is_none() && rows.iter().all(|row| row.state == State::Unpatched);
        let table = table(if is_over { &[] } else { &rows });
        sections.push((json, format!("{HEADING}{text}{HEADING:#}\n{}{table}", Plain(origin(deployment)))));
    }
    let mut strays = BTreeMap::<_, Vec<_>>::new();
    overview.strays().for_each(|row| strays.entry(row.progress.name.clone()).or_default().push(row));
    for (name, rows) in strays {
        let text = format!("{HEADING}{}: an earlier record is still in force{HEADING:#}{}", Plain(&name), table(&rows));
        sections.push((json!({"patch": name, "phase": "lingering", "nodes": rows}), text));
    }
    if sections.is_empty() {
        let up = overview.nodes.iter().filter(|node| node.up).count();
        return output.text(format_args!("nothing is deployed; {} up", count(up, "node")));
    }
    let (json, text): (Vec<_>, Vec<_>) = sections.into_iter().unzip();
    if output.json { output.json_lines(json) } else { output.text(text.join("\n\n")) }
}

/// One record across the fleet, in one line.
pub fn summary(deployment: &Deployment, rows: &[Row]) -> (Value, String) {
    let Deployment { id, record, rollout, .. } = deployment;
    let up = || rows.iter().filter(|row| row.state != State::Down).map(|row| &row.progress);
    let patched = up().map(|progress| progress.patched).fold(0, usize::saturating_add);
    let matching = up().map(|progress| progress.matching).fold(0, usize::saturating_add);
    let (phase, state) = match record.release {
        Some(_) => (rollout.phase(), format!("{rollout}; {patched} of {} patched", count(matching, "process"))),
        None => ("undeployed", "undeployed".into()),
    };
    let mut text = format!("{}: {} on {}", Plain(&record.name), Plain(state), count(up().count(), "node"));
    for state in [State::Changing, State::Failed, State::Refused, State::Unheard, State::Down] {
        let nodes: Vec<_> = rows.iter().filter(|row| row.state == state).map(|row| row.node).collect();
        match nodes.len() {
            0 => {}
            1..=3 => text += &format!("; {state}: {}", Plain(nodes.join(", "))),
            many => text += &format!("; {state}: {many} nodes"),
        }
    }
    let json = json!({
        "patch": record.name, "record": id, "sequence": record.sequence, "author": record.author,
        "release": record.release, "phase": phase, "rollout": rollout, "patched": patched, "matching": matching,
    });
    (json, text)
}

fn origin(Deployment { record, .. }: &Deployment) -> String {
    let mut text = format!("by {}", record.author);
    if let Some(release) = &record.release {
        text += &format!(", for build {:.16}", release.build_id);
        text.extend(release.pattern.iter().map(|pattern| format!(", matching {pattern}")));
        if release.canary < 100 || !release.bake.is_zero() {
            text += &format!(", canary {}%, bake {}", release.canary, humantime::format_duration(release.bake));
        }
    }
    text
}

fn table(rows: &[Row]) -> String {
    let mut table = Table::new(["NODE", "STATE", "PATCHED", "PROBLEM"]);
    for Row { node, state, progress } in rows {
        let patched = format!("{}/{}", progress.patched, progress.matching);
        table.row([node, state, &patched, &progress.problem.as_deref().unwrap_or_default()]);
    }
    if rows.is_empty() { String::new() } else { format!("\n{table}") }
}
