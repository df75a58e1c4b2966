//! Three daemons, each in a pid namespace of its own, on a real etcd.

use crate::common::{Hotfix, Target, sh};
use crate::etcd::{self, Cable, Etcd};
use crate::machine::{Daemon, Machine};
use crate::shop::{Shop, Store, await_version, versions};

struct Node {
    name: &'static str,
    machine: Machine,
    cable: Cable,
    daemon: Option<Daemon>,
    targets: Vec<Target>,
}

struct Fleet {
    shop: Shop,
    etcd: Etcd,
    store: Store,
    nodes: Vec<Node>,
}

impl Fleet {
    /// With two targets on each node.
    fn start(members: usize, names: &[&'static str]) -> Self {
        let (shop, etcd) = (Shop::new(), Etcd::start(members));
        let keys = "for key in ed25519 rsa ecdsa; do ssh-keygen -q -N '' -C $key-owner -t $key -f $key; done; \
                    cat *.pub > trusted; chmod go-w trusted; ssh-keygen -q -N '' -t ed25519 -f stranger";
        sh(shop.fixture.folder(), keys);
        let node = |&name| {
            let machine = Machine::boot();
            let targets = (0..2).map(|_| machine.start(&shop.program(), &[])).collect();
            Node { name, machine, cable: Cable::to(&etcd), daemon: None, targets }
        };
        let (nodes, store) = (names.iter().map(node).collect(), Store(etcd::url(&etcd.ports)));
        let mut fleet = Self { shop, etcd, store, nodes };
        (0..names.len()).for_each(|index| fleet.start_daemon(index));
        let up = format!("{} node", names.len());
        crate::common::wait_until("all nodes are up", || fleet.store.show("").stdout.contains(&up));
        fleet
    }

    fn start_daemon(&mut self, index: usize) {
        let Node { name, machine, cable, daemon, .. } = &mut self.nodes[index];
        let command = machine.hotfix(&format!("daemon --lease 4s --node {name} --store {}", etcd::url(&cable.ports)));
        let command = command.arg("--trust").arg(self.shop.path("trusted")).arg("--state").arg(self.shop.path(name));
        *daemon = Some(Daemon::start(command).0);
    }

    fn restart_target(&mut self, index: usize) -> &mut Target {
        let Node { machine, targets, .. } = &mut self.nodes[index];
        targets.remove(0);
        targets.push(machine.start(&self.shop.program(), &[]));
        &mut targets[1]
    }

    fn signed(&self, words: &str, key: &str) -> Hotfix {
        self.store.hotfix(words).arg("--key").arg(self.shop.path(key))
    }

    fn deploy(&self, fix: u32, flags: &str) -> Hotfix {
        self.signed(&format!("deploy {flags}"), "ed25519").arg(self.shop.patch(fix, "fix.so"))
    }

    fn versions(&mut self) -> Vec<u32> {
        versions(self.nodes.iter_mut().flat_map(|node| &mut node.targets))
    }

    /// Once `fleet` shows `shown`, the processes must bear it out at once.
    #[track_caller]
    fn expect(&mut self, shown: &str, versions: &[u32]) {
        self.store.await_fleet(shown);
        assert_eq!(self.versions(), versions, "while fleet shows {shown}");
    }
}

#[test]
#[ignore = "needs root, etcd and ssh-keygen"]
fn a_fleet_converges_through_every_failure() {
    const ALL_PATCHED: &str = "fix.so complete: a patched 2/2, b patched 2/2, c patched 2/2";
    let mut fleet = Fleet::start(3, &["a", "b", "c"]);
    fleet.deploy(1, "--wait").run().ok().says("6 of 6 processes patched on 3 nodes");
    assert_eq!(fleet.versions(), [1; 6]);
    (0..3).for_each(|index| await_version(fleet.restart_target(index), 1));
    fleet.expect(ALL_PATCHED, &[1; 6]);

    // A daemon is killed. Its patches stay, and its successor catches up.
    fleet.nodes[1].daemon.take().unwrap().kill();
    fleet.expect("fix.so complete: a patched 2/2, b down 2/2, c patched 2/2", &[1; 6]);
    fleet.restart_target(1);
    fleet.deploy(2, "--wait").run().ok().says("down: b");
    assert_eq!(fleet.versions(), [2, 2, 1, 0, 2, 2]);
    fleet.start_daemon(1);
    fleet.expect(ALL_PATCHED, &[2; 6]);

    // etcd loses its leader.
    fleet.etcd.kill_leader();
    fleet.deploy(3, "--canary 50% --bake 1s").run().ok();
    fleet.expect(ALL_PATCHED, &[3; 6]);

    // A node is cut off. It patches restarts from its own copy, even after a restart of its daemon.
    fleet.nodes[2].cable.set_cut(true);
    fleet.signed("undeploy fix.so", "ed25519").run().ok();
    fleet.expect("fix.so lingering: c down 2/2", &[0, 0, 0, 0, 3, 3]);
    assert_eq!(fleet.store.fleet()[0], "fix.so undeployed: a unpatched 0/0, b unpatched 0/0, c down 0/0");
    await_version(fleet.restart_target(2), 3);
    fleet.nodes[2].daemon.take().unwrap().kill();
    fleet.start_daemon(2);
    await_version(fleet.restart_target(2), 3);
    fleet.nodes[2].cable.set_cut(false);
    fleet.expect("fix.so undeployed: a unpatched 0/0, b unpatched 0/0, c unpatched 0/0", &[0; 6]);

    // A patch crashes one of its canaries, and the version before it comes back everywhere.
    fleet.deploy(4, "--wait").run().ok();
    let rollout = fleet.deploy(9, "--canary 50% --bake 1h --wait").spawn();
    while !rollout.read_line().contains("baking; 3 of 6") {}
    let versions = fleet.versions();
    assert_eq!(versions.iter().sum::<u32>(), 3 * 9 + 3 * 4);
    let canary = versions.iter().position(|&version| version == 9).unwrap();
    let targets = &mut fleet.nodes[canary / 2].targets;
    targets.swap(0, canary % 2);
    targets[0].send(13);
    rollout.finish().exits(3).says("quarantined").says("SIGABRT");
    await_version(fleet.restart_target(canary / 2), 4);
    fleet.expect("fix.so quarantined: a unpatched 0/2, b unpatched 0/2, c unpatched 0/2", &[4; 6]);
    fleet.deploy(9, "").run().exits(3).says("--force");
    fleet.signed("undeploy fix.so --wait", "ed25519").run().ok();
    assert_eq!(fleet.versions(), [0; 6]);
}

#[test]
#[ignore = "needs root, etcd and ssh-keygen"]
fn a_canary_that_crashes_while_cut_off_holds_the_rollout_up_and_then_ends_it() {
    let mut fleet = Fleet::start(1, &["a", "b"]);
    fleet.deploy(9, "--bake 1h").run().ok();
    fleet.expect("fix.so baking: a baking 2/2, b baking 2/2", &[9; 4]);
    fleet.nodes[1].cable.set_cut(true);
    fleet.nodes[1].targets[0].send(13);
    await_version(&mut fleet.nodes[1].targets[1], 0);
    fleet.restart_target(1);
    fleet.expect("fix.so baking: a baking 2/2, b down 2/2", &[9, 9, 0, 0]);
    fleet.nodes[1].daemon.take().unwrap().kill();
    fleet.nodes[1].cable.set_cut(false);
    fleet.start_daemon(1);
    fleet.expect("fix.so quarantined: a unpatched 0/2, b unpatched 0/2", &[0; 4]);
}

#[test]
#[ignore = "needs root, etcd and ssh-keygen"]
fn unsigned_altered_and_replayed_records_are_refused() {
    let mut fleet = Fleet::start(1, &["a"]);
    let stored = |fleet: &Fleet| {
        let listing = fleet.etcd.control(&["get", "--prefix", "/hotfix/orders.deployments/"]).ok().stdout;
        listing.trim().split_once('\n').map(|(key, value)| (key.to_owned(), value.to_owned())).unwrap()
    };
    fleet.signed("deploy --wait", "rsa").arg(fleet.shop.patch(1, "fix.so")).run().ok();
    let (key, first) = stored(&fleet);
    fleet.signed("deploy --wait", "ecdsa").arg(fleet.shop.patch(2, "fix.so")).run().ok();
    let (_, second) = stored(&fleet);
    let refused = |fleet: &mut Fleet, reason: &str| {
        let entry = fleet.nodes[0].daemon.as_ref().unwrap().wait_for("refuse-record");
        assert!(entry["detail"].as_str().unwrap().contains(reason), "{entry}");
        crate::common::wait_until("fleet shows the refusal", || fleet.store.show("").stdout.contains(reason));
        assert_eq!(fleet.versions(), [2, 2]);
        fleet.etcd.control(&["put", &key, &second]).ok();
        fleet.expect("fix.so complete: a patched 2/2", &[2, 2]);
    };
    let third = fleet.shop.patch(3, "fix.so");
    fleet.store.hotfix("deploy --wait").arg(&third).run().exits(1).says("not signed");
    refused(&mut fleet, "not signed");
    fleet.signed("undeploy fix.so --wait", "stranger").run().exits(1).says("not trusted");
    refused(&mut fleet, "not trusted");

    // The selection of a record that the daemon has not seen yet is widened.
    fleet.nodes[0].daemon.take().unwrap().kill();
    fleet.deploy(3, "--match nothing").run().ok();
    fleet.etcd.control(&["put", &key, &stored(&fleet).1.replace("nothing", "target")]).ok();
    fleet.start_daemon(0);
    refused(&mut fleet, "altered");

    // The daemon remembers across a restart what it has seen.
    fleet.etcd.control(&["put", &key, &first]).ok();
    refused(&mut fleet, "replayed");
}
