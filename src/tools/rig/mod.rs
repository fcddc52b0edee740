//! What `demo` and `bench` run on: workers that stand in for engines, each with its own sidecars.
//!
//! The command drives a [`Worker`], which is a child process or a `bench --serve` elsewhere. Both
//! workers and sidecars are this same binary, and none outlives the process that started it.

pub mod crash;
mod driver;
mod engine;
mod pages;
mod process;
mod protocol;
mod server;
mod sidecar;
mod size;
mod worker;

pub use driver::{Handle, Worker};
pub use engine::{EngineSpec, Loaded};
pub use pages::Prompts;
pub use process::{PARENT, follow_parent, tie_to_parent, until_signal};
pub use server::serve;
pub use sidecar::SidecarSpec;
pub use size::show_size;
pub use worker::{MAX_SIDECARS, work_for_parent};
