//! NIXL transfers between the two sidecars' slots. NIXL never touches an engine's pages.

mod agent;
mod backend;
mod driver;
mod environment;
mod exposure;
mod gpudirect;
mod inbox;
mod library;
mod listeners;
mod names;
mod opening;
mod ports;
mod push;
mod reach;
mod read;
mod scouts;
mod transport;
mod trial;
mod ucx_log;
mod verbs;

pub use environment::prepare_environment;
pub(super) use environment::{allows_cuda_ipc, allows_mnnvl};
pub use exposure::Exposure;
pub use library::{Library, exit_now, find};
pub use reach::Reach;
pub use transport::{AgentView, Nixl};
pub use trial::{TRIAL_COMMAND, try_and_exit};
pub use ucx_log::{devices_on, has_rdma};
