//! Processes that are hard to enter. Each is patched, or is refused unharmed and with the reason.

mod common;

use common::{Fixture, Target, hotfix, hotfix_path, sh, wait_until};
use nix::sys::signal::Signal;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

const NOBODY: u32 = 65534;

fn fixture(source: &str) -> Fixture {
    Fixture::c(&format!("{}\n{source}", include_str!("hard_targets/prelude.h")))
}

/// `answer` is the only function of these fixtures that changes.
fn attach(fixture: &Fixture, target: &Target) -> common::Hotfix {
    hotfix("attach --only answer --trust-callers").on(target).arg(fixture.patch(1))
}

#[track_caller]
fn cycle(fixture: &Fixture, target: &mut Target) {
    assert_eq!(target.ask(5), "5");
    attach(fixture, target).run().ok();
    assert_eq!(target.ask(5), "6");
    target.detach().ok();
    assert_eq!(target.ask(5), "5");
}

#[track_caller]
fn is_patched(source: &str) {
    let fixture = fixture(source);
    let mut target = fixture.start();
    assert_eq!(target.ask(5), "5");
    let before = target.footprint();
    (0..3).for_each(|_| cycle(&fixture, &mut target));
    target.assert_footprint(&before);
}

#[track_caller]
fn is_refused(source: &str, reason: &str) {
    let fixture = fixture(source);
    let mut target = fixture.start();
    assert_eq!(target.ask(5), "5");
    let before = target.footprint();
    attach(&fixture, &target).run().exits(3).says(reason);
    target.assert_footprint(&before);
    assert_eq!(target.ask(5), "5");
}

/// Runs hotfix as nobody, from a place that nobody can reach.
fn attach_as_nobody(fixture: &Fixture, target: &Target) -> common::Outcome {
    let (program, patch) = (fixture.folder().join("hotfix"), fixture.patch(1));
    std::fs::set_permissions(fixture.folder(), PermissionsExt::from_mode(0o755)).unwrap();
    sh(fixture.folder(), &format!("cp '{}' hotfix", hotfix_path().display()));
    let mut command = Command::new(program);
    command.args(["attach", "--only", "answer", "--pid", &target.pid().to_string()]).arg(patch).uid(NOBODY).gid(NOBODY);
    common::Outcome::of(&mut command)
}

const BECOME_NOBODY: &str = "faults += setgid(65534) || setuid(65534) || prctl(PR_SET_DUMPABLE, 1);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);";

#[test]
fn main_thread_has_exited() {
    is_patched(
        "static pthread_t first;
        static void *take_over(void *unused) { pthread_join(first, NULL); serve(); return unused; }
        void start(void) { first = pthread_self(); SPAWN(take_over); pthread_exit(NULL); }",
    );
}

#[test]
fn threads_come_and_go() {
    is_patched(
        "static void *relay(void *unused) { pthread_detach(pthread_self()); answer(0); while (SPAWN(relay)) {} return unused; }
        void start(void) { SPAWN(relay); SPAWN(relay); }",
    );
}

#[test]
fn only_thread_is_in_a_handler_on_an_alternate_stack() {
    is_patched(
        "static struct { long below[64]; char stack[16384]; } area;
        static void handle(int signal) { serve(); }
        void start(void) {
            sigaltstack(&(stack_t){area.stack, 0, sizeof area.stack}, NULL);
            sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_ONSTACK}, NULL);
            raise(SIGUSR1);
        }",
    );
}

#[test]
fn only_thread_is_on_a_tiny_coroutine_stack_with_data_below() {
    is_patched(
        "//: link -Wl,-z,now
        static struct { long below[1024]; char stack[384]; } area;
        static void check(int signal) { for (int i = 0; i < 1024; i++) if (area.below[i]) _exit(1); }
        static void *watch(void *unused) { for (;; sched_yield()) check(0); return unused; }
        void start(void) {
            static ucontext_t context;
            getcontext(&context);
            context.uc_stack = (stack_t){area.stack, 0, sizeof area.stack};
            makecontext(&context, serve, 0);
            SPAWN(watch);
            setcontext(&context);
        }",
    );
}

const AT_THE_END_OF_ITS_STACK: &str = "//: link -Wl,-z,now
    static pthread_t first;
    static void *dig(void *alone) {
        pthread_attr_t own; void *low; size_t size;
        pthread_getattr_np(pthread_self(), &own);
        pthread_attr_getstack(&own, &low, &size);
        if (alone) pthread_join(first, NULL);
        volatile char room[(char *)&own - (char *)low - 320];
        room[0] = 0;
        serve();
        return (void *)(long)room[0];
    }
    static void launch(long alone) {
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, 32768);
        first = pthread_self();
        pthread_create(&(pthread_t){0}, &small, dig, (void *)alone);
        if (alone) pthread_exit(NULL);
        for (;;) sched_yield();
    }";

#[test]
fn the_only_sleeper_is_at_the_end_of_a_small_stack() {
    is_patched(&format!("{AT_THE_END_OF_ITS_STACK} void start(void) {{ launch(0); }}"));
}

#[test]
fn the_only_thread_is_at_the_end_of_a_small_stack() {
    is_refused(&format!("{AT_THE_END_OF_ITS_STACK} void start(void) {{ launch(1); }}"), "stack");
}

#[test]
fn a_thread_is_in_uninterruptible_sleep() {
    is_patched(
        "static void *wait_for_child(void *unused) { if (vfork() == 0) for (;;) pause(); faults++; return unused; }
        void start(void) { SPAWN(wait_for_child); }",
    );
}

#[test]
fn only_thread_is_partway_through_a_large_write() {
    let fixture = fixture(
        r#"void start(void) {
            static char line[1 << 20];
            int ends[2];
            faults += pipe(ends);
            if (fork() == 0) {
                faults += read(ends[0], line, 1) != 1 || write(1, "ready\n", 6) != 6 || read(0, line, 2) < 0;
                while (read(ends[0], line, sizeof line) > 0) {}
            }
            exit(printf("%ld\n", answer(sizeof line - write(ends[1], line, sizeof line))) < 0);
        }"#,
    );
    let mut target = fixture.start();
    attach(&fixture, &target).run().ok();
    assert_eq!(target.ask(""), "1");
}

#[test]
fn only_thread_has_part_of_a_batch_of_datagrams() {
    let fixture = fixture(
        r#"#include <arpa/inet.h>
        void start(void) {
            static char byte;
            struct sockaddr_in place = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
            struct mmsghdr batch[2] = {0};
            int own = socket(AF_INET, SOCK_DGRAM, 0), got = 0;
            faults += bind(own, &place, sizeof place) || getsockname(own, &place, &(socklen_t){sizeof place});
            faults += connect(own, &place, sizeof place) || write(own, "1", 1) != 1;
            if (fork() == 0) {
                usleep(100000);
                exit(write(1, "ready\n", 6) != 6 || read(0, &byte, 1) != 1 || write(own, "2", 1) != 1);
            }
            for (int more; got < 2 && (more = recvmmsg(own, batch, 2 - got, 0, NULL)) > 0;)
                got += more;
            exit(printf("%ld\n", answer(got)) < 0);
        }"#,
    );
    let mut target = fixture.start();
    attach(&fixture, &target).run().ok();
    assert_eq!(target.ask(""), "3");
}

#[test]
#[ignore = "needs io_uring, which containers often forbid"]
fn only_thread_has_submitted_to_a_ring_and_waits() {
    let fixture = fixture(
        r#"#include <linux/io_uring.h>
        void start(void) {
            struct io_uring_params layout = {0};
            int ring = syscall(SYS_io_uring_setup, 1, &layout);
            char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
            struct io_uring_sqe *request = mmap(NULL, 64, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
            *request = (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = 0, .poll_events = POLLIN};
            *(unsigned *)(queues + layout.sq_off.tail) = 1;
            faults += write(1, "ready\n", 6) != 6;
            faults += syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) != 1;
            exit(printf("%ld\n", answer(*(unsigned *)(queues + layout.cq_off.tail))) < 0);
        }"#,
    );
    let mut target = fixture.start();
    attach(&fixture, &target).run().ok();
    assert_eq!(target.ask(""), "2");
}

#[test]
fn only_thread_is_in_a_restartable_sequence() {
    // The section loops until it is aborted. If the kernel's note of it is ever gone, an abort was lost.
    is_patched(
        r#"static void *spin(void *unused) {
            struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
            for (;;)
                __asm__ volatile(".pushsection .data; .balign 32; 3: .quad 0, 1f, 2f - 1f, 4f; .popsection;"
                                 "lea 3b(%%rip), %%rax; mov %%rax, %0; 1: cmpq $0, %0; jne 1b; 2: lock incq %1; jmp 4f;"
                                 ".long 0x53053053; 4:" : "+m"(area->rseq_cs), "+m"(faults) : : "rax");
            return unused;
        }
        static void *spin_on_input(void *unused) {
            for (char line[8];; sched_yield())
                if (poll(&(struct pollfd){0, POLLIN}, 1, 0) && read(0, line, 8) > 0) printf("%ld\n", answer(5));
            return unused;
        }
        void start(void) { puts("ready"); SPAWN(spin_on_input); spin(NULL); }"#,
    );
}

#[test]
#[ignore = "needs Linux 6.3"]
fn memory_may_not_be_both_writable_and_executable() {
    is_patched("enum { SET_MDWE = 65 }; void start(void) { faults += prctl(SET_MDWE, 1, 0, 0, 0) != 0; }");
}

#[test]
#[ignore = "needs root"]
fn seccomp_filter_denies_writable_code_as_systemd_does() {
    is_patched(
        "void start(void) {
            FILTER(SECCOMP_RET_ALLOW, BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_mprotect, 0, 3), BPF_STMT(BPF_LD | BPF_ABS, 32),
                   BPF_JUMP(BPF_JMP | BPF_JSET, PROT_EXEC, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM));
        }",
    );
}

#[test]
#[ignore = "needs root"]
fn hotfix_runs_in_the_targets_container_under_its_seccomp_profile() {
    let runtime = fixture(
        "int main(int count, char **words) { FILTER(SECCOMP_RET_ALLOW, KILL(reboot)); return execvp(words[1], words + 1); }",
    );
    let fixture = fixture("void start(void) {}");
    let (hotfix, patch) = (hotfix_path(), fixture.patch(1));
    let attach = format!("'{}' attach --only answer --pid $COPROC_PID '{}'", hotfix.display(), patch.display());
    let script =
        format!("coproc ./target; read <&$COPROC; {attach} >&2 && echo 5 >&${{COPROC[1]}} && head -1 <&$COPROC");
    let mut container = Command::new("unshare");
    container.args(["--pid", "--mount-proc", "--fork"]).arg(runtime.old()).args(["bash", "-c", &script]);
    assert_eq!(common::Outcome::of(container.current_dir(fixture.home())).ok().stdout, "6\n");
}

#[test]
fn limits_leave_no_room_for_a_memory_file() {
    is_refused("void start(void) { setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}); }", "prlimit");
    is_refused("void start(void) { setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}); }", "open files");
}

#[test]
fn stopped_process_stays_stopped_and_keeps_its_pending_signal() {
    let fixture = fixture(
        "static void count(int signal) { faults++; }
        void start(void) { sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = count, .sa_flags = SA_RESTART}, NULL); }",
    );
    let mut target = fixture.start();
    let is_stopped = |target: &Target| target.proc("status").contains("State:\tT");
    target.signal(Signal::SIGSTOP);
    wait_until("it stops", || is_stopped(&target));
    sh("/", &format!("kill -34 {0}; kill -34 {0}", target.pid()));
    attach(&fixture, &target).run().ok();
    wait_until("it is stopped again", || is_stopped(&target));
    target.signal(Signal::SIGCONT);
    assert_eq!(target.ask(5), "2006");
}

#[test]
fn process_is_stopped_and_continued_throughout() {
    is_patched(
        "void start(void) {
            pid_t parent = getpid();
            if (fork() == 0)
                for (; kill(parent, SIGSTOP) == 0; usleep(300)) usleep(300), kill(parent, SIGCONT);
        }",
    );
}

#[test]
fn process_forks_throughout() {
    is_patched(
        "static void *breed(void *unused) {
            for (int status;; faults += status != 0 && status != 1 << 8) {
                if (fork() == 0) _exit(answer(0));
                wait(&status);
            }
            return unused;
        }
        void start(void) { SPAWN(breed); }",
    );
}

#[test]
fn process_execs_throughout() {
    let fixture = fixture(
        r#"static void *again(void *unused) {
            if (poll(&(struct pollfd){0, POLLIN}, 1, getpid() % 7 + clock() % 40) == 0) execl("/proc/self/exe", "again", NULL);
            _exit(puts("alive") < 0);
            return unused;
        }
        void start(void) { if (*program_invocation_name != 'a') puts("ready"); SPAWN(again); for (;;) faults += pause(); }"#,
    );
    let mut target = fixture.start();
    for _ in 0..30 {
        let outcome = attach(&fixture, &target).run();
        assert!(outcome.code <= 1 && !outcome.said().contains("panicked"), "{outcome:?}");
    }
    assert_eq!(target.ask(""), "alive");
}

#[test]
fn process_exits_during_the_attach() {
    let fixture = fixture("void start(void) {}");
    for delay in (0..60).step_by(4) {
        let target = fixture.start();
        let running = attach(&fixture, &target).spawn();
        std::thread::sleep(std::time::Duration::from_millis(delay));
        target.signal(Signal::SIGKILL);
        let outcome = running.finish();
        assert!(outcome.code == 0 || outcome.said().contains("exited"), "{outcome:?}");
    }
}

#[test]
fn two_commands_take_turns() {
    let fixture = fixture("void start(void) {}");
    let mut target = fixture.start();
    for _ in 0..5 {
        let commands = [(); 4].map(|()| attach(&fixture, &target).spawn());
        commands.into_iter().for_each(|command| drop(command.finish().ok()));
        assert_eq!(target.ask(5), "6");
        target.detach().ok();
    }
}

#[test]
fn static_programs() {
    is_patched("//: link -static\nvoid start(void) {}");
    is_patched("//: link -static-pie\nvoid start(void) {}");
}

#[test]
#[ignore = "needs musl-gcc"]
fn musl_programs_with_threads() {
    for link in ["", "-static"] {
        let fixture = Fixture::c(&format!(
            "//: cc musl-gcc\n//: link {link}
            #include <pthread.h>
            #include <unistd.h>
            static long faults;
            __attribute__((noipa)) long answer(long x) {{ return 1000 * faults + x + FIX; }}
            static void *nap(void *unused) {{ faults += 1 + sleep(600); return unused; }}
            static void *work(void *unused) {{ for (;;) answer(0); return unused; }}
            void start(void) {{ pthread_t thread; pthread_create(&thread, 0, nap, 0); pthread_create(&thread, 0, work, 0); }}"
        ));
        cycle(&fixture, &mut fixture.start());
    }
}

#[test]
#[ignore = "needs root"]
fn seccomp_filter_allows_our_calls() {
    is_patched("void start(void) { FILTER(SECCOMP_RET_ALLOW, KILL(socket), KILL(execve)); }");
}

#[test]
#[ignore = "needs root"]
fn seccomp_filter_forbids_even_the_restart_of_a_sleep() {
    is_patched(
        "static void *nap(void *unused) { FILTER(SECCOMP_RET_KILL_PROCESS, ALLOW(clock_nanosleep)); faults += 1 + sleep(600); return unused; }
        void start(void) { SPAWN(nap); usleep(1); prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); serve(); }",
    );
}

#[test]
#[ignore = "needs root"]
fn seccomp_filter_that_cannot_be_read_is_refused() {
    let fixture =
        fixture(&format!("void start(void) {{ {BECOME_NOBODY} FILTER(SECCOMP_RET_ALLOW, KILL(memfd_create)); }}"));
    let mut target = fixture.start();
    attach_as_nobody(&fixture, &target).exits(3).says("seccomp");
    assert_eq!(target.ask(5), "5");
}

#[test]
#[ignore = "needs root"]
fn another_users_process() {
    is_patched("void start(void) { faults += setgid(65534) || setuid(65534); }");
    let fixture = fixture("void start(void) {}");
    attach_as_nobody(&fixture, &fixture.start()).exits(1).says("another user");
}

#[test]
#[ignore = "needs root"]
fn process_is_not_dumpable() {
    let fixture = fixture("void start(void) { faults += setgid(65534) || setuid(65534); }");
    attach_as_nobody(&fixture, &fixture.start()).exits(1).says("not dumpable");
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_patches_a_deleted_program_whose_main_thread_has_exited() {
    let fixture = fixture(&format!(
        "static pthread_t first;
        static void *take_over(void *unused) {{ pthread_join(first, NULL); serve(); return unused; }}
        void start(void) {{ {BECOME_NOBODY} first = pthread_self(); SPAWN(take_over); pthread_exit(NULL); }}"
    ));
    let mut target = fixture.start();
    std::fs::remove_file(fixture.old()).unwrap();
    attach_as_nobody(&fixture, &target).ok();
    assert_eq!(target.ask(5), "6");
}

#[test]
#[ignore = "needs root"]
fn pid_mount_and_user_namespaces_with_an_empty_root() {
    is_patched(
        r#"//: launch unshare --user --map-root-user --pid --mount --fork --kill-child ./target
//: prepare mkdir empty
        void start(void) { faults += chroot("empty") || chdir("/"); }"#,
    );
}
