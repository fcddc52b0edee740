//! The tasks that bring blocks into the node's cache, and that move them between sidecars.

mod handing_on;
mod intake;
mod settling;
mod shares;

pub(super) use handing_on::HandingOn;
pub(super) use intake::{take_bequest, take_settlement};
pub(super) use shares::keep_shares;
