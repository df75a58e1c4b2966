//! Each error names its cause and its cure, and leaves the target as it was.

use crate::common::{Fixture, Hotfix, Outcome, Target, hotfix, hotfix_path, sh, wait_until};
use crate::digits;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, geteuid};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Above the kernel's largest pid.
const NO_PROCESS: &str = "5000000";
const NOBODY: u32 = 65534;

fn attach_to(pid: impl ToString, fixture: &Fixture) -> Outcome {
    hotfix("attach --pid").arg(pid.to_string()).arg(fixture.patch(1)).run()
}

/// Root's tests take the part of an ordinary user, who needs a copy of hotfix that is within reach.
fn as_ordinary_user(fixture: &Fixture, words: &str) -> Hotfix {
    if !geteuid().is_root() {
        return hotfix(words);
    }
    fs::set_permissions(fixture.folder(), Permissions::from_mode(0o755)).unwrap();
    Outcome::of(Command::new("cp").arg("-n").arg(hotfix_path()).arg(fixture.folder().join("hotfix")));
    let mut command = Command::new(fixture.folder().join("hotfix"));
    command.args(words.split_whitespace()).uid(NOBODY).gid(NOBODY).current_dir("/");
    Hotfix(command)
}

fn start_as_ordinary_user(fixture: &Fixture) -> Target {
    let mut command = Command::new(fixture.old());
    if geteuid().is_root() {
        fs::set_permissions(fixture.folder(), Permissions::from_mode(0o755)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    Target::spawn(&mut command)
}

#[test]
fn no_such_process() {
    attach_to(NO_PROCESS, &digits()).exits(1).says("no such process: 5000000").says("hotfix list");
    for command in ["detach", "status", "status --tree"] {
        hotfix(command).args(["--pid", NO_PROCESS]).run().exits(1).says("no such process");
    }
}

#[test]
fn a_zombie() {
    let fixture = digits();
    let target = fixture.start();
    target.signal(Signal::SIGKILL);
    wait_until("it is a zombie", || target.proc("status").contains("State:\tZ"));
    attach_to(target.pid(), &fixture).exits(1).says("zombie");
}

#[test]
fn a_thread_id_given_as_a_pid() {
    let fixture = Fixture::c(
        "#include <pthread.h>
        #include <unistd.h>
        static void *idle(void *unused) { for (;;) pause(); return unused; }
        void start(void) { pthread_t thread; pthread_create(&thread, 0, idle, 0); }
        long answer(long x) { return x + FIX; }",
    );
    let target = fixture.start();
    let tid = sh("/", &format!("ls /proc/{0}/task | grep -vx {0}", target.pid()));
    attach_to(tid.trim(), &fixture).exits(1).says("is a thread").says(&format!("--pid {}", target.pid()));
}

#[test]
fn an_ordinary_user_patches_their_own_process() {
    let fixture = digits();
    let mut target = start_as_ordinary_user(&fixture);
    as_ordinary_user(&fixture, "attach").on(&target).arg(fixture.patch(1)).run().ok();
    assert_eq!(target.ask(0), "21");
    as_ordinary_user(&fixture, "status").on(&target).run().ok().says("patch.so");
    as_ordinary_user(&fixture, "detach").on(&target).run().ok();
    assert_eq!(target.ask(0), "11");
}

#[test]
#[ignore = "needs root"]
fn another_users_process() {
    let fixture = digits();
    let target = fixture.start();
    let attach = as_ordinary_user(&fixture, "attach").on(&target).arg(fixture.patch(1));
    attach.run().exits(1).says("another user (root)").says("sudo");
    as_ordinary_user(&fixture, "list").arg(fixture.old()).run().ok().says("no: another user's");
}

#[test]
fn a_process_that_is_not_dumpable() {
    let fixture = Fixture::c(
        "#include <sys/prctl.h>
        void start(void) { prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); }
        long answer(long x) { return x + FIX; }",
    );
    let target = start_as_ordinary_user(&fixture);
    let attach = as_ordinary_user(&fixture, "attach").on(&target).arg(fixture.patch(1));
    attach.run().exits(1).says("not dumpable").says("sudo");
}

#[test]
fn a_process_that_is_already_traced() {
    let fixture = digits();
    let mut target = fixture.start();
    target.attach(fixture.patch(2)).ok();
    ptrace::seize(Pid::from_raw(target.pid()), ptrace::Options::empty()).unwrap();
    let tracer = format!("pid {}", nix::unistd::gettid());
    attach_to(target.pid(), &fixture).exits(1).says("already traced by").says(&tracer);
    target.detach().exits(1).says(&tracer);
    hotfix("status").on(&target).run().ok().says("patch.so");
    hotfix("get digits.tens").on(&target).run().ok().says("10");
    hotfix("list --patched").arg(fixture.old()).run().ok().says("no: already traced").says("patch.so");
    assert_eq!(target.ask(0), "22");
}

#[test]
#[ignore = "needs gcc-multilib"]
fn a_32_bit_target_or_patch() {
    let (wide, narrow) = (digits(), Fixture::c("//: flags -O2 -m32\nlong answer(long x) { return x + FIX; }"));
    attach_to(narrow.start().pid(), &wide).exits(1).says("32-bit").says("x86-64");
    attach_to(wide.start().pid(), &narrow).exits(1).says("32-bit").says("x86-64");
}

#[test]
fn files_that_are_no_patch() {
    let fixture = digits();
    let mut target = fixture.start();
    let before = target.footprint();
    let good = fixture.patch(1);
    let files = [
        ("true", 1, ["bad.so", "No such file"]),
        (": > bad.so", 1, ["bad.so", "empty"]),
        ("head -c 3000 $GOOD > bad.so", 1, ["truncated", "again"]),
        ("head -c 10 $GOOD > bad.so", 1, ["truncated", "again"]),
        ("cp src/case.c bad.so", 1, ["not an ELF file", "-shared"]),
        ("mkdir bad.so", 1, ["bad.so", "not a regular file"]),
        ("mkfifo bad.so", 1, ["bad.so", "not a regular file"]),
        ("cc -g -DFIX=1 -c src/case.c -o bad.so", 1, ["object file", "-shared"]),
        (r"cp $GOOD bad.so; printf '\267' | dd of=bad.so bs=1 seek=18 conv=notrunc", 1, ["AARCH64", "x86-64"]),
        ("cc -O2 -DFIX=1 -shared -fPIC src/case.c -o bad.so", 3, ["bad.so", "-g"]),
    ];
    let bad = fixture.folder().join("bad.so");
    for (script, code, [cause, cure]) in files {
        sh(fixture.folder(), &format!("rm -rf bad.so; GOOD={}; {script}", good.display()));
        assert_eq!(target.attach(&bad).exits(code).says(cause).says(cure).stdout, "");
        hotfix("check").arg(fixture.old()).arg(&bad).run().exits(code).says(cause);
    }
    target.assert_footprint(&before);
    assert_eq!(target.ask(0), "11");
}

#[test]
fn mistakes_in_the_arguments() {
    let mistakes = [
        ("attach patch.so", "--pid PID or --match REGEX"),
        ("attach --all patch.so", "--pid PID or --match REGEX"),
        ("attach --pid 5000000", "<PATCH>"),
        ("status --pid 0", "--pid"),
        ("status --pid=-1", "--pid"),
        ("status --pid shop", "shop"),
        ("status --match (", "unclosed group"),
        ("status --pid 5000000 --match x", "cannot be used with"),
        ("detach --pid 5000000 --timeout soon", "such as 5s"),
        ("check old new --only ,", "at least one function"),
        ("attach 5000000 patch.so", "--pid 5000000"),
        ("atach", "attach"),
    ];
    for (words, hint) in mistakes {
        assert_eq!(hotfix(words).run().exits(2).says(hint).stdout, "");
        let json = hotfix(words).arg("--json").run().exits(2).json();
        assert!(json[0]["message"].as_str().unwrap().contains(hint), "{json:?}");
    }
}
