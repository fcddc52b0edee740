//! One attempt's right to write to a load's pages, and the copies between pages and slots.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::interface::{Incoming, Outgoing};
use crate::{
    handoff::{Failure, Reason},
    layout::{Run, zip},
    memory::{self, Holder, Memory, Pages, Slot, Stream},
    session::Progress,
};

/// Dropped once no copy of the attempt is running.
type Permit = Arc<oneshot::Sender<()>>;

/// Where an attempt's range goes. It is to one attempt what the loan is to the whole load.
pub struct Sink {
    stream: Stream,
    permit: Mutex<Option<(Permit, oneshot::Receiver<()>)>>,
    progress: Box<dyn Fn(Progress) + Send + Sync>,
}

struct Writer {
    pages: Arc<Pages>,
    _permit: Permit,
}

impl Holder for Writer {
    fn memory(&self) -> &Memory {
        self.pages.memory()
    }
}

impl Sink {
    pub fn new(stream: Stream, progress: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        let (permit, dropped) = oneshot::channel();
        let permit = Mutex::new(Some((Arc::new(permit), dropped)));
        Self { stream, permit, progress: Box::new(progress) }
    }

    /// Lets no further copy begin. The result resolves once those that have begun are over.
    pub fn fence(&self) -> impl Future<Output = ()> + use<> {
        let dropped = self.permit.lock().take().map(|(_, dropped)| dropped);
        async {
            if let Some(dropped) = dropped {
                dropped.await.ok();
            }
        }
    }

    /// Hold the result only for one copy, and never while waiting for the peer.
    pub(super) fn enter(&self) -> Result<Arc<dyn Holder>, Failure> {
        let permit = self.permit.lock().as_ref().map(|(permit, _)| permit.clone());
        let permit = permit.ok_or_else(|| Reason::TransportError.because("the fetch is fenced"))?;
        Ok(Arc::new(Writer { pages: self.stream.loan.enter()?, _permit: permit }))
    }

    /// Where a range of the stream lies in the pool.
    pub(super) fn runs(&self, range: Range<u64>) -> Result<Vec<Run>, Failure> {
        Ok(self.stream.enter(range)?.1)
    }

    /// Says how far a streamed range has got. After the first bytes it takes no shared lock.
    pub fn report(&self, progress: Progress) {
        (self.progress)(progress);
    }
}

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
