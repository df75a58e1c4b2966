//! Code of a patch that runs at attach and detach, and the target's libraries that a patch draws on.

mod common;

use common::{Fixture, Form, Target, hotfix, sh};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

const HEADERS: &str = "#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
";

fn fixture(source: &str) -> Fixture {
    Fixture::c(&format!("{HEADERS}{source}"))
}

fn attach_with(fixture: &Fixture, target: &Target, arg: impl AsRef<OsStr>) -> common::Outcome {
    hotfix("attach --timeout 1s --arg").arg(arg).on(target).arg(fixture.patch(1)).run()
}

#[test]
fn hooks_run_once_each_and_the_argument_arrives_intact() {
    let fixture = fixture(
        "long state[3];
        long answer(long x) { return x < 3 ? state[x] : FIX; }
        #if FIX
        int hotfix_on_attach(const char *arg) {
            char *copy = strdup(arg);
            for (state[0] = 0; *copy; copy++) state[0] = (state[0] * 31 + (unsigned char)*copy) % 1000003;
            return state[1]++, 0;
        }
        void hotfix_on_detach(void) { state[2]++; }
        #endif",
    );
    let mut target = fixture.start();
    let long = "长".repeat(40_000);
    for (round, arg) in (1..).zip(["修复 '\"\n".as_bytes(), b"\xff\xfe", b"", long.as_bytes()]) {
        attach_with(&fixture, &target, OsStr::from_bytes(arg)).ok();
        let sum = arg.iter().fold(0, |sum, &byte| (sum * 31 + i64::from(byte)) % 1_000_003);
        assert_eq!([0, 1, 2, 3].map(|x| target.ask(x)), [sum, round, round - 1, 1].map(|n| n.to_string()));
        target.detach().ok();
        assert_eq!(target.ask(2), round.to_string());
    }
}

#[test]
fn a_hook_that_goes_wrong_cancels_the_attach_and_the_process_lives() {
    let fixture = fixture(
        "long harm;
        static void note(int signal) { harm++; }
        static void note_exit(void) { harm++; }
        void start(void) { atexit(note_exit); signal(SIGSEGV, note); signal(SIGABRT, note); }
        long answer(long x) { struct sigaction now; sigaction(SIGSEGV, NULL, &now); return harm + !now.sa_handler + x + FIX; }
        #if FIX
        static long dive(volatile long depth) { return depth < 0 ? 0 : dive(depth + 1) * depth; }
        int hotfix_on_attach(const char *how) {
            switch (*how) {
            case 'r': return 7;
            case 'f': return *(volatile int *)8;
            case 'd': return dive(0);
            case 'a': abort();
            case 'e': exit(0);
            case '_': _exit(0);
            case 'p': pthread_exit(NULL);
            case 'k': return raise(SIGKILL);
            case 't': return kill(getpid(), SIGTERM);
            case 'l': for (;;) free(strdup(how));
            case 's': return sleep(600);
            }
            return 0;
        }
        #endif",
    );
    let mut target = fixture.start();
    assert_eq!(target.ask(5), "5");
    let before = target.footprint();
    let ways =
        [("r", "returned 7"), ("f", "SIGSEGV"), ("d", "SIGSEGV"), ("a", "aborted"), ("l", "timeout"), ("s", "timeout")];
    for (how, said) in ways.into_iter().chain(["e", "_", "p", "k", "t"].map(|how| (how, "exit"))) {
        attach_with(&fixture, &target, how).exits(1).says("hotfix_on_attach").says(said);
        target.assert_footprint(&before);
        assert_eq!(target.ask(5), "5", "{how}");
    }
    attach_with(&fixture, &target, "").ok();
    assert_eq!(target.ask(5), "6");
}

#[test]
fn a_hook_waits_for_the_only_thread_to_leave_the_allocator() {
    let fixture = fixture(
        r#"__attribute__((noipa)) long answer(long x) { return x + FIX; }
        #if FIX
        int hotfix_on_attach(const char *arg) {
            void *volatile blocks[64];
            for (int i = 0; i < 64; i++) blocks[i] = malloc(3000 + 500 * i);
            for (int i = 0; i < 64; i++) free(blocks[i]);
            return errno = EDOM, 0;
        }
        #endif
        void start(void) {
            static void *volatile blocks[512];
            puts("ready");
            errno = 0;
            for (unsigned i = 1; i % 4096 || !poll(&(struct pollfd){0, POLLIN, 0}, 1, 0); i++) {
                free(blocks[i % 512]);
                blocks[i % 512] = malloc(2000 + i * 7919 % 60000);
            }
            exit(printf("%ld\n", answer(errno)) < 0);
        }"#,
    );
    let mut target = fixture.start();
    for _ in 0..5 {
        hotfix("attach --only answer --timeout 50s").on(&target).arg(fixture.build(1, Form::Rebuild)).run().ok();
        target.detach().ok();
    }
    assert_eq!(target.ask(""), "0");
}

#[test]
fn a_hook_is_refused_while_every_thread_is_in_a_signal_handler() {
    let fixture = fixture(
        r#"__attribute__((noipa)) long answer(long x) { return x + FIX; }
        #if FIX
        int hotfix_on_attach(const char *arg) { _exit(1); }
        #endif
        static void handle(int signal) { puts("ready"); while (getchar() != EOF) printf("%ld\n", answer(5)); }
        void start(void) { signal(SIGUSR1, handle); raise(SIGUSR1); }"#,
    );
    let mut target = fixture.start();
    hotfix("attach --only answer --trust-callers --timeout 1s")
        .on(&target)
        .arg(fixture.patch(1))
        .run()
        .exits(3)
        .says("signal handler");
    assert_eq!(target.ask(""), "5");
}

/// The thread's first borrowing hides which call it sleeps in, and a sleep of the hook's would lose the rest.
fn a_hook_may_sleep_on_a_sleeping_thread(header: &str) {
    let fixture = fixture(&format!(
        r#"{header}
        __attribute__((noipa)) long answer(long x) {{ return x + FIX; }}
        #if FIX
        int hotfix_on_attach(const char *arg) {{ return usleep(1000); }}
        #endif
        void start(void) {{ puts("ready"); exit(printf("%ld\n", answer(poll(&(struct pollfd){{0, POLLIN}}, 1, 600000))) < 0); }}"#
    ));
    let mut target = fixture.start();
    attach_with(&fixture, &target, "").ok();
    assert_eq!(target.ask(""), "2");
}

#[test]
fn a_hook_may_sleep_on_a_sleeping_thread_with_glibc() {
    a_hook_may_sleep_on_a_sleeping_thread("");
}

#[test]
#[ignore = "needs musl-gcc"]
fn a_hook_may_sleep_on_a_sleeping_thread_with_musl() {
    a_hook_may_sleep_on_a_sleeping_thread("//: cc musl-gcc");
}

#[test]
fn imports_get_the_right_version_ifunc_and_copy() {
    let fixture = fixture(
        r#"//: link -no-pie
        #include <fnmatch.h>
        extern char **environ;
        char *old_realpath(const char *, char *);
        __asm__(".symver old_realpath, realpath@GLIBC_2.2.5");
        extern int nowhere(void) __attribute__((weak));
        void start(void) { optind = 41; }
        long answer(long x) {
            static char *volatile text = "/a/b";
            if (!FIX) return -1;
            switch (x) {
            case 0: return strrchr(text, '/') - text;
            case 1: return optind;
            case 2: return old_realpath("/", NULL) == NULL;
            case 3: return realpath("/", NULL) == NULL;
            default: return nowhere != NULL;
            }
        }"#,
    );
    let mut target = fixture.start();
    target.attach(fixture.patch(1)).ok();
    assert_eq!([0, 1, 2, 3, 4].map(|x| target.ask(x)), ["2", "41", "1", "0", "0"]);
}

#[test]
fn a_patch_reaches_a_thread_local_of_another_library() {
    for model in ["global-dynamic", "initial-exec"] {
        let library = tempfile::tempdir().unwrap();
        let source = "__thread long pad = 1, counter = 40; void bump(void) { counter += pad; }";
        sh(&library, &format!("echo '{source}' | cc -shared -fPIC -Wl,--hash-style=sysv -xc - -o libtls.so"));
        let fixture = fixture(&format!(
            "//: flags -O2 -ftls-model={model}\n//: libs {}/libtls.so
            extern __thread long counter;
            void bump(void);
            long answer(long x) {{ bump(); return FIX ? counter : 0; }}",
            library.path().display()
        ));
        let mut target = fixture.start();
        assert_eq!(target.ask(0), "0");
        target.attach(fixture.patch(1)).ok();
        assert_eq!(target.ask(0), "42");
    }
}

#[test]
fn a_missing_library_is_refused_even_in_a_dry_run() {
    let library = tempfile::tempdir().unwrap();
    sh(
        &library,
        "echo 'long seven(void) { return 7; }' | cc -shared -fPIC -Wl,-soname,libseven.so -xc - -o libseven.so",
    );
    let fixture = fixture(&format!(
        "//: libs -Wl,--as-needed -Wl,-rpath,{0} {0}/libseven.so
        long seven(void);
        long answer(long x) {{ return FIX ? seven() : x; }}",
        library.path().display()
    ));
    let (mut target, patch) = (fixture.start(), fixture.patch(1));
    sh(&library, "mv libseven.so hidden");
    hotfix("attach --dry-run").on(&target).arg(&patch).run().exits(3).says("libseven.so");
    sh(&library, "mv hidden libseven.so");
    target.attach(&patch).ok();
    assert_eq!(target.ask(0), "7");
}

#[test]
fn backtraces_and_cancellation_pass_through_a_patch_in_plain_c() {
    let backtrace = fixture(
        "#include <execinfo.h>
        __attribute__((noipa)) long depth(void) { void *frames[32]; return backtrace(frames, 32); }
        long answer(long x) { return depth() + 100 * (1 + FIX); }",
    );
    let (mut patched, mut plain) = (backtrace.start(), backtrace.start());
    patched.attach(backtrace.patch(1)).ok();
    assert_eq!(patched.ask(0).parse::<i32>(), plain.ask(0).parse().map(|depth: i32| depth + 100));

    let cancel = fixture(
        "long cleaned;
        void clean(void *amount) { cleaned += (long)amount; }
        __attribute__((noipa)) void inner(void) { pthread_cleanup_push(clean, (void *)(1L + FIX)); pause(); pthread_cleanup_pop(0); }
        void *outer(void *unused) { pthread_cleanup_push(clean, (void *)10); inner(); pthread_cleanup_pop(0); return unused; }
        long answer(long x) { pthread_t t; pthread_create(&t, 0, outer, 0); pthread_cancel(t); pthread_join(t, 0); return cleaned; }",
    );
    let mut target = cancel.start();
    target.attach(cancel.patch(1)).ok();
    assert_eq!(target.ask(0), "12");
}

#[test]
fn exceptions_pass_through_a_patch_of_a_stripped_program_with_its_own_unwinder() {
    for link in ["-static-libgcc -static-libstdc++", "-static-pie"] {
        let source = format!(
            r#"//: link {link}
            __attribute__((noipa)) void fail(long x) {{ throw x + FIX; }}
            extern "C" long answer(long x) {{ try {{ fail(x); }} catch (long caught) {{ return caught; }} return 0; }}"#
        );
        let fixture = Fixture::new(&source, "cc");
        let built = fixture.folder().join("built.so");
        hotfix("build").arg(fixture.old()).arg(fixture.build(1, Form::Rebuild)).arg("-o").arg(&built).run().ok();
        sh(fixture.home(), "strip target");
        let mut target = fixture.start();
        target.attach(&built).ok();
        assert_eq!(target.ask(5), "6", "{link}");
    }
}

#[test]
#[ignore = "needs clang and libc++"]
fn exceptions_pass_through_a_patch_with_llvms_unwinder() {
    let source = r#"//: cc clang++
//: flags -O2 -w -stdlib=libc++
        __attribute__((noinline)) void fail(long x) { throw x + FIX; }
        extern "C" long answer(long x) { try { fail(x); } catch (long caught) { return caught; } return 0; }"#;
    let fixture = Fixture::new(source, "cc");
    let mut target = fixture.start();
    target.attach(fixture.build(1, Form::Rebuild)).ok();
    assert_eq!(target.ask(5), "6");
}

#[test]
#[ignore = "needs root, gdb and perf"]
fn gdb_and_perf_name_patched_frames() {
    let fixture = fixture(
        "__attribute__((noipa)) long spin_here(long x) { for (volatile long i = 0; x; i++) {} return FIX; }
        long answer(long x) { return spin_here(x) + FIX; }",
    );
    let mut target = fixture.start();
    target.attach(fixture.patch(1)).ok();
    assert_eq!(target.ask(0), "2");
    target.send(1);
    hotfix("symfiles").on(&target).arg(fixture.folder().join("syms")).run().ok();
    let pid = target.pid();
    let profile =
        format!("perf record -q -N -e cpu-clock -o data -p {pid} sleep 0.5; perf report -i data --stdio --symfs syms");
    let profile = sh(fixture.folder(), &profile);
    assert!(profile.lines().any(|line| line.contains("hotfix:patch") && line.contains("spin_here")), "{profile}");
    let stack = sh(fixture.folder(), &format!("gdb -nx -batch -p {pid} -x syms/hotfix.gdb -ex bt"));
    assert!([" spin_here (", " answer (", " main ("].iter().all(|name| stack.contains(name)), "{stack}");
}
