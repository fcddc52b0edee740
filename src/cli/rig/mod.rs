//! What `demo` and `bench` run on: workers that stand in for engines, each with its own sidecars.
//!
//! The command drives a [`Worker`], which is a child process or a `bench --serve` elsewhere. Both
//! workers and sidecars are this same binary, and none outlives the process that started it.

mod driver;
mod engine;
mod pages;
mod process;
mod protocol;
mod server;
mod sidecar;
mod worker;

pub use driver::{Handle, Worker};
pub use engine::{EngineSpec, Loaded};
pub use pages::Prompts;
pub use process::{follow_parent, until_signal};
pub use server::serve;
pub use sidecar::SidecarSpec;
pub use worker::{MAX_SIDECARS, work_for_parent};

/// `4 KiB`, `68.6 MiB` or `1.2 GiB`.
pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches(".0"))
}
