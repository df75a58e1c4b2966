//! The threads that attach and detach, so that one busy process holds up no other.

use super::{Message, Shared};
use crate::fleet::audit::Entry;
use crate::fleet::deployment::Deployment;
use crate::live::{self, PatchStatus};
use crate::{AttachOptions, Patch};
use anyhow::Result;
use hotfix_injector::Process;
use iced_x86::{Decoder, DecoderOptions, Encoder};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex};

pub const WORKERS: usize = 8;

pub struct Job {
    pub process: Process,
    /// The patches that the process had when the job was decided on.
    pub expected: Vec<PatchStatus>,
    pub cause: Deployment,
    /// None to detach the patch that `cause` names.
    pub patch: Option<Arc<Patch>>,
}

#[derive(Default)]
pub struct Workers {
    queue: Mutex<VecDeque<Job>>,
    filled: Condvar,
}

impl Workers {
    pub fn start(shared: &Arc<Shared>, daemon: &Sender<Message>) -> Arc<Self> {
        // iced-x86 builds its tables at their first use, which would otherwise be in every forked helper anew.
        _ = (Decoder::new(64, &[], DecoderOptions::NONE), Encoder::new(64));
        let workers = Arc::<Self>::default();
        for _ in 0..WORKERS {
            let (workers, shared, daemon) = (workers.clone(), shared.clone(), daemon.clone());
            std::thread::spawn(move || {
                loop {
                    let job = workers.take();
                    // What one process holds must not cost all the others their daemon.
                    let result = catch_unwind(AssertUnwindSafe(|| job.run(&shared)));
                    let result = result.unwrap_or_else(|_| Err(anyhow::anyhow!("hotfix failed on a bug of its own")));
                    _ = daemon.send(Message::Done(Box::new(job), result));
                }
            });
        }
        workers
    }

    fn take(&self) -> Job {
        let mut queue = self.filled.wait_while(self.queue.lock().unwrap(), |queue| queue.is_empty()).unwrap();
        queue.pop_front().expect("the wait ended")
    }

    pub fn add(&self, job: Job) {
        self.queue.lock().unwrap().push_back(job);
        self.filled.notify_one();
    }

    pub fn backlog(&self) -> usize {
        self.queue.lock().unwrap().len()
    }

    /// Takes back the jobs that have not begun.
    pub fn cancel(&self) -> VecDeque<Job> {
        std::mem::take(&mut self.queue.lock().unwrap())
    }
}

impl Job {
    fn run(&self, shared: &Shared) -> Result<()> {
        // Someone may have attached by hand since; the daemon will look again.
        if live::status(&self.process)? != self.expected {
            return Ok(());
        }
        let options = AttachOptions { timeout: shared.options.timeout, deployed: true, ..AttachOptions::default() };
        let (action, functions) = match &self.patch {
            Some(patch) => ("attach", patch.attach(&self.process, &options)?.1.replaced),
            None => {
                let name = self.cause.record.name.as_ref();
                ("detach", live::detach(&self.process, Some(name), options.timeout, false)?.functions)
            }
        };
        shared.audit.log(Entry::new(action, Some(&self.cause), functions.join(", ")).on(self.process.pid()));
        Ok(())
    }
}
