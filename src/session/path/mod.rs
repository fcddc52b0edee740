//! One way to a peer. `health` says whether it may be used, `controller` how much it may carry, and
//! `choice` which of several gets the next range.

mod choice;
mod confirmations;
mod controller;
mod estimate;
mod health;

pub use choice::{Demand, choose, tier};
pub use controller::Mark;
pub use estimate::Latency;
pub use health::{Path, PathView, Place, State, Target};
