//! What a rank has to do with routers: its engine's KV events, and requests that bypass prefill.

use std::sync::atomic::Ordering;

use super::{AttachError, Attachment, Rank};
use crate::{
    events::{BlockSizes, Relay},
    handoff::{Outcome, Release, Status, Ticket},
    layout::Tokens,
    node::Node,
    wire::{self, pb},
};

/// Dynamo's name for a request that decode should prefill itself.
const BYPASS_REMOTE_PREFILL: &str = "x-bypass-remote-prefill";

impl Node {
    pub(super) async fn open_relay(
        &self,
        rank: &Rank,
        config: Option<pb::EventsConfig>,
    ) -> Result<Option<Relay>, AttachError> {
        let Some(config) = config else { return Ok(None) };
        let invalid = |why| AttachError::Invalid(format!("the events settings: {why}"));
        let config = wire::relay_config(rank.who.engine.as_str(), config).map_err(invalid)?;
        self.relays.open(config, BlockSizes::of(&rank.layout)).await.map(Some).map_err(invalid)
    }
}

impl Attachment {
    pub(super) fn publish(&self, events: pb::Publish) -> Result<(), String> {
        let relay = self.relay.as_ref().ok_or("to publish events, attach with events")?;
        relay.publish(events.sequence, events.payload)
    }

    /// The outcome of a load whose annotations ask for none. Nothing about its ticket can fail it.
    pub(super) fn bypass(&self, request: &pb::Load) -> Option<Outcome> {
        request.annotations.iter().find(|name| *name == BYPASS_REMOTE_PREFILL)?;
        if let (Ok(ticket), Ok(Some(digest))) =
            (Ticket::parse(&request.ticket), wire::digest(&request.digest))
        {
            self.node.release_later(&ticket, Release::GaveUp(digest, self.rank.who.clone()));
        }
        self.node.bypasses.fetch_add(1, Ordering::Relaxed);
        let valid_tokens = Tokens(request.cached_tokens);
        Some(Outcome { status: Status::Bypassed, valid_tokens, failure: None })
    }
}
