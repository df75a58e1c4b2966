//! Plays every file under tests/cases against a live target, once in each of its forms.
//! docs/testing.md gives the format.

mod common;

use common::{Fixture, Footprint, Form, Header, Outcome, Running, Target, cases_folder, hotfix, hotfix_path};
use libtest_mimic::{Arguments, Trial};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

const REFUSED: i32 = 3;
const BUSY: i32 = 4;

fn main() -> ExitCode {
    let cases = entries(&cases_folder()).into_iter().filter(|path| path.is_dir()).flat_map(|group| entries(&group));
    let trials = cases.flat_map(|path| trials(&path)).collect();
    // A failed step panics, and the harness prints its message under the test's name.
    std::panic::set_hook(Box::new(|_| {}));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn trials(path: &Path) -> Vec<Trial> {
    let source = fs::read_to_string(path).unwrap();
    let header = Header::parse(&source);
    let extension = path.extension().unwrap().to_str().unwrap();
    let default = if matches!(extension, "rs" | "sh") { "rebuild" } else { "unit rebuild" };
    let mut forms: Vec<_> = header.get("forms").unwrap_or(default).split_whitespace().collect();
    if forms.contains(&"rebuild") {
        forms.push("built");
    }
    let needs = header.get("needs").or((extension == "sh").then_some("a download"));
    let trial = |name: &str| {
        let (form, built) = match name {
            "part" => (Form::Part, false),
            "unit" => (Form::Unit, false),
            "rebuild" | "built" => (Form::Rebuild, name == "built"),
            _ => panic!("{}: no form is called {name}", path.display()),
        };
        let (source, extension) = (source.clone(), extension.to_owned());
        let name = format!("{}::{name}", path.strip_prefix(cases_folder()).unwrap().display());
        let trial = Trial::test(name, move || {
            Play::new(&Fixture::new(&source, &extension), form, built).all_steps();
            Ok(())
        });
        match needs {
            Some(needs) => trial.with_kind(format!("needs {needs}")).with_ignored_flag(true),
            None => trial,
        }
    };
    forms.into_iter().map(trial).collect()
}

/// Takes out the options that bear on the verdict, which for a built patch is settled by `hotfix build`.
fn take_rules(words: &mut Vec<String>) -> Vec<String> {
    let mut is_value = false;
    let is_rule = |word: &mut String| {
        let has_value = matches!(word.as_str(), "--only" | "--skip");
        std::mem::replace(&mut is_value, has_value)
            || has_value
            || matches!(word.as_str(), "--keep-values" | "--trust-callers" | "--unchecked")
    };
    words.extract_if(.., is_rule).collect()
}

/// One case in one form, against one live target.
struct Play<'a> {
    fixture: &'a Fixture,
    form: Form,
    /// Patches go through `hotfix build`, which needs this copy of the module: a case may delete the original.
    build_from: Option<PathBuf>,
    target: Target,
    pristine: Footprint,
    background: Option<Running>,
}

impl<'a> Play<'a> {
    fn new(fixture: &'a Fixture, form: Form, built: bool) -> Self {
        let target = fixture.start();
        let build_from = built.then(|| {
            common::sh(fixture.home(), "cp -r . ../original");
            fixture.folder().join("original").join(fixture.old().file_name().unwrap())
        });
        Self { fixture, form, build_from, pristine: target.footprint(), target, background: None }
    }

    fn all_steps(mut self) {
        for (step, rest) in &self.fixture.header.steps {
            match step.as_str() {
                "ask" => self.ask(rest),
                "attach" => self.attach(rest),
                "attach-or-refuse" if self.attach_or_refuse(rest) => {}
                "attach-or-refuse" => return,
                "detach" => self.detach(rest),
                "begin-attach" => self.background = Some(self.begin_attach(rest)),
                "begin-detach" => self.background = Some(self.begin_detach("")),
                "end" => _ = self.background.take().expect("nothing has begun").finish().ok(),
                "refuse" => self.turned_down(rest, REFUSED),
                "busy" => self.turned_down(rest, BUSY),
                "cycles" => (0..rest.parse().unwrap()).for_each(|_: u32| self.cycle()),
                "kill-hotfix" => self.kill_hotfix(rest.parse().unwrap()),
                "sleep" => sleep(Duration::from_secs_f64(rest.parse().unwrap())),
                "shell" => self.shell(rest),
                _ => panic!("no step is called {step}"),
            }
        }
    }

    fn ask(&mut self, step: &str) {
        let (question, expected) = step.split_once("=>").expect("ask IN => OUT");
        assert_eq!(self.target.ask(question.trim()), expected.trim(), "wrong answer to {question}");
    }

    /// `step` is `[VERSION [as NAME]] [OPTION...]`.
    fn begin_attach(&self, step: &str) -> Running {
        let mut words = shlex::split(step).expect("balanced quotes");
        let fix = words.first().and_then(|word| word.parse().ok());
        words.drain(..usize::from(fix.is_some()));
        let mut patch = self.fixture.build(fix.unwrap_or(1), self.form);
        if let Some(old) = &self.build_from {
            let rules = take_rules(&mut words);
            let folder = patch.with_file_name(format!("built{}", rules.concat()));
            let built = folder.join("patch.so");
            fs::create_dir_all(folder).unwrap();
            let build = || hotfix("build").arg(old).arg(&patch).args(&rules).arg("-o").arg(&built);
            if !built.exists() && build().run().code != 0 {
                // Its refusal stands for attach's.
                return build().spawn();
            }
            patch = built;
        }
        if words.first().is_some_and(|word| word == "as") {
            let renamed = self.fixture.folder().join(words.drain(..2).nth(1).unwrap());
            fs::copy(&patch, &renamed).unwrap();
            patch = renamed;
        }
        hotfix("attach").on(&self.target).args(words).arg(patch).spawn()
    }

    fn attach(&self, step: &str) {
        self.begin_attach(step).finish().ok();
    }

    /// Whether the patch went in. For one that may be beyond proof, a clean refusal passes too.
    fn attach_or_refuse(&self, step: &str) -> bool {
        let (arguments, names) = step.split_once("naming").unwrap_or((step, ""));
        let before = self.target.footprint();
        let outcome = self.begin_attach(arguments).finish();
        if outcome.code == REFUSED {
            self.assert_turned_down(&outcome, &before, names);
            return false;
        }
        outcome.ok();
        true
    }

    fn begin_detach(&self, name: &str) -> Running {
        hotfix("detach").on(&self.target).args(shlex::split(name).expect("balanced quotes")).spawn()
    }

    fn detach(&self, name: &str) {
        self.begin_detach(name).finish().ok();
        if name.is_empty() {
            self.target.assert_footprint(&self.pristine);
        }
    }

    fn cycle(&self) {
        self.attach("");
        self.detach("");
    }

    fn turned_down(&self, step: &str, code: i32) {
        let (arguments, names) = step.split_once("naming").unwrap_or((step, ""));
        let before = self.target.footprint();
        let outcome = self.begin_attach(arguments).finish().exits(code);
        self.assert_turned_down(&outcome, &before, names);
    }

    fn assert_turned_down(&self, outcome: &Outcome, before: &Footprint, names: &str) {
        self.target.assert_footprint(before);
        // The folder's random name could hold a short word by chance.
        let said = outcome.said().replace(self.fixture.folder().to_str().unwrap(), "");
        for name in names.split_whitespace() {
            assert!(said.contains(name), "hotfix does not name {name}:\n{said}");
        }
    }

    /// Kills attach or detach at a random instant; a plain detach must then clean up.
    fn kill_hotfix(&mut self, trials: u32) {
        let mut chance = fastrand::Rng::with_seed(1);
        self.cycle();
        let began = Instant::now();
        self.attach("");
        let span = began.elapsed();
        self.detach("");
        for trial in 0..trials {
            let running = if trial % 2 == 0 {
                self.begin_attach("")
            } else {
                self.attach("");
                self.begin_detach("")
            };
            sleep(span.mul_f64(chance.f64()));
            running.kill();
            self.ask("0 => 0");
            self.detach("");
        }
    }

    fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(self.fixture.home());
        Outcome::of(shell.env("PID", self.target.pid().to_string()).env("HOTFIX", hotfix_path())).ok();
    }
}
