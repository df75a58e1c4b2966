//! A child's output, read line by line without the risk of waiting for ever.

use super::PATIENCE;
use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

pub struct Lines(Receiver<String>);

impl Lines {
    pub fn of(pipe: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Self(receiver)
    }

    /// `None` once the pipe is closed.
    #[track_caller]
    pub fn next(&self, writer: &str) -> Option<String> {
        match self.0.recv_timeout(PATIENCE) {
            Ok(line) => Some(line),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("{writer} hangs"),
        }
    }

    pub fn rest(&self, writer: &str) -> String {
        std::iter::from_fn(|| self.next(writer)).map(|line| line + "\n").collect()
    }
}
