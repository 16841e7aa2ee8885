//! The peer process that a command starts for itself, from both ends.
//!
//! Its standard input is a socket. Its orders go down that, and its address or its failure comes
//! up, each as a line of JSON. When the socket closes, the parent has gone, and it exits.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Outcome, cannot};
use crate::job;
use crate::report::remark;
use crate::setup::Setup;
use crate::side::Side;

/// How long the process may take to start, and to exit. CUDA can make both slow.
const PATIENCE: Duration = Duration::from_secs(60);

/// How long a process that has dropped its connection gets to show how it ended.
const LAST_WORD_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Serialize, Deserialize)]
struct Orders {
    setup: Setup,
    output: Option<OsString>,
}

/// The parent's handle. Dropping it ends the process.
pub struct Child {
    process: process::Child,
    socket: BufReader<UnixStream>,
    /// Where it listens.
    pub address: String,
}

impl Child {
    /// Starts the process, which inherits the calling thread's cores, and waits until it listens.
    pub fn start(setup: Setup, output: Option<&Path>) -> Outcome<Self> {
        let spawn = || -> io::Result<Self> {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(PATIENCE))?;
            let mut command = Command::new(std::env::current_exe()?);
            let process = command.arg("peer-process").stdin(OwnedFd::from(theirs)).spawn()?;
            Ok(Self { process, socket: BufReader::new(ours), address: String::new() })
        };
        let mut child = spawn().map_err(cannot("start the peer process"))?;
        write_line(child.socket.get_ref(), &Orders { setup, output: output.map(Into::into) });
        match read_line::<Outcome<String>>(&mut child.socket) {
            Some(Ok(address)) => child.address = address,
            Some(Err(failure)) => {
                let message = format!("the peer process did not start: {}", failure.message);
                return Err(Failure { message, ..failure });
            }
            None => return Err(child.explain(Failure::new("the peer process did not start"))),
        }
        Ok(child)
    }

    /// Replaces a failure of ours with its cause, if that lies in the peer process.
    pub fn explain(&mut self, ours: Failure) -> Failure {
        self.socket.get_ref().set_read_timeout(Some(LAST_WORD_PATIENCE)).ok();
        if let Some(Err(theirs)) = read_line::<Outcome<String>>(&mut self.socket) {
            let message = format!("the peer process failed: {}", theirs.message);
            return if theirs.message == ours.message {
                ours
            } else {
                Failure { message, ..theirs }
            };
        }
        // Its sockets close as it exits, some time before its status is there to collect.
        let is_exiting = self.socket.fill_buf().is_ok_and(<[u8]>::is_empty);
        match self.wait(if is_exiting { PATIENCE } else { Duration::ZERO }) {
            Some(status) if !status.success() => {
                Failure::new(format_args!("the peer process ended early ({status})"))
            }
            _ => ours,
        }
    }

    /// Waits for the process to exit after a run.
    pub fn finish(&mut self) -> Outcome<()> {
        match self.wait(PATIENCE) {
            Some(status) if status.success() => Ok(()),
            _ => Err(self.explain(Failure::new("the peer process did not exit after the run"))),
        }
    }

    fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.process.try_wait() {
                Ok(None) if start.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// The whole life of the peer process.
pub fn serve() -> ! {
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from).ok();
    let socket = socket.filter(|socket| socket.local_addr().is_ok());
    let orders = socket.as_ref().and_then(|socket| read_line(&mut BufReader::new(socket)));
    let (Some(socket), Some(Orders { setup, output })) = (socket, orders) else {
        remark("spinlane: only spinlane itself starts this command; use --listen");
        process::exit(2);
    };
    std::thread::spawn(|| {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        process::exit(1);
    });
    let fail = |failure: Failure| -> ! {
        write_line(&socket, &Outcome::<String>::Err(failure));
        process::exit(1);
    };
    let announce = |address| write_line(&socket, &Outcome::Ok(address));
    let mut side = Side::accept(&setup, announce).unwrap_or_else(|failure| fail(failure));
    if let Err(failure) = job::follow(&mut side, None, output.as_deref().map(Path::new)) {
        fail(failure);
    }
    process::exit(0)
}

/// A reader that has gone shows when its answer is read.
fn write_line(mut socket: &UnixStream, value: &impl Serialize) {
    let line = serde_json::to_string(value).unwrap_or_default() + "\n";
    socket.write_all(line.as_bytes()).ok();
}

fn read_line<T: DeserializeOwned>(socket: &mut impl BufRead) -> Option<T> {
    let mut line = String::new();
    socket.read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}
