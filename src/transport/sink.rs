//! One attempt's right to write to a load's pages.

use std::{ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    handoff::{Failure, Reason},
    layout::Run,
    memory::{Holder, Memory, Pages, Stream},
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
