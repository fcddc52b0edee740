//! NIXL transfers between the two sidecars' slots. NIXL never touches an engine's pages.

mod agent;
mod backend;
mod driver;
mod environment;
mod exposure;
mod fabric;
mod inbox;
mod library;
mod listeners;
mod names;
mod opening;
mod ports;
mod pull;
mod push;
mod reach;
mod scouts;
mod slots;
mod transport;
mod trial;
mod ucx_log;
mod verbs;

pub use environment::prepare_environment;
pub use exposure::Exposure;
pub use library::{Library, exit_now, find};
pub use pull::pull_traits;
pub use reach::Reach;
pub use transport::{AgentView, Nixl};
pub use trial::{TRIAL_COMMAND, try_and_exit};
pub use ucx_log::{devices_on, fabric_of};
