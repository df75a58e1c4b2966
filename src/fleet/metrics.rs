//! The daemon's state in Prometheus's text format.

use super::report::Report;
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

/// Answers each request with what `page` returns, on a thread of its own.
pub fn serve(address: &str, page: impl Fn() -> String + Send + 'static) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot serve metrics at {address}"))?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = answer(&client, &page)));
    Ok(address)
}

fn answer(mut client: &TcpStream, page: impl Fn() -> String) -> io::Result<()> {
    client.set_read_timeout(Some(Duration::from_secs(2)))?;
    client.set_write_timeout(Some(Duration::from_secs(2)))?;
    let mut lines = BufReader::new(client.take(16 << 10)).lines();
    let request = lines.next().transpose()?.unwrap_or_default();
    // Closing a socket with headers unread would reset the connection.
    while lines.next().transpose()?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).take(2).eq(["GET", "/metrics"]) {
        true => ("200 OK", page()),
        false => ("404 Not Found", "The metrics are at /metrics.\n".into()),
    };
    let head = format!("Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}", body.len());
    client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\nConnection: close\r\n\r\n{body}").as_bytes())
}

pub fn page(report: &Report, store_up: bool, actions: &BTreeMap<&str, u64>) -> String {
    let processes = report.progress.iter().flat_map(|(id, it)| {
        let name = it.name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        [("matching", it.matching), ("patched", it.patched), ("pending", it.pending), ("failed", it.failed)]
            .map(|(state, count)| format!(r#"{{patch="{name}",record="{id}",state="{state}"}} {count}"#))
    });
    let actions = actions.iter().map(|(action, count)| format!(r#"{{action="{action}"}} {count}"#));
    let alone = |value: usize| vec![format!(" {value}")];
    let families = [
        ("processes", "gauge", "Processes by record and state.", processes.collect()),
        ("refused_records", "gauge", "Records in the store that are not obeyed.", alone(report.refused.len())),
        ("store_up", "gauge", "Whether the store answers.", alone(store_up.into())),
        ("actions_total", "counter", "Entries of the audit log since the daemon started.", actions.collect()),
    ];
    let family = |(name, kind, help, samples): (_, _, _, Vec<String>)| {
        let samples: String = samples.iter().flat_map(|sample| ["hotfix_", name, sample, "\n"]).collect();
        format!("# HELP hotfix_{name} {help}\n# TYPE hotfix_{name} {kind}\n{samples}")
    };
    families.map(family).concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::report::Progress;

    #[test]
    fn a_patchs_name_stays_inside_its_label() {
        let progress = Progress { name: "a\"} 1\nb\\".into(), patched: 2, ..Progress::default() };
        let page = page(&Report { progress: [("id".into(), progress)].into(), ..Report::default() }, true, &[].into());
        assert!(page.contains(r#"hotfix_processes{patch="a\"} 1\nb\\",record="id",state="patched"} 2"#), "{page}");
    }
}
