//! NIXL transfers between the two sidecars' slots. NIXL never touches an engine's pages.

mod agent;
mod backend;
mod driver;
mod inbox;
mod library;
mod pull;
mod pulse;
mod push;
mod ucx_log;

use std::{sync::Arc, time::Duration};

pub use agent::{Agent, Remote, Slots};
pub use inbox::{Inboxes, Landing};
pub use library::{Library, exit_now, prepare_environment};
pub use pull::{Pulled, Stager};
pub use push::{Outlets, Pushed, Pusher};
pub use ucx_log::fabric_of;

use crate::{
    handoff::{Failure, SidecarId},
    memory::{Slot, SlotPool},
};

/// Takes a chunk's receive slot. It comes first, so that a send slot never waits for one. With
/// `queueing`, a stream has one place in the queue, however many fetches it has ready.
async fn take_in_turn(
    queueing: &tokio::sync::Mutex<()>,
    slots: &Arc<SlotPool>,
    producer: SidecarId,
    stall: Duration,
) -> Result<Arc<Slot>, Failure> {
    let _place = queueing.lock().await;
    slots.take(producer, stall).await.map(Arc::new)
}
