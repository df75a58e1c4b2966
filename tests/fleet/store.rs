//! What both back ends promise, and what each has of its own.

use crate::common::{Outcome, hotfix, sh, wait_until};
use crate::etcd::{self, Etcd};
use crate::machine::Machine;
use crate::shop::{Shop, Store};
use hotfix::fleet::catalog::Catalog;
use hotfix::fleet::record::Release;
use hotfix::fleet::store::{Credentials, Holder, Location, Notify, Shelf};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn swaps_lose_no_update(location: &Location) {
    let increment = || {
        let store = location.open().unwrap();
        let mark = fastrand::u64(..).to_le_bytes();
        loop {
            let old = store.get(Shelf::Rollouts, "count").unwrap();
            let new = [old.as_deref().unwrap_or_default(), &mark].concat();
            if store.swap(Shelf::Rollouts, "count", old.as_deref(), &new).unwrap() {
                break;
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..5).for_each(|_| increment()))));
    assert_eq!(location.open().unwrap().get(Shelf::Rollouts, "count").unwrap().unwrap().len(), 20 * 8);
}

fn a_watch_tells_of_orders(location: &Location) {
    let (mut store, (sender, notified)) = (location.open().unwrap(), std::sync::mpsc::channel());
    store.watch(&(Arc::new(move || _ = sender.send(())) as Notify)).unwrap();
    for shelf in [Shelf::Deployments, Shelf::Rollouts] {
        notified.recv_timeout(crate::common::PATIENCE).unwrap();
        store.put(shelf, "watched", b"").unwrap();
    }
    notified.recv_timeout(crate::common::PATIENCE).unwrap();
    store.remove(Shelf::Deployments, "watched").unwrap();
}

fn a_claim_ends_with_its_holder(location: &Location) {
    let [first, second] = [10, 20].map(|id| Holder { id, lease: Duration::from_secs(5) });
    let (mut holder, mut rival) = (location.open().unwrap(), location.open().unwrap());
    assert!(holder.claim("leader", first).unwrap() && holder.claim("leader", first).unwrap());
    assert!(!rival.claim("leader", second).unwrap());
    assert_eq!(rival.keys(Shelf::Claims).unwrap(), ["leader"]);
    drop(holder);
    wait_until("the claim has lapsed", || rival.keys(Shelf::Claims).unwrap().is_empty());
    assert!(rival.claim("leader", second).unwrap());
}

fn large_patches_come_back_whole_and_old_ones_go(location: &Location) {
    let (catalog, store) = (Catalog::open(location).unwrap(), location.open().unwrap());
    let mut file = vec![0; 4 << 20];
    fastrand::Rng::with_seed(1).fill(&mut file);
    let release = catalog.upload(&file, Release { build_id: "ab".into(), canary: 100, ..Release::default() }).unwrap();
    catalog.publish("large.so", Some(release.clone()), None).unwrap();
    assert!(catalog.download(&release).unwrap() == file);
    store.put(Shelf::Patches, &store.keys(Shelf::Patches).unwrap()[3], b"other").unwrap();
    assert!(catalog.download(&release).unwrap_err().to_string().contains("altered"));
    (0..2).for_each(|_| _ = catalog.publish("large.so", None, None).unwrap());
    assert!(store.keys(Shelf::Patches).unwrap().is_empty());
}

fn keeps_the_promises(location: &Location) {
    swaps_lose_no_update(location);
    a_watch_tells_of_orders(location);
    a_claim_ends_with_its_holder(location);
    large_patches_come_back_whole_and_old_ones_go(location);
}

#[test]
fn a_directory_keeps_the_promises() {
    let folder = tempfile::tempdir().unwrap();
    keeps_the_promises(&Location::Directory(folder.path().join("store")));
}

#[test]
#[ignore = "needs etcd"]
fn etcd_keeps_the_promises() {
    let etcd = Etcd::start(1);
    let location = Location::Etcd(etcd::url(&etcd.ports) + "/shop/staging", Credentials::default());
    keeps_the_promises(&location);
    etcd.control(&["get", "/shop/staging/orders.rollouts/count", "--keys-only"]).ok().says("count");

    let (store, names) = (location.open().unwrap(), (0..1100).map(|index| format!("node{index:04}")));
    names.clone().for_each(|name| store.put(Shelf::Reports, &name, b"{}").unwrap());
    assert!(store.keys(Shelf::Reports).unwrap().into_iter().eq(names), "a list of more than one page is not whole");
}

#[test]
#[ignore = "needs etcd and openssl"]
fn etcd_is_reached_with_tls_and_a_password_and_not_without() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    // etcd's gateway turns away a client certificate that has a common name.
    sh(
        &folder,
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2' &&
         $new -subj /CN=authority -keyout ca.key -out ca.pem &&
         $new -subj /O=shop -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE &&
         echo secret > right && echo guess > wrong",
    );
    let flags = |names: [&str; 3]| -> Vec<_> {
        names
            .iter()
            .zip(["ca.pem", "cert.pem", "key.pem"])
            .map(|(flag, name)| format!("--{flag}={}", file(name)))
            .collect()
    };
    let server = [flags(["trusted-ca-file", "cert-file", "key-file"]), vec!["--client-cert-auth".into()]].concat();
    let mut etcd = Etcd::with(1, "https", &server, flags(["cacert", "cert", "key"]));
    for words in [
        "user add root:root",
        "user add node:secret",
        "role add node",
        "role grant-permission node --prefix readwrite /hotfix/",
        "user grant-role node node",
        "auth enable",
    ] {
        etcd.control(&words.split(' ').collect::<Vec<_>>()).ok();
    }
    let url = etcd::url(&etcd.ports).replace("etcd:", "etcds:");
    let (store, tls) = (Store(url.clone()), flags(["etcd-ca", "etcd-cert", "etcd-key"]));
    let login = |password| store.hotfix("fleet --etcd-user node").arg("--etcd-password-file").arg(file(password));
    login("right").args(&tls).run().ok().says("nothing is deployed");
    login("wrong").args(&tls).run().exits(1).says("password");
    login("right").args(&tls[1..]).run().exits(1).says("certificate");
    login("right").args(&tls[..1]).run().exits(1).says("cannot reach etcd");
    store.hotfix("fleet").args(&tls).run().exits(1).says("refuses");

    let credentials = Credentials {
        authority: Some(file("ca.pem").into()),
        certificate: Some((file("cert.pem").into(), file("key.pem").into())),
        user: Some(("node".into(), file("right").into())),
    };
    let location = Location::Etcd(url, credentials);
    a_watch_tells_of_orders(&location);
    let mut open = location.open().unwrap();
    let holder = Holder { id: 10, lease: Duration::from_secs(5) };
    assert!(open.claim("leader", holder).unwrap());
    etcd.client_flags.push("--user=root:root".into());
    etcd.control(&["user", "delete", "node"]).ok();
    etcd.control(&["user", "add", "node:secret"]).ok();
    etcd.control(&["user", "grant-role", "node", "node"]).ok();
    open.put(Shelf::Reports, "after-its-token-was-voided", b"").unwrap();
}

#[test]
fn a_directory_that_others_can_write_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::at(folder.path().join("outer/store"));
    store.show("");
    for part in ["outer", "outer/store", "outer/store/orders.deployments"] {
        sh(&folder, &format!("chmod g+w {part}"));
        store.hotfix("daemon").run().exits(1).says(&format!("{part} is writable by others"));
        sh(&folder, &format!("chmod g-w {part}"));
    }
}

#[test]
fn mistakes_are_named_and_record_nothing() {
    let shop = Shop::new();
    let store = Store::at(shop.path("store"));
    store.hotfix("deploy").arg(shop.fixture.patch(1)).run().exits(1).says("hotfix build");
    let patch = shop.patch(1, "fix.so");
    store.hotfix("deploy --canary 0%").arg(&patch).run().exits(2);
    store.hotfix("deploy --match (").arg(&patch).run().exits(2);
    store.hotfix("deploy --key /nonexistent").arg(&patch).run().exits(1).says("cannot sign");
    store.hotfix("undeploy fix.so").run().exits(1).says("no patch named");
    store.hotfix("daemon --node a/b").run().exits(1).says("cannot name a node");
    hotfix("fleet --store etcd://localhost").run().exits(1).says("HOST:PORT");
    store.show("").says("nothing is deployed");
}

#[test]
fn a_deploy_that_is_killed_at_any_instant_leaves_a_whole_record() {
    let shop = Shop::new();
    let (store, patches) = (Store::at(shop.path("store")), [1, 2].map(|fix| shop.patch(fix, "fix.so")));
    let began = Instant::now();
    store.hotfix("deploy").arg(&patches[0]).run().ok();
    let (whole, mut rng) = (began.elapsed(), fastrand::Rng::with_seed(1));
    let catalog = Catalog::open(&Location::Directory(shop.path("store"))).unwrap();
    for round in 0..60 {
        let deploy = store.hotfix("deploy --force").arg(&patches[round % 2]).spawn();
        std::thread::sleep(whole.mul_f64(rng.f64()));
        deploy.kill();
        let [deployment] = &catalog.orders().unwrap().deployments()[..] else { panic!("not one record") };
        catalog.download(deployment.record.release.as_ref().unwrap()).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_at_any_write_leaves_the_last_record() {
    let (shop, machine) = (Shop::new(), Machine::boot());
    let shell = |script: &str| Outcome::of(machine.command("sh").args(["-c", script]).env("DISK", shop.path("disk")));
    shell("mkdir $DISK && mount -t tmpfs -o size=1m,mode=755 none $DISK").ok();
    let hotfix = |words| machine.hotfix(words).arg("--store").arg(shop.path("disk"));
    hotfix("deploy").arg(shop.patch(1, "fix.so")).run().ok();
    let (before, patch) = (hotfix("fleet --json").run().ok().stdout, shop.patch(2, "fix.so"));
    shell("cat /dev/zero > $DISK/filler").says("No space");
    let mut failures = 0;
    while let failed @ Outcome { code: 1.., .. } = hotfix("deploy").arg(&patch).run() {
        failed.exits(1).says("No space left");
        assert_eq!(hotfix("fleet --json").run().ok().stdout, before);
        shell("truncate -s -4096 $DISK/filler").ok();
        failures += 1;
        assert!(failures < 20, "failed deploys take up the room that is made for them");
    }
    assert!(failures >= 2, "the patch and the record should each have found the disk full");
}
