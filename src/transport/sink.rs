//! One attempt's right to write to a load's pages, and the copies between pages and slots.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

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

    /// Copies a slot into a range of the stream.
    pub(super) async fn scatter(&self, slot: Arc<Slot>, range: Range<u64>) -> Result<(), Failure> {
        let packed = slot.run(range.end - range.start)?;
        let runs = self.runs(range)?;
        memory::copy(slot, self.enter()?, zip(&[packed], &runs)).await
    }

    /// The same, if the slot's bytes have this CRC-32. Returns whether they have.
    pub(super) async fn check_and_scatter(
        &self,
        slot: Arc<Slot>,
        range: Range<u64>,
        crc: u32,
    ) -> Result<bool, Failure> {
        let packed = slot.run(range.end - range.start)?;
        let moves = zip(&[packed], &self.runs(range)?);
        memory::check_and_copy(slot, self.enter()?, moves, (packed, crc)).await
    }
}

/// Copies a range of a stream into a slot. After a failure the slot's bytes must go nowhere.
pub(super) async fn gather(
    stream: &Stream,
    range: Range<u64>,
    slot: Arc<Slot>,
) -> Result<(), Failure> {
    let packed = slot.run(range.end.saturating_sub(range.start))?;
    let (pages, runs) = stream.enter(range.clone())?;
    memory::copy(pages.clone(), slot, zip(&runs, &[packed])).await?;
    pages.vouch(&stream.plan, &range)
}

/// The same, and the CRC-32 of the slot's bytes.
pub(super) async fn gather_and_sum(
    stream: &Stream,
    range: Range<u64>,
    slot: Arc<Slot>,
) -> Result<u32, Failure> {
    let packed = slot.run(range.end.saturating_sub(range.start))?;
    let (pages, runs) = stream.enter(range.clone())?;
    let crc = memory::copy_and_sum(pages.clone(), slot, zip(&runs, &[packed]), packed).await?;
    pages.vouch(&stream.plan, &range).map(|()| crc)
}
