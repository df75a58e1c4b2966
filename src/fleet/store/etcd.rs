//! The store of a fleet: etcd 3.4 or later, through its JSON gateway.

use super::{Holder, Notify, Shelf, Store};
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::Duration;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, RequestBuilder, typestate::WithBody};

/// A member that is silent for this long is passed over.
const PATIENCE: Duration = Duration::from_secs(3);
/// A watch that is silent for this long is made anew, in case its connection has died unnoticed.
const WATCH_PATIENCE: Duration = Duration::from_secs(600);
const PAGE_KEYS: usize = 1000;
const LARGEST_REPLY: u64 = 64 << 20;

// gRPC status codes.
const FAILED_PRECONDITION: u64 = 9;
const UNAUTHENTICATED: u64 = 16;
/// Cancelled, unknown, deadline exceeded, unavailable: another member may do better.
const MEMBER_TROUBLE: [u64; 4] = [1, 2, 4, 14];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credentials {
    /// Authorities to trust in place of the public ones.
    pub authority: Option<PathBuf>,
    /// Our certificate and its key.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// A user's name, and the file that holds the password.
    pub user: Option<(String, PathBuf)>,
}

pub struct Etcd {
    agent: Agent,
    members: Vec<String>,
    prefix: String,
    user: Option<(String, PathBuf)>,
    /// How often a member has been passed over, which also tells whose turn it is.
    failovers: Cell<usize>,
    token: RefCell<Option<String>>,
    claims: HashSet<String>,
    watch: Option<(usize, JoinHandle<()>)>,
}

/// An answer of etcd's that is no success.
#[derive(Debug)]
struct Rejected {
    code: u64,
    message: String,
}

impl std::error::Error for Rejected {}

impl std::fmt::Display for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", crate::text::Plain(&self.message))
    }
}

fn code(error: &anyhow::Error) -> Option<u64> {
    error.downcast_ref::<Rejected>().map(|rejected| rejected.code)
}

impl Etcd {
    pub fn new(url: &str, credentials: &Credentials) -> Result<Self> {
        let (scheme, rest) = match url.split_once("://") {
            Some(("etcd", rest)) => ("http", rest),
            Some(("etcds", rest)) => ("https", rest),
            _ => bail!("{url:?} is no store; give a directory, etcd://HOST:PORT or etcds://HOST:PORT"),
        };
        let has_certificates = credentials.authority.is_some() || credentials.certificate.is_some();
        ensure!(scheme == "https" || !has_certificates, "certificates need TLS; write etcds:// for etcd://");
        let (hosts, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let members = hosts.split(',').map(|host| {
            let port = host.rsplit_once(':').filter(|(name, _)| !name.is_empty()).map(|(_, port)| port.parse::<u16>());
            ensure!(matches!(port, Some(Ok(_))) && !host.contains('@'), "write each member of etcd as HOST:PORT");
            Ok(format!("{scheme}://{host}"))
        });
        let members: Vec<_> = members.collect::<Result<_>>()?;
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .max_idle_age(WATCH_PATIENCE)
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .timeout_per_write(Some(PATIENCE))
            .tls_config(tls(credentials)?);
        let prefix = Some(prefix.trim_end_matches('/')).filter(|prefix| !prefix.is_empty()).unwrap_or("hotfix");
        Ok(Self {
            agent: config.build().into(),
            members,
            prefix: format!("/{prefix}/"),
            user: credentials.user.clone(),
            failovers: Cell::new(0),
            token: RefCell::new(None),
            claims: HashSet::new(),
            watch: None,
        })
    }

    fn path(&self, shelf: Shelf, key: &str) -> String {
        format!("{}{}/{key}", self.prefix, shelf.name())
    }

    fn key(&self, shelf: Shelf, key: &str) -> String {
        BASE64_STANDARD.encode(self.path(shelf, key))
    }

    fn member(&self) -> &str {
        &self.members[self.failovers.get() % self.members.len()]
    }

    fn request(&self, method: &str) -> RequestBuilder<WithBody> {
        let request = self.agent.post(format!("{}/v3/{method}", self.member()));
        // A member that is cut off from the others then fails at once, and ends its watches.
        let request = request.header("Grpc-Metadata-hasleader", "true");
        match &*self.token.borrow() {
            Some(token) => request.header("Authorization", token),
            None => request,
        }
    }

    fn post(&self, method: &str, body: &Value) -> Result<Value> {
        let mut response = self.request(method).send(body.to_string())?;
        let reply = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_vec()?;
        let Ok(reply) = serde_json::from_slice::<Value>(&reply) else {
            bail!("{}: {:.200}", response.status(), crate::text::Plain(String::from_utf8_lossy(&reply).trim()));
        };
        // A streaming method, such as a lease's renewal, puts its error one level down.
        let error = if reply["error"].is_object() { &reply["error"] } else { &reply };
        if let Some(code) = error["code"].as_u64().or(error["grpc_code"].as_u64()) {
            bail!(Rejected { code, message: error["message"].as_str().unwrap_or_default().into() });
        }
        // Anything else that speaks JSON would otherwise pass for an empty store.
        ensure!(reply["header"].is_object() || reply["result"].is_object(), "its answer is not etcd's");
        Ok(reply)
    }

    fn post_as_user(&self, method: &str, body: &Value) -> Result<Value> {
        let Some((name, password_file)) = &self.user else { return self.post(method, body) };
        if self.token.borrow().is_some() {
            match self.post(method, body) {
                // Tokens expire, and a change to any role voids them too.
                Err(error) if code(&error) == Some(UNAUTHENTICATED) || is_stale(&error) => {}
                result => return result,
            }
        }
        self.token.take();
        let password = String::from_utf8(read(password_file)?)?;
        let login = json!({"name": name, "password": password.trim_end_matches(['\r', '\n'])});
        self.token.replace(self.post("auth/authenticate", &login)?["token"].as_str().map(String::from));
        self.post(method, body)
    }

    /// Asks each member in turn until one answers. All our requests are safe to repeat.
    fn call(&self, method: &str, body: Value) -> Result<Value> {
        let mut failures = Vec::new();
        // An election takes a second or two, in which no member can help.
        for round in 0..4 {
            std::thread::sleep(Duration::from_millis(500) * round);
            let mut electing = false;
            failures.clear();
            for _ in &self.members {
                let member = self.member();
                let error = match self.post_as_user(method, &body) {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
                if code(&error).is_some_and(|code| !MEMBER_TROUBLE.contains(&code)) {
                    return Err(error.context(format!("etcd at {member} refuses")));
                }
                electing |= code(&error).is_some();
                failures.push(format!("{member}: {error:#}"));
                self.failovers.set(self.failovers.get() + 1);
            }
            if !electing {
                break;
            }
        }
        Err(anyhow!("cannot reach etcd ({})", failures.join("; ")))
    }

    fn entry(&self, shelf: Shelf, key: &str) -> Result<Option<Value>> {
        Ok(self.call("kv/range", json!({"key": self.key(shelf, key)}))?["kvs"].get(0).cloned())
    }

    /// The whole shelf, page by page, as it was at one revision.
    fn range(&self, shelf: Shelf, keys_only: bool) -> Result<Vec<(String, Vec<u8>)>> {
        let start = self.path(shelf, "");
        let mut request = prefixed(&start);
        (request["limit"], request["keys_only"]) = (json!(PAGE_KEYS), json!(keys_only));
        let mut entries = Vec::new();
        loop {
            let reply = self.call("kv/range", request.clone())?;
            let page = reply["kvs"].as_array().map(Vec::as_slice).unwrap_or_default();
            let mut key = Vec::new();
            for entry in page {
                key = bytes(&entry["key"])?;
                let name = String::from_utf8_lossy(key.get(start.len()..).unwrap_or_default());
                entries.push((name.into_owned(), bytes(&entry["value"])?));
            }
            if reply["more"] != true || page.is_empty() {
                return Ok(entries);
            }
            key.push(0);
            request["key"] = json!(BASE64_STANDARD.encode(key));
            if request["revision"].is_null() {
                request["revision"] = reply["header"]["revision"].clone();
            }
        }
    }

    /// Runs `put` in a transaction, if its key holds `old`.
    fn put_if(&self, old: Option<&[u8]>, put: Value) -> Result<bool> {
        let compare = match old {
            Some(old) => json!({"key": put["key"], "target": "VALUE", "value": BASE64_STANDARD.encode(old)}),
            None => json!({"key": put["key"], "target": "CREATE", "create_revision": 0}),
        };
        let reply = self.call("kv/txn", json!({"compare": [compare], "success": [{"request_put": put}]}))?;
        Ok(reply["succeeded"] == true)
    }
}

impl Store for Etcd {
    fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>> {
        self.entry(shelf, key)?.map(|entry| bytes(&entry["value"])).transpose()
    }

    fn list(&self, shelf: Shelf) -> Result<Vec<(String, Vec<u8>)>> {
        self.range(shelf, false)
    }

    fn keys(&self, shelf: Shelf) -> Result<Vec<String>> {
        Ok(self.range(shelf, true)?.into_iter().map(|(key, _)| key).collect())
    }

    fn put(&self, shelf: Shelf, key: &str, value: &[u8]) -> Result<()> {
        self.call("kv/put", json!({"key": self.key(shelf, key), "value": BASE64_STANDARD.encode(value)})).map(drop)
    }

    fn swap(&self, shelf: Shelf, key: &str, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        let put = json!({"key": self.key(shelf, key), "value": BASE64_STANDARD.encode(new)});
        // If an answer was lost, the repeated request fails on our own write.
        Ok(self.put_if(old, put)? || self.get(shelf, key)?.as_deref() == Some(new))
    }

    fn remove(&self, shelf: Shelf, key: &str) -> Result<()> {
        self.call("kv/deleterange", json!({"key": self.key(shelf, key)})).map(drop)
    }

    fn claim(&mut self, key: &str, holder: Holder) -> Result<bool> {
        let lease = lease_of(holder);
        // The gateway leaves out a field that is zero, as the time to live of an expired lease is.
        if self.call("lease/keepalive", json!({"ID": lease}))?["result"]["TTL"].is_null() {
            self.claims.clear();
            match self.call("lease/grant", json!({"ID": lease, "TTL": holder.lease.as_secs().max(1)})) {
                Err(error) if code(&error) != Some(FAILED_PRECONDITION) => return Err(error),
                _granted_now_or_by_a_repeated_request => {}
            }
        }
        let held = self.claims.contains(key)
            || match self.entry(Shelf::Claims, key)? {
                Some(entry) => entry["lease"] == lease,
                None => self.put_if(None, json!({"key": self.key(Shelf::Claims, key), "lease": lease}))?,
            };
        if held {
            self.claims.insert(key.into());
        }
        Ok(held)
    }

    fn release(&mut self, key: &str, holder: Holder) -> Result<()> {
        if self.claims.contains(key) {
            // The lease may have run out meanwhile, and the claim passed to another.
            let stored = self.key(Shelf::Claims, key);
            let is_ours = json!({"key": stored, "target": "LEASE", "lease": lease_of(holder)});
            self.call("kv/txn", json!({"compare": [is_ours], "success": [{"request_delete_range": {"key": stored}}]}))?;
            self.claims.remove(key);
        }
        Ok(())
    }

    fn watch(&mut self, notify: &Notify) -> Result<()> {
        // A watch may never notice that its connection was cut, so any failure since it began ends it.
        if self.watch.as_ref().is_some_and(|(then, thread)| *then == self.failovers.get() && !thread.is_finished()) {
            return Ok(());
        }
        // This finds a member that answers, and renews the token.
        self.entry(Shelf::Deployments, "")?;
        let request = self.request("watch").config().timeout_recv_response(Some(PATIENCE));
        let request = request.timeout_per_read(Some(WATCH_PATIENCE)).build();
        let orders = json!({"create_request": prefixed(&format!("{}orders.", self.prefix))});
        let stream = request.send(orders.to_string()).context("cannot watch etcd")?.into_body().into_reader();
        let mut replies = serde_json::Deserializer::from_reader(BufReader::new(stream)).into_iter::<Value>();
        let goes_on = |reply: &Value| reply["result"].is_object() && reply["result"]["canceled"] != true;
        let first = replies.next().transpose().context("cannot watch etcd")?.unwrap_or_default();
        ensure!(goes_on(&first), "etcd refuses a watch: {first}");
        let notify = notify.clone();
        let thread = std::thread::spawn(move || {
            notify();
            replies.map_while(Result::ok).take_while(goes_on).for_each(|_| notify());
        });
        self.watch = Some((self.failovers.get(), thread));
        Ok(())
    }
}

fn lease_of(holder: Holder) -> Value {
    json!((holder.id >> 1).max(1).to_string())
}

/// Whether a token is from before a change to a role. Releases of etcd say so in two ways, and with several codes.
fn is_stale(error: &anyhow::Error) -> bool {
    ["revision of auth store is old", "revision in header is old"].iter().any(|text| error.to_string().contains(text))
}

/// The range of all keys that begin with `prefix`, which ends in punctuation.
fn prefixed(prefix: &str) -> Value {
    let mut end = prefix.as_bytes().to_vec();
    end[prefix.len() - 1] += 1;
    json!({"key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end)})
}

fn bytes(field: &Value) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(field.as_str().unwrap_or_default()).context("etcd's answer is damaged")
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let pem = read(path)?;
    let found = ureq::tls::parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let found: Vec<_> = found.collect();
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

fn tls(credentials: &Credentials) -> Result<TlsConfig> {
    let mut config = TlsConfig::builder();
    if let Some(path) = &credentials.authority {
        config = config.root_certs(RootCerts::new_with_certs(&certificates(path)?));
    }
    if let Some((chain, key)) = &credentials.certificate {
        let key = PrivateKey::from_pem(&read(key)?).with_context(|| format!("{} holds no PEM key", key.display()))?;
        config = config.client_cert(Some(ClientCert::new_with_certs(&certificates(chain)?, key)));
    }
    Ok(config.build())
}
