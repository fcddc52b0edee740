//! Raises the process's limits as far as it may.

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

/// Call it before any thread starts: capabilities belong to a thread, and are inherited.
pub fn raise() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let limit = getrlimit(resource);
        setrlimit(resource, Rlimit { current: limit.maximum, ..limit }).ok();
    }
    // The image's binary has it as permitted only, so that it also starts where it is withheld.
    if let Ok(mut sets) = capabilities(None) {
        sets.effective |= sets.permitted & CapabilitySet::IPC_LOCK;
        set_capabilities(None, sets).ok();
    }
}
