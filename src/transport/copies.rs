//! The copies between a fetch's pages and a slot.

use std::{ops::Range, sync::Arc};

use super::interface::{Incoming, Outgoing};
use crate::{
    handoff::Failure,
    layout::zip,
    memory::{self, Holder, Slot},
};

impl Incoming {
    /// Copies a slot into a range of the stream, unless `crc` is given and is not the CRC-32 of the
    /// slot's bytes. Returns whether it did.
    pub(super) async fn scatter(
        &self,
        slot: Arc<Slot>,
        range: Range<u64>,
        crc: Option<u32>,
    ) -> Result<bool, Failure> {
        let bytes = range.end - range.start;
        let (packed, runs) = (slot.run(bytes)?, self.sink.runs(range)?);
        let relay = self.staging.relay(&slot, &runs).await?;
        let (to, moves) = match &relay {
            Some(relay) => (relay.clone() as _, zip(&[packed], &[relay.run(bytes)?])),
            None => (self.sink.enter()?, zip(&[packed], &runs)),
        };
        let is_sound = match crc {
            Some(crc) => memory::check_and_copy(slot, to, moves, (packed, crc)).await?,
            None => memory::copy(slot, to, moves).await.map(|()| true)?,
        };
        if let Some(relay) = relay.filter(|_| is_sound) {
            let moves = zip(&[relay.run(bytes)?], &runs);
            memory::copy(relay, self.sink.enter()?, moves).await?;
        }
        Ok(is_sound)
    }
}

impl Outgoing {
    /// Copies a range of the stream into a slot, and with `is_summed` returns the CRC-32 of the slot's
    /// bytes. After a failure those must go nowhere.
    pub(super) async fn gather(
        &self,
        range: Range<u64>,
        slot: Arc<Slot>,
        is_summed: bool,
    ) -> Result<Option<u32>, Failure> {
        let bytes = range.end.saturating_sub(range.start);
        // The loan is left again, so that its end never waits for a relay to come free.
        let (packed, runs) = (slot.run(bytes)?, self.stream.enter(range.clone())?.1);
        let relay = self.staging.relay(&slot, &runs).await?;
        let pages = self.stream.loan.enter()?;
        let (from, moves): (Arc<dyn Holder>, _) = match relay {
            Some(relay) => {
                let relayed = [relay.run(bytes)?];
                memory::copy(pages.clone(), relay.clone(), zip(&runs, &relayed)).await?;
                (relay, zip(&relayed, &[packed]))
            }
            None => (pages.clone(), zip(&runs, &[packed])),
        };
        let crc = match is_summed {
            true => Some(memory::copy_and_sum(from, slot, moves, packed).await?),
            false => memory::copy(from, slot, moves).await.map(|()| None)?,
        };
        pages.vouch(&self.stream.plan, &range).map(|()| crc)
    }
}
