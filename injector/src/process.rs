//! A process that we may trace: its memory, mappings and threads. Nothing here stops it.

use crate::status::{Status, live_thread, read_proc, tasks};
use crate::{Address, Error, Mapping, Module, PAGE, Pid, Tid, access, module, ptrace};
use anyhow::{Context, Result, anyhow};
use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

/// One address space. Once the process exits or calls `exec`, every use fails with [`Error::Exited`].
#[derive(Clone, Debug)]
pub struct Process {
    pid: Pid,
    memory: Arc<File>,
}

impl Process {
    /// Fails if the process cannot be traced now.
    pub fn open(pid: Pid) -> Result<Self, Error> {
        Self::access(pid).and_then(|(process, traced)| traced.map_or(Ok(process), Err))
    }

    /// For a caller that only reads, and so does not mind that a debugger has the process.
    pub fn observe(pid: Pid) -> Result<Self, Error> {
        Self::access(pid).map(|(process, _)| process)
    }

    fn access(pid: Pid) -> Result<(Self, Option<Error>), Error> {
        access::open(pid, Status::of(pid).map_err(|_| Error::NoSuchProcess(pid))?)
    }

    pub(crate) fn new(pid: Pid, memory: File) -> Self {
        Self { pid, memory: Arc::new(memory) }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether it still runs the program that it ran when it was opened.
    pub fn is_alive(&self) -> bool {
        // An unmapped address is an error, but an address space that has gone reads as empty.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// `error`, unless the real cause is that the process has gone.
    pub(crate) fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        if self.is_alive() { error } else { Error::Exited(self.pid).into() }
    }

    pub fn read(&self, at: Address, bytes: &mut [u8]) -> Result<()> {
        let (len, pid) = (bytes.len(), self.pid);
        let read = self.memory.read_exact_at(bytes, at.0);
        read.map_err(|_| self.explain(anyhow!("cannot read {len} bytes at {at} in process {pid}")))
    }

    /// Reads up to the first unmapped page, and returns the count.
    pub fn read_some(&self, at: Address, bytes: &mut [u8]) -> usize {
        self.memory.read_at(bytes, at.0).unwrap_or(0)
    }

    pub fn read_vec(&self, at: Address, len: usize) -> Result<Vec<u8>> {
        // The length may come from the target, so memory is claimed only as it gets filled.
        const STRIDE: usize = 1 << 20;
        let mut bytes = Vec::new();
        for start in (0..len).step_by(STRIDE) {
            bytes.resize(len.min(start + STRIDE), 0);
            self.read(at + start as u64, &mut bytes[start..])?;
        }
        Ok(bytes)
    }

    pub fn read_array<const N: usize>(&self, at: Address) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(at, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_u64(&self, at: Address) -> Result<u64> {
        self.read_array(at).map(u64::from_le_bytes)
    }

    pub fn read_address(&self, at: Address) -> Result<Address> {
        self.read_u64(at).map(Address)
    }

    /// The bytes before the next NUL, cut at a page's length.
    pub fn read_string(&self, at: Address) -> Vec<u8> {
        let mut bytes = vec![0; PAGE as usize];
        self.read_some(at, &mut bytes);
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
        bytes
    }

    /// Writes even to read-only private pages. A running thread may see the bytes change in any order.
    pub fn write(&self, at: Address, bytes: &[u8]) -> Result<()> {
        let written = self.memory.write_all_at(bytes, at.0);
        written
            .with_context(|| format!("cannot write {} bytes at {at} in process {}", bytes.len(), self.pid))
            .map_err(|error| self.explain(error))
    }

    /// Sorted by address.
    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        Ok(Mapping::parse_all(&self.read_proc("maps")?))
    }

    /// The same, if hotfix has mapped writable memory under `label`. It costs much less if not.
    pub fn mappings_if_labelled(&self, label: &str) -> Result<Option<Vec<Mapping>>> {
        let name = format!("/memfd:{}{label} ", crate::mapping::LABEL_PREFIX);
        if crate::query::lacks_writable(self.pid, &name) && self.is_alive() {
            return Ok(None);
        }
        let text = self.read_proc("maps")?;
        Ok(memchr::memmem::find(&text, name.as_bytes()).map(|_| Mapping::parse_all(&text)))
    }

    /// Where the heap begins, or will once the program asks for one.
    pub fn first_break(&self) -> Result<Address> {
        // `start_brk` is the 47th field, and the name that ends at the last parenthesis is the second.
        let stat = String::from_utf8_lossy(&self.read_proc("stat")?).into_owned();
        let field = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(47 - 3)?.parse().ok());
        field.map(Address).with_context(|| format!("cannot find the heap of process {}", self.pid))
    }

    /// The ELF files that are loaded: the executable first, then by address.
    pub fn modules(&self) -> Result<Vec<Module>> {
        self.modules_in(&self.mappings()?)
    }

    /// The same, for a caller that has the mappings at hand.
    pub fn modules_in(&self, mappings: &[Mapping]) -> Result<Vec<Module>> {
        let entry = self.auxiliary(libc::AT_ENTRY)?.map(Address).unwrap_or_default();
        let mut modules = module::find_all(self, mappings, entry);
        modules.sort_by_key(|module| !module.is_executable);
        Ok(modules)
    }

    /// A value of the auxiliary vector.
    pub fn auxiliary(&self, key: u64) -> Result<Option<u64>> {
        let vector = self.read_proc("auxv")?;
        let mut pairs = vector.as_chunks::<8>().0.chunks_exact(2);
        Ok(pairs.find(|pair| pair[0] == key.to_le_bytes()).map(|pair| u64::from_le_bytes(pair[1])))
    }

    /// How many threads it has, counting a main thread that has exited. Much quicker than a listing.
    pub fn thread_count(&self) -> Option<usize> {
        let folder = std::fs::metadata(format!("/proc/{}/task", self.pid)).ok()?;
        (folder.nlink() as usize).checked_sub(2)
    }

    /// The threads that have not exited, oldest first.
    pub fn threads(&self) -> Result<Vec<Tid>> {
        let (mut tids, mut seen) = (Vec::new(), HashSet::new());
        // A listing skips threads when others exit meanwhile. It is whole if the count agrees; where
        // threads come and go too fast for that, none is skipped every time.
        for _ in 0..8 {
            let listed = tasks(self.pid).map_err(|error| self.explain(error.into()))?;
            tids.extend(listed.into_iter().filter(|&tid| seen.insert(tid)));
            let count = self.thread_count();
            tids.retain(|&tid| ptrace::is_thread_of(self.pid, tid));
            if count.is_some_and(|count| tids.len() >= count) {
                break;
            }
        }
        if Status::of(self.pid).is_ok_and(|status| status.has_exited()) {
            tids.retain(|&tid| tid != self.pid);
        }
        if self.is_alive() { Ok(tids) } else { Err(Error::Exited(self.pid).into()) }
    }

    /// Empty if the thread has gone.
    pub fn thread_name(&self, tid: Tid) -> String {
        Status::of(tid).map(|status| status.name().into()).unwrap_or_default()
    }

    /// A path that leads to the process's own root folder.
    pub fn root(&self) -> PathBuf {
        self.proc_path("root")
    }

    /// The path of one of its entries in `/proc` that works even when the main thread has exited.
    pub fn proc_path(&self, name: &str) -> PathBuf {
        let tid = live_thread(self.pid).map_or(self.pid, |(tid, _)| tid);
        format!("/proc/{tid}/{name}").into()
    }

    /// Reads a file of `/proc` that is empty or missing for a thread that has exited.
    fn read_proc(&self, name: &str) -> Result<Vec<u8>> {
        let mut path = PathBuf::from(format!("/proc/{}/{name}", self.pid));
        let mut failure = io::ErrorKind::UnexpectedEof.into();
        // Each thread that stands in for the main one may exit in its turn.
        for _ in 0..16 {
            match read_proc(&path) {
                Ok(bytes) if !bytes.is_empty() && self.is_alive() => return Ok(bytes),
                Ok(_) => {}
                Err(error) => failure = error,
            }
            path = self.proc_path(name);
        }
        Err(self.explain(anyhow!("cannot read {}: {failure}", path.display())))
    }
}
