//! What attach, status, detach, check and build do with their options, and what they say.

use crate::common::{Form, hotfix, sh};
use crate::{digits, field};
use serde_json::json;

#[test]
fn attach_status_and_detach_tell_what_happened() {
    let fixture = digits();
    let target = fixture.start();
    hotfix("status").on(&target).run().ok().says("no patches");
    target.attach(fixture.patch(1)).ok().says("attached patch.so").says("tens (case.c:").says("longest pause");
    target.attach(fixture.patch(1)).ok().says("already attached");
    target.attach(fixture.patch(2)).ok().says("updated patch.so").says("ones");
    hotfix("status").on(&target).run().ok().says("1 patch").says("digest").says("tens").says("ones");
    hotfix("detach").on(&target).arg("pacth.so").run().ok().says("no patch named pacth.so; it still has patch.so");
    target.detach().ok().says("detached patch.so");
    target.detach().ok().says("no patches");
}

#[test]
fn json_has_one_object_for_each_result_and_each_failure() {
    let fixture = digits();
    let target = fixture.start();
    let run = |words: &str, patch: Option<u32>, code| {
        let outcome =
            hotfix(words).arg("--json").on(&target).args(patch.map(|fix| fixture.patch(fix))).run().exits(code);
        assert_eq!(outcome.stderr, "");
        let [line] = &outcome.json()[..] else { panic!("{outcome:?}") };
        assert_eq!(line["pid"], target.pid());
        line.clone()
    };
    let attached = run("attach", Some(1), 0);
    assert_eq!((&attached["result"], &attached["replaced"][0]["name"]), (&json!("attached"), &json!("tens")));
    assert!(attached["elapsed_ns"].as_u64() > attached["longest_pause_ns"].as_u64());
    let refused = run("attach", Some(3), 3);
    assert_eq!(refused["result"], "refused");
    assert!(field(refused["violations"].as_array().unwrap(), "rule").contains(&&json!("layout")), "{refused}");
    assert_eq!(run("status", None, 0)["patches"][0]["functions"], json!(["tens"]));
    assert_eq!(run("detach", None, 0)["patches"], json!(["patch.so"]));
    assert_eq!(run("detach", None, 0)["result"], "already-detached");
}

#[test]
fn a_dry_run_changes_nothing() {
    let fixture = digits();
    let mut target = fixture.start();
    let (before, maps) = (target.footprint(), target.proc("maps"));
    hotfix("attach --dry-run").on(&target).arg(fixture.patch(1)).run().ok().says("tens").says("nothing changed");
    hotfix("attach --dry-run").on(&target).arg(fixture.patch(3)).run().exits(3);
    target.assert_footprint(&before);
    assert_eq!(target.proc("maps"), maps);
    assert_eq!(target.ask(0), "11");
}

#[test]
fn only_and_skip_choose_the_functions() {
    let fixture = digits();
    let mut target = fixture.start();
    for (options, answer) in [("--only ones", "12"), ("--skip ones", "21"), ("--only tens,ones", "22")] {
        hotfix("attach").on(&target).args(options.split(' ')).arg(fixture.patch(2)).run().ok();
        assert_eq!(target.ask(0), answer, "{options}");
        target.detach().ok();
    }
    let mistyped = hotfix("attach --only tns").on(&target).arg(fixture.patch(2)).run().says("tns");
    assert_ne!(mistyped.code, 0);
    assert_eq!(target.ask(0), "11");
}

#[test]
fn check_judges_files_alone() {
    let fixture = digits();
    let check = |fix| hotfix("check").arg(fixture.old()).arg(fixture.patch(fix)).run();
    check(1).ok().says("accepted").says("tens");
    check(3).exits(3).says("struct digits").says("inserted");
    hotfix("check").arg(fixture.patch(1)).run().exits(2).says("hotfix check OLD");
}

#[test]
fn a_built_patch_is_described_and_attaches_to_a_stripped_copy() {
    let fixture = digits();
    let built = fixture.folder().join("fix.so");
    hotfix("build")
        .arg(fixture.old())
        .arg(fixture.build(1, Form::Rebuild))
        .arg("-o")
        .arg(&built)
        .run()
        .ok()
        .says("tens");
    let described = hotfix("check --json").arg(&built).run().ok().json().remove(0);
    assert!(sh(fixture.home(), "readelf -n target").contains(described["build_id"].as_str().unwrap()));

    sh(fixture.home(), "strip target");
    let mut target = fixture.start();
    target.attach(&built).ok();
    assert_eq!(target.ask(0), "21");
    assert_eq!(hotfix("status --json").on(&target).run().ok().json()[0]["patches"][0]["digest"], described["digest"]);
}

#[test]
fn build_loses_no_file() {
    let fixture = digits();
    let (old, new, earlier) = (fixture.old(), fixture.patch(1), fixture.folder().join("fix.so"));
    std::fs::write(&earlier, "earlier").unwrap();
    let contents = || [&old, &new, &earlier].map(|path| std::fs::read(path).unwrap());
    let before = contents();
    for input in [&old, &new] {
        hotfix("build").arg(&old).arg(&new).arg("-o").arg(input).run().exits(2).says("one of the inputs");
    }
    hotfix("build").arg(&old).arg(fixture.patch(3)).arg("-o").arg(&earlier).run().exits(3);
    hotfix("build").arg(&old).arg(&new).arg("-o").arg(earlier.join("x.so")).run().exits(1).says("cannot write");
    assert!(contents() == before);
}
