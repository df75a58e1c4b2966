//! `deploy`, `undeploy`, `daemon` and `fleet`, against real processes and real etcd servers on loopback.

#[path = "../common/mod.rs"]
mod common;

mod cluster;
mod daemon;
mod etcd;
mod machine;
mod shop;
mod store;
