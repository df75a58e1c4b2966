//! The demo and the Debian package.

use crate::common::{Hotfix, Outcome, hotfix_path, sh};
use crate::digits;
use std::path::Path;
use std::process::Command;

fn script(name: &str) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name));
    command.env("HOTFIX", hotfix_path()).current_dir("/");
    command
}

#[test]
fn the_demo_fixes_refuses_and_rolls_back() {
    Outcome::of(&mut script("demo")).ok().says("total: 400").says("refused:").says("struct order").says("detached");
}

#[test]
#[ignore = "needs dpkg-dev"]
fn the_package_holds_a_hotfix_that_works() {
    let fixture = digits();
    Outcome::of(script("package").arg(fixture.folder()).env("DPKG_DEB_COMPRESSOR_TYPE", "none")).ok();
    assert!(sh(fixture.folder(), "dpkg-deb --field hotfix_*.deb Depends").contains("libc6"));
    let files = sh(fixture.folder(), "dpkg-deb --vextract hotfix_*.deb root");
    for file in ["man1/hotfix-attach.1.gz", "completions/hotfix", "system/hotfix.service", "include/hotfix.h"] {
        assert!(files.contains(file), "{files}");
    }
    let mut target = fixture.start();
    let installed = Hotfix(Command::new(fixture.folder().join("root/usr/bin/hotfix")));
    installed.arg("attach").on(&target).arg(fixture.patch(1)).run().ok();
    assert_eq!(target.ask(0), "21");
}
