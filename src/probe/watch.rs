//! `watch`: each call's arguments, result and duration.

use super::arguments::{Byte, Operand, Operands};
use super::capture::{Capture, Captured};
use super::decode::Limits;
use super::expression::{Condition, Path};
use super::path::Spot;
use super::plan::Plan;
use super::session::{Moment, Record, Session};
use super::source::Sources;
use super::value::{Fields, Value};
use anyhow::{Context, Result, ensure};
use hotfix_agent::probe::program::{Step, role};
use serde::Serialize;

#[derive(Clone)]
pub struct Watching {
    pub when: Option<Condition>,
    /// What to show instead of every argument.
    pub show: Vec<Path>,
    pub limits: Limits,
    /// Report each call as it begins, and leave its return alone.
    pub at_entry: bool,
}

pub struct Watch<'s> {
    watching: Watching,
    /// By probe.
    functions: Vec<Watched<'s>>,
}

struct Watched<'s> {
    operands: Operands<'s>,
    steps: Vec<Step>,
    /// Where each value that is shown starts in a record.
    roots: Vec<Vec<Byte>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Call {
    #[serde(flatten)]
    pub moment: Moment,
    pub args: Fields,
    #[serde(rename = "return", skip_serializing_if = "Option::is_none")]
    pub result: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ns: Option<u64>,
    /// An exception, a panic or `longjmp` left the call.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unwound: bool,
}

impl<'s> Watch<'s> {
    pub fn plan(sources: &'s Sources, patterns: &[String], watching: Watching) -> Result<(Self, Plan<'s>)> {
        let (mut plan, mut functions) = (Plan::new(sources), Vec::new());
        for function in plan.choose(patterns)? {
            let operands = Operands::of(&function)?;
            let filter = plan.filter(&function, &operands, watching.when.as_ref())?;
            let shown = watching.shown(&operands).with_context(|| format!("cannot watch `{}`", function.name))?;
            let (early, late): (Vec<_>, Vec<_>) = shown.into_iter().map(|it| it.1).partition(|it| !it.0.at_return);
            let mut capture = Capture::new(operands.kept());
            let mut roots = capture.add(&early, watching.limits);
            let early = capture.steps.len();
            roots.extend(capture.add(&late, watching.limits));
            if !operands.is_described {
                plan.note(&format!(
                    "{} has no debug info for `{}`, so no values are shown",
                    function.source.module.name(),
                    function.name
                ));
            }
            if capture.is_short {
                plan.note("there are more pointers than one probe follows; pick what you need with --show");
            }
            plan.add(function, if watching.at_entry { role::ENTRY } else { role::WATCH }, filter, &capture, early)?;
            functions.push(Watched { operands, steps: capture.steps, roots });
        }
        Ok((Self { watching, functions }, plan))
    }

    pub fn call(&self, session: &mut Session, record: &Record) -> Result<Call> {
        let Watched { operands, steps, roots } = &self.functions[usize::from(record.who.probe)];
        let captured = Captured { steps, bytes: &record.bytes, may_read: session.may_read() };
        let (mut args, mut result) = (Fields::default(), None);
        for ((label, (operand, spot)), root) in self.watching.shown(operands)?.into_iter().zip(roots) {
            let value = || captured.value(&spot, root, self.watching.limits);
            match label {
                _ if operand.at_return && record.end.is_none() => {}
                "return" => result = Some(value()),
                _ => args.0.push((label.into(), value())),
            }
        }
        let (ns, unwound) =
            (record.ticks().map(|ticks| session.nanoseconds(ticks)), record.end.is_none() && !self.watching.at_entry);
        Ok(Call { moment: session.moment(record), args, result, ns, unwound })
    }
}

type Labelled<'o, 's> = (&'o str, (&'o Operand<'s>, Spot<'o, 's>));

impl Watching {
    /// Those that are known at the entry come first.
    fn shown<'o, 's>(&'o self, operands: &'o Operands<'s>) -> Result<Vec<Labelled<'o, 's>>> {
        let picked = self.show.iter().map(|path| Ok((path.text.as_str(), operands.follow(path)?)));
        let mut shown = picked.collect::<Result<Vec<Labelled>>>()?;
        let picks_result = shown.iter().any(|(_, (operand, _))| operand.at_return);
        ensure!(!(picks_result && self.at_entry), "`return` is not known at a call's entry");
        let is_whole =
            |it: &&Operand| if it.at_return { !picks_result && !self.at_entry } else { self.show.is_empty() };
        shown.extend(
            operands.all.iter().filter(is_whole).map(|operand| (operand.name.as_str(), (operand, operand.whole()))),
        );
        shown.sort_by_key(|(_, (operand, _))| operand.at_return);
        Ok(shown)
    }
}
