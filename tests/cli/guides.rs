//! Runs the guides as a reader would.
//!
//! A block of code that begins with a comment is written to the file that the comment names. In a `console` block,
//! each line of output that is shown must appear, with any pid for 4242, and anything for `...`.

use crate::common::{Target, hotfix_path};
use regex::Regex;
use std::fs;
use std::path::Path;
use std::process::Command;

const END: &str = "-- end of output --";

fn follow(guide: &str, folder: &Path) {
    let path = format!("{}:{}", hotfix_path().parent().unwrap().display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["-c", "echo ready; exec bash 2>&1"])
        .current_dir(folder)
        .env("PATH", path)
        .env_remove("CARGO_TARGET_DIR");
    let mut bash = Target::spawn(&mut bash);
    for block in guide.split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        if language == "console" {
            format!("\n{text}").split("\n$ ").skip(1).for_each(|exchange| run(&mut bash, exchange));
        } else {
            let (comment, code) = text.split_once('\n').unwrap();
            let file = folder.join(comment.split(' ').nth(1).unwrap());
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, code).unwrap();
        }
    }
}

fn run(bash: &mut Target, exchange: &str) {
    let mut lines = exchange.lines();
    let command = lines.next().unwrap();
    bash.send(format!("{command}\necho {END} $?"));
    let mut said = Vec::new();
    let status = loop {
        let line = bash.read_line();
        match line.strip_prefix(END) {
            Some(status) => break status.trim().to_owned(),
            None => said.push(line),
        }
    };
    assert_eq!(status, if exchange.contains("\nrefused:") { "3" } else { "0" }, "{command}\n{said:#?}");
    for shown in lines {
        let pattern = regex::escape(shown.trim()).replace("4242", r"\d+").replace(r"\.\.\.", ".*");
        let pattern = Regex::new(&format!("^{pattern}$")).unwrap();
        assert!(said.iter().any(|line| pattern.is_match(line)), "{command}\ndid not say {shown:?}:\n{said:#?}");
    }
}

#[test]
fn c() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("shop.c"), include_str!("../../scripts/shop.c")).unwrap();
    follow(include_str!("../../docs/c.md"), folder.path());
}

#[test]
#[ignore = "needs root where there is Yama"]
fn cpp() {
    follow(include_str!("../../docs/cpp.md"), tempfile::tempdir().unwrap().path());
}

#[test]
#[ignore = "needs root where there is Yama"]
fn rust() {
    follow(include_str!("../../docs/rust.md"), tempfile::tempdir().unwrap().path());
}
