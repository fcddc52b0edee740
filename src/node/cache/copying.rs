//! Copies blocks out of an engine's pool, and makes sure that they were right.

use std::{sync::Arc, time::Duration};

use super::{copiers::Copiers, shared::Reserved};
use crate::{
    cache::Shard,
    handoff::{Device, Failure, Ledger},
    layout::{Layout, Run, Tokens, cut, zip},
    memory::{self, DeviceStaging, Loan},
    session::URGENT_BYTES,
};

/// Whole blocks that an engine shares, and the blocks that are to keep them.
pub(in crate::node) struct Copy {
    pub layout: Arc<Layout>,
    pub loan: Loan,
    pub staging: Arc<DeviceStaging>,
    pub shard: Arc<Shard>,
    pub reserved: Reserved,
    pub stall: Duration,
}

impl Copy {
    pub fn bytes(&self) -> u64 {
        self.reserved.blocks.len() as u64 * self.shard.compact.bytes
    }

    /// Returns how many of the first blocks are in place and right.
    pub async fn run(self, copiers: &Copiers) -> Result<(Reserved, usize), Failure> {
        // A short copy is over sooner than another thread would wake.
        match self.bytes() <= URGENT_BYTES && self.staging.device == Device::Host {
            true => self.run_here().await,
            false => copiers.run(self.run_here()).await,
        }
    }

    async fn run_here(self) -> Result<(Reserved, usize), Failure> {
        let Self { layout, loan, staging, shard, reserved, stall } = &self;
        let to: Vec<Run> = reserved.blocks.iter().map(|block| shard.compact.run(*block)).collect();
        to[..reserved.fresh].iter().for_each(|run| reserved.memory.populate(run));
        let pages = loan.enter()?;
        let from = pages.runs(|blocks| shard.compact.gather(layout, blocks, to.len() as u32))?;
        if staging.device == Device::Host {
            memory::copy(pages.clone(), reserved.memory.clone(), zip(&from, &to)).await?;
        } else {
            // Straight into a pinned slot, which is DMA however short the pages are. Packing them on the
            // GPU first would be faster, and would take a turn from the engine.
            let slots = &staging.on_host.send;
            for start in (0..self.bytes()).step_by(slots.slot_bytes() as usize) {
                let range = start..self.bytes().min(start + slots.slot_bytes());
                let slot = Arc::new(slots.take(Ledger::OWN, *stall).await?);
                let packed = [slot.run(range.end - range.start)?];
                let (from, to) = (cut(&from, range.clone()), cut(&to, range));
                memory::copy(pages.clone(), slot.clone(), zip(&from, &packed)).await?;
                memory::copy(slot, reserved.memory.clone(), zip(&packed, &to)).await?;
            }
        }
        // The second look at the generations. Nothing pins the blocks, so the engine may have written
        // another prompt into them while they were copied.
        let unit = shard.tokens;
        let is_intact = |at: &u32| pages.check(Tokens(at * unit)..Tokens((at + 1) * unit)).is_ok();
        let intact = (0..to.len() as u32).take_while(is_intact).count();
        Ok((self.reserved, intact))
    }
}
