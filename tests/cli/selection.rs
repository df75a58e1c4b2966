//! `--pid`, `--match`, `--all`, `--tree`, and commands with no target.

use crate::common::{Outcome, hotfix, hotfix_path};
use crate::{digits, field, marker, start_as};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

#[test]
fn pids_repeat_and_each_gets_its_own_result() {
    let fixture = digits();
    let mut targets = [fixture.start(), fixture.start()];
    let [first, second] = &targets;
    let attach = hotfix("attach --json").on(first).args(["--pid", "5000000"]).on(second).on(first);
    let lines = attach.arg(fixture.patch(1)).run().exits(1).json();
    assert_eq!(field(&lines, "pid"), [first.pid(), 5_000_000, second.pid()]);
    assert_eq!(field(&lines, "result"), ["attached", "error", "attached"]);
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["21", "21"]);
}

#[test]
fn a_pattern_never_matches_hotfix_or_its_ancestors() {
    let (fixture, marker) = (digits(), marker());
    // The `exit`s keep each shell alive, with the marker on its command line.
    let script = format!(r#"sh -c '"$0" attach --match {marker} "$1"; exit' "$0" "$1"; exit"#);
    let attach = || Outcome::of(Command::new("sh").args(["-c", &script]).arg(hotfix_path()).arg(fixture.patch(1)));
    attach().exits(1).says("no process matches");
    let mut target = start_as(&fixture, &marker);
    attach().ok();
    assert_eq!(target.ask(0), "21");
}

#[test]
fn a_pattern_with_several_matches_needs_all() {
    let (fixture, marker) = (digits(), marker());
    let mut targets = ["one", "two"].map(|name| start_as(&fixture, format!("{marker} {name}")));
    let attach = |words: &str, pattern: &str| hotfix(words).arg(pattern).arg(fixture.patch(1)).run();
    let [first, second] = targets.each_ref().map(|target| target.pid().to_string());

    attach("attach --match", &marker).exits(2).says(&first).says(&second).says("--all");
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["11", "11"]);
    attach("attach --match", &format!("^{marker} t.o$")).ok();
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["11", "21"]);
    attach("attach --all --match", &marker).ok().says("already attached");
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["21", "21"]);
    hotfix("detach --all --match").arg(&marker).run().ok();
    assert_eq!(targets.each_mut().map(|target| target.ask(0)), ["11", "11"]);
}

#[test]
fn a_tree_goes_parent_first() {
    let (fixture, marker) = (digits(), marker());
    let mut target = start_as(&fixture, &marker);
    target.ask(-3);
    let child = |pid: &i32| {
        let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        children.trim().parse().ok()
    };
    let family: Vec<i32> = std::iter::successors(Some(target.pid()), child).collect();
    assert_eq!(family.len(), 4);

    let youngest = ["--pid", &family[3].to_string()];
    let lines = hotfix("attach --json --tree").args(youngest).on(&target).arg(fixture.patch(1)).run().ok().json();
    assert_eq!(field(&lines, "pid"), family);
    let patched = || hotfix("list --json --patched").arg(&marker).run().ok().json().len();
    assert_eq!(patched(), 4);
    hotfix("detach").on(&target).run().ok();
    assert_eq!(patched(), 3);
    assert_eq!(hotfix("detach --json --tree --all --match").arg(&marker).run().ok().json().len(), 4);
    assert_eq!(patched(), 0);
}

#[test]
fn command_lines_and_paths_may_hold_any_bytes() {
    let (fixture, marker) = (digits(), marker());
    let mut target =
        start_as(&fixture, OsStr::from_bytes(&[b"\xff\x1b[2J\n", marker.as_bytes(), "商店".as_bytes()].concat()));
    let patch = fixture.folder().join(OsStr::from_bytes(&["修复\x1b[31m".as_bytes(), b"\xfe.so"].concat()));
    std::fs::copy(fixture.patch(1), &patch).unwrap();
    let pattern = format!("{marker}商.");

    let attached = hotfix("attach --match").arg(&pattern).arg(&patch).run().ok().says("修复");
    assert_eq!(target.ask(0), "21");
    let listed = hotfix("list").arg(&pattern).run().ok().says("商店").says("修复");
    assert_eq!(listed.stdout.lines().count(), 2);
    let status = hotfix("status").on(&target).run().ok().says("商店");
    let json = hotfix("list --json").arg(&pattern).run().ok();
    assert_eq!(json.json()[0]["command"], format!("\u{fffd}\x1b[2J\n{marker}商店"));
    let detached = hotfix("detach").on(&target).arg(&patch).run().ok();
    assert_eq!(target.ask(0), "11");
    for outcome in [attached, listed, status, json, detached] {
        assert!(!outcome.said().contains('\x1b'), "{outcome:?}");
    }
}

#[test]
fn list_shows_what_each_process_is() {
    let (fixture, marker) = (digits(), marker());
    let (patched, plain) = (start_as(&fixture, &marker), start_as(&fixture, &marker));
    patched.attach(fixture.patch(1)).ok();
    let user = crate::common::sh("/", "id -un 2>/dev/null || true");
    let lines = hotfix("list --json").arg(&marker).run().ok().json();
    assert_eq!(lines.len(), 2);
    for (target, patches) in [(&patched, &["patch.so"][..]), (&plain, &[])] {
        let wanted = serde_json::json!({
            "pid": target.pid(), "user": user.trim(), "threads": 1, "command": marker,
            "patches": patches, "patchable": true, "reason": null,
        });
        assert!(lines.contains(&wanted), "{lines:?}");
    }
}

/// With no target, a command looks at every process, so this test has a pid namespace of its own.
#[test]
#[ignore = "needs root"]
fn bare_detach_takes_the_one_patched_process() {
    let fixture = digits();
    let script = r#"
        for name in a b; do mkfifo $name.in $name.out; ./target <$name.in >$name.out & eval $name=$!; done
        exec 3>a.in 4<a.out 5>b.in 6<b.out
        read ready <&4; read ready <&6
        answers() { echo 0 >&3; echo 0 >&5; read x <&4; read y <&6; test "$x $y" = "$1"; }

        $HOTFIX detach | grep 'no process'
        $HOTFIX attach --pid $a $PATCH; answers '21 11'
        $HOTFIX detach; answers '11 11'

        cp $PATCH other.so
        $HOTFIX attach --pid $a $PATCH; $HOTFIX attach --pid $b other.so
        test $($HOTFIX status --json | wc -l) = 2
        $HOTFIX detach 2>said || test $? = 2
        grep -w $a said; grep -w $b said; answers '21 21'
        $HOTFIX detach $a 2>&1 | grep -e "--pid $a"
        $HOTFIX detach ohter.so | grep 'still attached: other.so, patch.so'
        $HOTFIX detach other.so; answers '21 11'
        $HOTFIX attach --pid $b $PATCH
        $HOTFIX detach --all; answers '11 11'
    "#;
    let mut shell = Command::new("unshare");
    shell.args(["--pid", "--fork", "--mount-proc", "sh", "-exc", script]).current_dir(fixture.home());
    Outcome::of(shell.env("HOTFIX", hotfix_path()).env("PATCH", fixture.patch(1))).ok();
}

#[test]
fn a_process_that_exits_meanwhile_is_no_failure() {
    // The first target's hook ends the second, which has been selected by then.
    let fixture = crate::Fixture::c(
        "#include <signal.h>
        #include <stdlib.h>
        #include <unistd.h>
        #if FIX
        int hotfix_on_attach(const char *pid) { return kill(atoi(pid), SIGKILL); }
        #endif
        long answer(long x) { return x + FIX; }",
    );
    let (mut first, second) = (fixture.start(), fixture.start());
    let attach = hotfix("attach --json").on(&first).on(&second).arg("--arg").arg(second.pid().to_string());
    let lines = attach.arg(fixture.patch(1)).run().ok().json();
    assert_eq!(field(&lines, "result"), ["attached", "exited"]);
    assert_eq!(first.ask(0), "1");
}
