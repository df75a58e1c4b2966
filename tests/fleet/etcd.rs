//! An etcd cluster on loopback, and a cable to it that can be cut.

use crate::common::{Outcome, wait_until};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tempfile::TempDir;

pub struct Etcd {
    members: Vec<Child>,
    pub ports: Vec<u16>,
    scheme: &'static str,
    /// What `etcdctl` needs to be let in.
    pub client_flags: Vec<String>,
    _data: TempDir,
}

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

pub fn url(ports: &[u16]) -> String {
    format!("etcd://{}", ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(","))
}

impl Etcd {
    pub fn start(size: usize) -> Self {
        Self::with(size, "http", &[], Vec::new())
    }

    pub fn with(size: usize, scheme: &'static str, flags: &[String], client_flags: Vec<String>) -> Self {
        let data = tempfile::tempdir().unwrap();
        let reserved: Vec<_> = (0..2 * size).map(|_| listener()).collect();
        let mut ports: Vec<_> = reserved.into_iter().map(|(_, port)| port).collect();
        let peers: Vec<_> = ports.split_off(size).iter().map(|port| format!("http://127.0.0.1:{port}")).collect();
        let cluster: Vec<_> = peers.iter().enumerate().map(|(index, peer)| format!("m{index}={peer}")).collect();
        let member = |index: usize| {
            let (client, peer) = (format!("{scheme}://127.0.0.1:{}", ports[index]), &peers[index]);
            let mut command = Command::new("etcd");
            command.args(["--name", &format!("m{index}"), "--initial-cluster", &cluster.join(",")]).args(flags);
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            command.current_dir(&data).stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("start etcd")
        };
        let etcd = Self { members: (0..size).map(member).collect(), ports, scheme, client_flags, _data: data };
        wait_until("etcd is up", || etcd.control(&["endpoint", "health"]).code == 0);
        etcd
    }

    pub fn control(&self, words: &[&str]) -> Outcome {
        let endpoints = self.ports.iter().map(|port| format!("--endpoints={}://127.0.0.1:{port}", self.scheme));
        Outcome::of(
            Command::new("etcdctl").env("ETCDCTL_API", "3").args(endpoints).args(&self.client_flags).args(words),
        )
    }

    pub fn kill_leader(&mut self) {
        let statuses = self.control(&["endpoint", "status", "-w", "json"]).ok().json().remove(0);
        let leads = |it: &&serde_json::Value| it["Status"]["leader"] == it["Status"]["header"]["member_id"];
        let leader = statuses.as_array().unwrap().iter().find(leads).unwrap()["Endpoint"].as_str().unwrap();
        let index = self.ports.iter().position(|port| leader.ends_with(&format!(":{port}"))).unwrap();
        self.members[index].kill().unwrap();
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for member in &mut self.members {
            _ = member.kill();
            _ = member.wait();
        }
    }
}

/// Forwards ports of its own to etcd's. A cut is silent, as a partition is: connections stay open and carry nothing,
/// and those that lost bytes never recover.
pub struct Cable {
    pub ports: Vec<u16>,
    cut: Arc<AtomicBool>,
}

impl Cable {
    pub fn to(etcd: &Etcd) -> Self {
        let cut = Arc::<AtomicBool>::default();
        let forward = |&to: &u16| {
            let ((listener, port), cut) = (listener(), cut.clone());
            std::thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    let Ok(server) = TcpStream::connect(("127.0.0.1", to)) else { continue };
                    carry(client.try_clone().unwrap(), server.try_clone().unwrap(), cut.clone());
                    carry(server, client, cut.clone());
                }
            });
            port
        };
        Self { ports: etcd.ports.iter().map(forward).collect(), cut }
    }

    pub fn set_cut(&self, cut: bool) {
        self.cut.store(cut, Relaxed);
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, cut: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        let (mut bytes, mut broken) = ([0; 16 << 10], false);
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            broken = broken || cut.load(Relaxed) || to.write_all(&bytes[..count]).is_err();
        }
        if !broken {
            _ = to.shutdown(Shutdown::Both);
        }
    });
}
