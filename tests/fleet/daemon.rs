//! One daemon on a directory store.

use crate::common::{Fixture, Hotfix, Outcome, Target, hotfix, hotfix_path, sh};
use crate::machine::{CONTAINER, Daemon, Machine};
use crate::shop::{Shop, Store, await_version, versions};
use std::io::{Read, Write};

struct Site {
    shop: Shop,
    store: Store,
    machine: Machine,
}

impl Site {
    fn new(shop: Shop) -> Self {
        Self { store: Store::at(shop.path("store")), shop, machine: Machine::boot() }
    }

    fn daemon_command(&self) -> Hotfix {
        self.machine.hotfix("daemon --node a --store").arg(&self.store.0)
    }

    fn daemon(&self) -> Daemon {
        Daemon::start(self.daemon_command()).0
    }

    fn start(&self) -> Target {
        self.machine.start(&self.shop.program(), &[])
    }

    fn deploy(&self, fix: u32, name: &str, flags: &str) -> Outcome {
        self.store.hotfix(&format!("deploy {flags}")).arg(self.shop.patch(fix, name)).run()
    }
}

/// The one test whose daemon sees the whole machine, and so needs no privilege. Its build, name and marker are its own.
#[test]
fn patches_running_and_restarted_processes_that_match() {
    let (shop, marker) = (Shop::new(), format!("marker{}", fastrand::u64(..)));
    let (store, name) = (Store::at(shop.path("store")), format!("{marker}.so"));
    let start = |argument| Target::spawn(std::process::Command::new(shop.program()).arg(argument));
    let (mut chosen, mut other) = (start(&*marker), start("other"));
    let before = chosen.footprint();
    let (daemon, _) = Daemon::start(store.hotfix("daemon --node a"));
    let deploy = || store.hotfix("deploy --wait").args(["--match", &marker]).arg(shop.patch(1, &name)).run().ok();
    deploy().says("1 of 1 process patched");
    assert_eq!(versions([&mut chosen, &mut other]), [1, 0]);
    assert_eq!(daemon.wait_for("attach")["pid"], chosen.pid());
    deploy().says("already deployed");
    let mut restarted = start(&marker);
    await_version(&mut restarted, 1);
    store.hotfix("daemon --node a").run().exits(1).says("another daemon");

    store.hotfix("undeploy --wait").arg(&name).run().ok();
    assert_eq!(versions([&mut chosen, &mut restarted]), [0, 0]);
    chosen.assert_footprint(&before);
    let log = std::fs::read_to_string(shop.path("store/nodes/a/audit.log")).unwrap();
    let detaches = log.lines().filter(|line| line.contains(r#""action":"detach""#));
    assert_eq!(
        detaches.filter(|line| ["who", "time", &name].iter().all(|word| line.contains(word))).count(),
        2,
        "{log}"
    );
}

#[test]
#[ignore = "needs root"]
fn never_harms_a_process_that_is_just_starting() {
    for header in ["", "//: module libcase.so", "//: link -static", "//: link -Wl,-z,norelro"] {
        let site = Site::new(Shop::with(header));
        let _daemon = site.daemon();
        site.deploy(1, "fix.so", "--wait").ok();
        (0..if header.contains("norelro") { 2 } else { 20 }).for_each(|_| await_version(&mut site.start(), 1));
    }
}

#[test]
#[ignore = "needs root"]
fn finds_containers_forks_and_libraries_that_are_loaded_later() {
    let site = Site::new(Shop::with("//: module libcase.so"));
    let _daemon = site.daemon();
    site.deploy(1, "fix.so", "--wait").ok();
    let host = Fixture::c(
        r#"
//: link -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
long answer(long x)
{
    static long (*library)(long);
    if (x == 2 && fork())
        exit(wait(NULL) < 0);
    if (!library)
        library = dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW), "answer");
    return library(0);
}
"#,
    );
    let mut command = site.machine.command(CONTAINER[0]);
    let mut target =
        Target::spawn(command.args(&CONTAINER[1..]).arg(host.old()).env("LIBRARY", site.shop.fixture.old()));
    site.store.await_fleet("fix.so complete: a no-process 0/0");
    await_version(&mut target, 1);
    assert_eq!(target.ask(2), "1");
    site.store.await_fleet("fix.so complete: a patched 2/2");
    site.store.hotfix("undeploy fix.so --wait").run().ok();
    assert_eq!(target.ask(0), "0");
}

#[test]
#[ignore = "needs root"]
fn scans_find_new_processes_where_the_kernel_tells_nothing() {
    let site = Site::new(Shop::new());
    let mut command = site.machine.command("setpriv");
    command.arg("--bounding-set=-perfmon,-sys_admin").arg(hotfix_path()).args(["daemon", "--store", &site.store.0]);
    let _daemon = Daemon::start(Hotfix(command));
    site.deploy(1, "fix.so", "--wait").ok();
    await_version(&mut site.start(), 1);
}

#[test]
#[ignore = "needs root"]
fn the_latest_deploy_wins_in_old_and_new_processes_alike() {
    let site = Site::new(Shop::new());
    let (_daemon, mut old) = (site.daemon(), site.start());
    for (fix, name) in [(1, "b.so"), (2, "a.so"), (3, "b.so")] {
        site.deploy(fix, name, "--wait").ok();
        assert_eq!(versions([&mut old]), [fix]);
    }
    let mut new = site.start();
    site.store.await_fleet("b.so complete: a patched 2/2");
    assert_eq!(versions([&mut old, &mut new]), [3, 3]);
    site.store.hotfix("undeploy b.so --wait").run().ok();
    assert_eq!(versions([&mut old, &mut new]), [2, 2]);
}

#[test]
#[ignore = "needs root"]
fn leaves_patches_that_were_attached_by_hand_alone() {
    let site = Site::new(Shop::new());
    let (mut namesake, mut stacked) = (site.start(), site.start());
    namesake.attach(site.shop.patch(2, "fix.so")).ok();
    stacked.attach(site.shop.patch(3, "mine.so")).ok();
    let _daemon = site.daemon();
    site.deploy(1, "fix.so", "--wait").exits(1).says("attached by hand");
    assert_eq!(versions([&mut namesake, &mut stacked]), [2, 1]);
    site.store.hotfix("undeploy fix.so --wait").run().ok();
    assert_eq!(versions([&mut namesake, &mut stacked]), [2, 3]);
}

#[test]
#[ignore = "needs root"]
fn canaries_bake_before_the_rest_and_a_restart_is_no_crash() {
    let site = Site::new(Shop::new());
    let (_daemon, mut targets) = (site.daemon(), [(); 8].map(|()| site.start()));
    site.deploy(1, "fix.so", "--canary 25% --bake 1h").ok();
    site.store.await_fleet("fix.so baking: a baking 2/8");
    let canary = versions(&mut targets).iter().position(|&version| version == 1).unwrap();
    targets[canary].signal(nix::sys::signal::Signal::SIGTERM);
    site.store.await_fleet("fix.so baking: a baking 2/7");
    targets[canary] = site.start();
    site.store.await_fleet("fix.so baking: a baking 2/8");
    assert_eq!(versions(&mut targets).iter().sum::<u32>(), 2);
    site.deploy(2, "fix.so", "--canary 25% --bake 1s --wait").ok().says("baking; 2 of 8").says("complete; 8 of 8");
    assert_eq!(versions(&mut targets), [2; 8]);
    site.deploy(2, "fix.so", "--canary 50% --bake 1s --wait").ok().says("complete; 8 of 8");
}

#[test]
#[ignore = "needs root"]
fn a_patch_whose_hook_crashes_is_quarantined_at_once() {
    let site = Site::new(Shop::with("#if FIX\nint hotfix_on_attach(const char *arg) { __builtin_trap(); }\n#endif"));
    let (_daemon, _targets) = (site.daemon(), [(); 4].map(|()| site.start()));
    site.deploy(1, "fix.so", "--canary 25% --wait").exits(3).says("SIGILL");
    site.store.await_fleet("fix.so quarantined: a unpatched 0/4");
}

#[test]
#[ignore = "needs root"]
fn a_crash_loop_ends_even_with_no_baking() {
    let site = Site::new(Shop::new());
    let daemon = site.daemon();
    site.deploy(9, "fix.so", "--wait").ok();
    for _ in 0..3 {
        let mut target = site.start();
        await_version(&mut target, 9);
        target.send(13);
        assert_eq!(daemon.wait_for("crash")["detail"], "was killed by SIGABRT");
    }
    let mut spared = site.start();
    site.store.await_fleet("fix.so complete: a failed 0/1");
    site.store.show("").says("keep crashing");
    assert_eq!(spared.ask(13), "1300");
}

#[test]
#[ignore = "needs root"]
fn a_busy_process_holds_up_no_other_and_is_patched_later() {
    let source = "#include <stdio.h>\nlong answer(long x) { if (x == 1) { puts(\"inside\"); getchar(); } return FIX; }";
    let site = Site::new(Shop { fixture: Fixture::c(source) });
    let (mut busy, mut idle) = (site.start(), site.start());
    assert_eq!(busy.ask(1), "inside");
    let _daemon = Daemon::start(site.daemon_command().args(["--timeout", "200ms"]));
    site.deploy(1, "fix.so", "--wait").exits(1).says("busy");
    assert_eq!(versions([&mut idle]), [1]);
    assert_eq!(busy.ask(""), "0");
    await_version(&mut busy, 1);
    site.store.await_fleet("fix.so complete: a patched 2/2");
}

#[test]
#[ignore = "needs root"]
fn a_process_that_a_debugger_holds_is_reported_and_patched_later() {
    use nix::sys::ptrace;
    let site = Site::new(Shop::new());
    let mut target = site.start();
    let pid = nix::unistd::Pid::from_raw(target.pid());
    ptrace::attach(pid).unwrap();
    nix::sys::wait::waitpid(pid, None).unwrap();
    let _daemon = site.daemon();
    site.deploy(1, "fix.so", "--wait").exits(1);
    site.store.await_fleet("fix.so complete: a failed 0/1");
    ptrace::detach(pid, None).unwrap();
    await_version(&mut target, 1);
}

#[test]
#[ignore = "needs root"]
fn a_lost_store_takes_no_patch_off() {
    let site = Site::new(Shop::new());
    let (daemon, mut target) = (Daemon::start(site.daemon_command().args(["--lease", "1s"])).0, site.start());
    site.deploy(1, "fix.so", "--wait").ok();
    sh(site.shop.path("store"), "rm -r orders.* patches");
    site.store.await_fleet("fix.so lingering: a patched 1/1");
    daemon.kill();
    let _daemon = site.daemon();
    await_version(&mut site.start(), 1);
    site.store.hotfix("undeploy fix.so --wait").run().ok();
    assert_eq!(versions([&mut target]), [0]);
}

#[test]
#[ignore = "needs root"]
fn serves_metrics_when_asked_to() {
    let site = Site::new(Shop::new());
    let ((_daemon, words), _target) = (Daemon::start(site.daemon_command().arg("--metrics=127.0.0.1:0")), site.start());
    site.deploy(1, "fix.so", "--wait").ok();
    let address = words.split_once("http://").unwrap().1.trim_end_matches("/metrics");
    let (mut client, mut page) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    client.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    client.read_to_string(&mut page).unwrap();
    for line in [r#"state="patched"} 1"#, "hotfix_store_up 1", r#"hotfix_actions_total{action="attach"} 1"#] {
        assert!(page.contains(line), "{page}");
    }
}

#[test]
fn will_not_obey_etcd_without_trusted_keys() {
    let unused = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    hotfix("daemon --store").arg(format!("etcd://{}", unused.local_addr().unwrap())).run().exits(2).says("--trust");
}
