//! Redirects every function of a running program to its own trampoline, which must change nothing.
//!
//! `HOTFIX_SURVEY='COMMAND' cargo test --lib every_function -- --nocapture` does the same to another program, which
//! must keep running, and prints the share of its functions that each method reaches.

use super::enter;
use super::ledger::Redirect;
use crate::elf::Binary;
use hotfix_injector::Process;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// Keeps much of libc busy in two threads, and on request compares one round's result with the first.
const WORKLOAD: &str = r#"
#include <math.h>
#include <pthread.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

struct node { struct node *next; };
static struct node chain[99];
static unsigned long expected;
static _Atomic int wrong;

__attribute__((noipa)) int zero(void) { return 0; }
__attribute__((noipa)) void nothing(void) {}
__attribute__((noipa)) int apply(int (*f)(void)) { return f() + 1; }
__attribute__((noipa)) struct node *last(struct node *n) { while (n->next) n = n->next; return n; }
__attribute__((noipa)) int length(struct node *n) { int c = 0; for (; n; n = n->next) c++; return c; }
static int compare(const void *a, const void *b) { return strcoll(*(char **)a, *(char **)b); }

static unsigned long round_of_work(void)
{
    char *lines[32], text[99];
    unsigned long sum = apply(zero) + length(chain) + (last(chain) - chain);
    regex_t pattern;
    regcomp(&pattern, "^([0-9]+)\\.(1|2)[0-9]*e", REG_EXTENDED);
    for (time_t i = 0; i < 32; i++) {
        int n = snprintf(text, sizeof text, "%e %a %s", pow(1.7, i), sin(i), "x");
        strftime(text + n, sizeof text - n, " %c", gmtime_r(&i, &(struct tm){0}));
        lines[i] = strdup(text);
    }
    qsort(lines, 32, sizeof *lines, compare);
    for (int i = 0; i < 32; free(lines[i++]), nothing())
        sum = sum * 31 + strtod(lines[i], NULL) + regexec(&pattern, lines[i], 0, NULL, 0) + strlen(lines[i]), sum %= 1000003;
    regfree(&pattern);
    return sum;
}

static void *work(void *unused) { for (;;) wrong |= round_of_work() != expected; }

int main(void)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    for (int i = 1; i < 99; i++)
        chain[i - 1].next = &chain[i];
    expected = round_of_work();
    pthread_create(&(pthread_t){0}, NULL, work, NULL);
    do
        puts(wrong || round_of_work() != expected ? "wrong" : "right"), fflush(stdout);
    while (getchar() != EOF);
}
"#;

struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn verdict(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().expect("the target died").unwrap()
    }

    fn ask(&mut self) -> String {
        self.0.stdin.as_ref().unwrap().write_all(b"?").unwrap();
        self.verdict()
    }

    fn process(&self) -> Process {
        Process::open(self.0.id() as i32).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn method(redirect: &Redirect) -> &'static str {
    match redirect {
        Redirect { needs_stop: true, .. } => "all stopped",
        Redirect { island: Some(_), .. } => "punned",
        Redirect { padding: Some(_), .. } => "padding",
        Redirect { steer, site, .. } if *steer == site.at => "one jump",
        _ => "undone",
    }
}

/// The names of the functions, by method.
fn redirect_everything(process: &Process, module: &str) -> BTreeMap<String, Vec<String>> {
    let modules = process.modules().unwrap();
    let module = modules.iter().find(|found| found.path.to_string_lossy().contains(module)).unwrap();
    let binary = Binary::of_module(module).unwrap();
    let originals = crate::program::originals(&binary).unwrap();
    let outcome = enter(process, Duration::from_secs(30), |session| {
        let (mut methods, mut probes) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for original in &originals {
            let entry = session.redirect(module, original)?.ok();
            let redirect = entry.map(|entry| &session.ledger().redirects[&entry]);
            methods.entry(redirect.map_or("refused", method).to_owned()).or_default().push(original.name.clone());
            probes.extend(entry.zip(redirect.map(|redirect| Some(redirect.trampoline.start))));
        }
        session.intercept(probes).map(|()| methods)
    });
    let methods = outcome.unwrap();
    for (method, names) in &methods {
        let share = 100.0 * names.len() as f64 / originals.len() as f64;
        println!("{method:>12} {:6} {share:6.2}%  {}", names.len(), names[..names.len().min(4)].join(", "));
    }
    methods
}

fn code(process: &Process) -> Vec<Vec<u8>> {
    let module = process.modules().unwrap().remove(0);
    module.code().map(|code| process.read_vec(code.start, (code.end - code.start) as usize).unwrap()).collect()
}

#[test]
fn a_busy_program_computes_the_same_and_gets_its_code_back() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("work.c"), WORKLOAD).unwrap();
    let mut used = BTreeMap::new();
    for flags in ["-O2 -static-pie", "-Os -static", "-Os", "-O0", "-O1 -fcf-protection"] {
        let script = format!("cc {flags} work.c -pthread -lm -o work");
        assert!(Command::new("sh").args(["-c", &script]).current_dir(&folder).status().unwrap().success());
        let mut target = Running::start(&mut Command::new(folder.path().join("work")));
        assert_eq!(target.verdict(), "right");
        let (process, before) = (target.process(), code(&target.process()));

        println!("{flags}");
        used.extend(redirect_everything(&process, "work"));
        assert!(code(&process) != before);
        assert_eq!(target.ask(), "right", "redirected, with {flags}");
        super::detach(&process, None, Duration::from_secs(30), false).unwrap();
        assert!(code(&process) == before, "the code is not as it was, with {flags}");
        assert_eq!(target.ask(), "right", "restored, with {flags}");
    }
    for method in ["one jump", "undone", "padding", "punned", "all stopped"] {
        assert!(used.contains_key(method), "no function was reached by `{method}`");
    }

    if let Ok(command) = std::env::var("HOTFIX_SURVEY") {
        let mut target = Running::start(Command::new("sh").args(["-c", &format!("exec {command}")]));
        std::thread::sleep(Duration::from_secs(1));
        println!("{command}");
        redirect_everything(&target.process(), &std::env::var("HOTFIX_SURVEY_MODULE").unwrap_or_default());
        std::thread::sleep(Duration::from_secs(1));
        assert!(target.0.try_wait().unwrap().is_none(), "it has ended");
    }
}
