//! The help, and all that is generated from it.

use crate::common::{Fixture, hotfix, sh};

fn commands() -> Vec<String> {
    let help = hotfix("--help").run().ok().stdout;
    let list = help.split_once("Commands:\n").unwrap().1.split_once("\n\n").unwrap().0;
    let names = list.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(String::from).collect()
}

#[test]
fn every_command_has_an_example_a_man_page_and_completions() {
    let folder = tempfile::tempdir().unwrap();
    hotfix("generate man").arg(folder.path()).run().ok();
    let completions = ["bash", "zsh", "fish"].map(|shell| hotfix("generate").arg(shell).run().ok().says("keep-values"));
    let commands = commands();
    assert!(commands.iter().any(|name| name == "attach"));
    for name in commands {
        let help = hotfix(&name).arg("--help").run().ok().stdout;
        let examples = help.split_once("\nExample").unwrap_or_else(|| panic!("{name} has no example")).1;
        assert!(examples.contains(&format!("hotfix {name}")), "{examples}");
        assert!(std::fs::read_to_string(folder.path().join(format!("hotfix-{name}.1"))).unwrap().contains("Example"));
        assert!(completions.iter().all(|script| script.stdout.contains(&name)));
    }
}

#[test]
fn the_reference_is_current() {
    let current = hotfix("generate reference").run().ok().stdout == include_str!("../../docs/commands.md");
    assert!(current, "run `cargo run -- generate reference > docs/commands.md`");
}

#[test]
fn the_header_makes_hooks_work_in_cpp_with_hidden_visibility() {
    let fixture = Fixture::new(
        r#"//: flags -O2 -fvisibility=hidden -Wall -Werror
        #include "hotfix.h"
        #include <cstdlib>
        long offset;
        #if FIX
        int hotfix_on_attach(const char *arg) { offset = std::atol(arg); return 0; }
        void hotfix_on_detach(void) { offset = 7; }
        #endif
        extern "C" long answer(long x) { return x + offset + FIX; }"#,
        "cc",
    );
    std::fs::write(fixture.folder().join("src/hotfix.h"), hotfix("generate header").run().ok().stdout).unwrap();
    sh(fixture.folder(), "cc -std=c89 -pedantic-errors -fsyntax-only src/hotfix.h");
    let mut target = fixture.start();
    hotfix("attach --arg -100").on(&target).arg(fixture.patch(1)).run().ok();
    assert_eq!(target.ask(0), "-99");
    target.detach().ok();
    assert_eq!(target.ask(0), "7");
}
