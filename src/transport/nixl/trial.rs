//! Starts NIXL once in a process of its own, where a crash or a hang costs nothing.
//!
//! NIXL's log is readable there too, and is the only place where it says why libfabric did not start,
//! and which provider it took.

use std::{
    io::{self, Read, Seek},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::Instant,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Signal, set_parent_process_death_signal},
};

use super::{
    backend::{Backend, Setup},
    library::{self, Library, exit_now},
    verbs,
};
use crate::transport::{
    settings::NixlBackend,
    timing::{START_TIME, TRIAL_CHECK},
    unavailable::Unavailable,
};

/// The hidden command that calls [`try_and_exit`].
pub const TRIAL_COMMAND: &str = "try-nixl";
/// These begin the lines that the child writes among NIXL's.
const VERBS: &str = "kvferry verbs: ";
const VERDICT: &str = "kvferry verdict: ";
const STARTED: &str = "started";
const MAX_LOG_BYTES: u64 = 4 << 20;

/// Loads NIXL, after a trial wherever it would meet libraries that its makers did not ship with it.
pub(super) fn load(explicit: Option<&Path>, backend: NixlBackend) -> Result<Library, Unavailable> {
    let path = library::find(explicit);
    let is_wheel_alone =
        backend == NixlBackend::Ucx && library::is_wheel(&path) && !verbs::has_device();
    let log = if is_wheel_alone { String::new() } else { run(&path, backend)? };
    let provider = log.lines().find_map(|line| line.split_once(" rails using provider="));
    Library::load(path, backend, provider.map(|(_, name)| name.trim().into()))
}

/// Returns the log of a start that went well.
fn run(path: &Path, backend: NixlBackend) -> Result<String, Unavailable> {
    let (status, log) = match spawn_and_wait(path, backend) {
        Ok(ended) => ended,
        Err(error) => {
            tracing::warn!("NIXL is loaded untried, since no process can be started: {error}");
            return Ok(String::new());
        }
    };
    let said = |mark| log.lines().find_map(|line| Some(line.split_once(mark)?.1));
    // Abseil's lines look like `E0102 12:00:00.000000 42 file.cpp:7] words`.
    let errors = log.lines().filter(|line| line.starts_with('E'));
    let first_error = errors.filter_map(|line| line.split_once("] ")).next();
    let how = match (said(VERDICT), status) {
        (Some(STARTED), _) => return Ok(log),
        (Some(why), _) => {
            return Err(match first_error.filter(|_| why.starts_with("libfabric cannot start")) {
                Some((_, cause)) => Unavailable::Libfabric(cause.into()),
                None => Unavailable::Tried { why: why.into(), has_loaded: said(VERBS).is_some() },
            });
        }
        (None, None) => format!("hung for {START_TIME:?}"),
        (None, Some(status)) if status.signal().is_some() => format!("crashed ({status})"),
        (None, Some(status)) => format!("ended the process ({status})"),
    };
    Err(Unavailable::Crashed {
        how,
        verbs: said(VERBS).unwrap_or("its libraries half loaded").into(),
    })
}

/// The status is `None` if the child had to be killed.
fn spawn_and_wait(path: &Path, backend: NixlBackend) -> io::Result<(Option<ExitStatus>, String)> {
    let mut log = std::fs::File::from(memfd_create("nixl-trial", MemfdFlags::CLOEXEC)?);
    let mut child = Command::new("/proc/self/exe")
        .arg0("kvferry")
        .args([TRIAL_COMMAND, &backend.to_string(), "--"])
        .arg(path)
        .env("NIXL_LOG_LEVEL", "INFO")
        .env_remove("UCX_LOG_LEVEL")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()?;
    let status = wait(&mut child)?;
    let mut bytes = Vec::new();
    log.rewind()?;
    log.take(MAX_LOG_BYTES).read_to_end(&mut bytes)?;
    Ok((status, String::from_utf8_lossy(&bytes).into()))
}

fn wait(child: &mut Child) -> io::Result<Option<ExitStatus>> {
    let deadline = Instant::now() + START_TIME;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(TRIAL_CHECK);
    }
    child.kill()?;
    child.wait().map(|_| None)
}

/// The child's half. It has the environment that its parent prepared.
pub fn try_and_exit(path: &Path, backend: NixlBackend) -> ! {
    set_parent_process_death_signal(Some(Signal::KILL)).ok();
    let started = Library::load(path.into(), backend, None).and_then(|library| {
        // The name of the system's file has its release in it.
        let verbs =
            library::mapped("libibverbs.so").unwrap_or("no libibverbs of the system's".into());
        eprintln!("{VERBS}{}", verbs.display());
        let setup = Setup { name: "kvferry-trial".into(), workers: 1, ..Setup::default() };
        Backend::start(&library, &setup).map(std::mem::forget)
    });
    eprintln!("{VERDICT}{}", started.map_or_else(|why| why.to_string(), |()| STARTED.into()));
    exit_now(0)
}
