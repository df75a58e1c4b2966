//! `hotfix dev` follows a file through all that builds do to it.

use crate::common::{Running, hotfix};
use crate::digits;
use nix::sys::signal::Signal;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

#[track_caller]
fn next_result(dev: &Running) -> String {
    serde_json::from_str::<serde_json::Value>(&dev.read_line()).unwrap()["result"].as_str().unwrap().into()
}

#[test]
fn each_version_takes_effect_and_a_refusal_leaves_the_last_good_one() {
    let fixture = digits();
    let mut target = fixture.start();
    let folder = fixture.folder().join("build");
    let path = folder.join("patch.so");
    let dev = hotfix("dev --json").on(&target).arg(&path).spawn();

    // Version 0 is the original source.
    for (fix, result, answer) in
        [(1, "attached", "21"), (3, "refused", "21"), (2, "updated", "22"), (0, "updated", "11")]
    {
        let patch = fixture.patch(fix);
        if fix < 3 {
            _ = fs::remove_dir_all(&folder);
            fs::create_dir(&folder).unwrap();
        }
        fs::copy(patch, &path).unwrap();
        assert_eq!((&*next_result(&dev), &*target.ask(0)), (result, answer), "version {fix}");
    }
    target.signal(Signal::SIGKILL);
    dev.finish().ok();
}

#[test]
fn a_file_that_parses_but_is_still_being_written_is_waited_for() {
    let fixture = digits();
    let mut target = fixture.start();
    let path = fixture.folder().join("patch.so");
    let whole = fs::read(fixture.patch(2)).unwrap();
    let file = File::create(&path).unwrap();
    file.write_all_at(&fs::read(fixture.patch(1)).unwrap(), 0).unwrap();

    let dev = hotfix("dev --json").on(&target).arg(&path).spawn();
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(target.ask(0), "11");
    file.write_all_at(&whole, 0).unwrap();
    file.set_len(whole.len() as u64).unwrap();
    drop(file);
    assert_eq!((&*next_result(&dev), &*target.ask(0)), ("attached", "22"));
    dev.kill();
    assert_eq!(target.ask(0), "22");
}

#[test]
fn a_file_that_is_left_cut_short_is_reported_and_outlived() {
    let fixture = digits();
    let mut target = fixture.start();
    let (path, whole) = (fixture.folder().join("patch.so"), fs::read(fixture.patch(1)).unwrap());
    fs::write(&path, &whole[..3000]).unwrap();
    let dev = hotfix("dev --json").on(&target).arg(&path).spawn();
    assert_eq!(next_result(&dev), "error");
    fs::write(&path, whole).unwrap();
    assert_eq!((&*next_result(&dev), &*target.ask(0)), ("attached", "21"));
}
