//! The consumer's end: the kept connections to one address, and a fetch on one of them.

use std::{mem, sync::Arc};

use crc32fast::Hasher;
use parking_lot::Mutex;
use tokio::io::Interest;

use super::{
    connection::Connection,
    framing::{self, Header, MAGIC, URGENT_MAGIC},
    patience::holding,
    spares::Spares,
};
use crate::{
    handoff::{Address, Reason, SidecarId},
    layout::Cursor,
    memory::{Frame, Holder, Slot},
    session::{PathTraits, Progress, TransferError},
    transport::{
        dial::Dialler,
        interface::{DataRequest, Endpoint, Incoming, RequestCodec},
        steps::{Receiver, Step, WholeReceiver},
        threads::DataThreads,
    },
};

pub(super) struct Connections {
    pub dialler: Dialler,
    pub sidecar: SidecarId,
    pub address: Address,
    pub codec: RequestCodec,
    pub traits: PathTraits,
    pub spares: Arc<Spares>,
    /// For bulk fetches and for urgent ones, which have threads and socket buffers apart. There are
    /// never more connections than fetches have run at once.
    pub idle: [Mutex<Vec<Connection>>; 2],
}

impl Connections {
    /// Makes the first connection of each kind. If that fails, the first fetch says why.
    pub async fn dial_ahead(&self, threads: &DataThreads) {
        let (dialler, address) = (self.dialler.clone(), self.address.clone());
        let bulk =
            threads.run(async move { Connection::dial(&dialler, &address, None, MAGIC).await });
        let urgent = async {
            let spare = self.spares.take(&self.address).await;
            Connection::dial(&self.dialler, &self.address, spare, URGENT_MAGIC).await
        };
        let (bulk, urgent) = tokio::join!(bulk, urgent);
        self.idle(false).lock().extend(bulk);
        self.idle(true).lock().extend(urgent);
    }

    fn idle(&self, is_urgent: bool) -> &Mutex<Vec<Connection>> {
        &self.idle[usize::from(is_urgent)]
    }

    /// Sends a request, and returns the connection with the first thing that is said on it.
    async fn ask(
        &self,
        request: &[u8],
        incoming: &Incoming,
    ) -> Result<(Connection, Header), TransferError> {
        let ask = async |mut connection: Connection| {
            connection.ask(request).await?;
            let header = connection.read_header().await?;
            Ok((connection, header))
        };
        let magic = if incoming.is_urgent { URGENT_MAGIC } else { MAGIC };
        let dial = |spare| Connection::dial(&self.dialler, &self.address, spare, magic);
        let mut kept = self.idle(incoming.is_urgent).lock().pop();
        if kept.is_none()
            && let Some(spare) = self.spares.take(&self.address).await
        {
            kept = dial(Some(spare)).await.ok();
        }
        if let Some(connection) = kept {
            match ask(connection).await {
                Ok(answered) => return Ok(answered),
                // It may have been closed while it was idle, and then so have the others.
                Err(_) => self.refresh(),
            }
        }
        ask(dial(None).await?).await
    }
}

impl Endpoint for Connections {
    fn traits(&self) -> PathTraits {
        self.traits.clone()
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Whole(Arc::new(Download { connections: self, incoming }))
    }

    fn refresh(&self) {
        self.idle.iter().for_each(|idle| idle.lock().clear());
    }
}

struct Download {
    connections: Arc<Connections>,
    incoming: Incoming,
}

impl WholeReceiver for Download {
    fn receive(self: Arc<Self>) -> Step {
        Box::pin(async move { self.fetch().await })
    }
}

impl Download {
    async fn fetch(&self) -> Result<(), TransferError> {
        let Incoming { secret, fetch, is_urgent, sink, .. } = &self.incoming;
        // The slot is taken before asking, so that a sender, which may be holding a slot of its own,
        // is never kept waiting for it.
        let slot = self.take_slot().await?;
        let request = DataRequest { secret: *secret, fetch: fetch.clone() };
        let request = (self.connections.codec.encode)(&request);
        sink.report(Progress::default());
        let asked = self.connections.ask(&request, &self.incoming);
        let (mut connection, mut heard) = holding(slot.as_deref(), asked).await?;
        let header = framing::header(*secret, fetch);
        while heard == framing::keep_alive(header) {
            sink.report(Progress::default());
            heard = holding(slot.as_deref(), connection.read_header()).await?;
        }
        if fetch.early.is_some() && heard == framing::declined(header) {
            self.connections.idle(*is_urgent).lock().push(connection);
            return Err(TransferError::Declined);
        }
        if heard != header {
            let stranger = Reason::TransportError.because("something else answered a fetch");
            return Err(match fetch.checksum {
                true => TransferError::Damaged,
                false => TransferError::Broken(stranger),
            });
        }
        if fetch.early.is_some() {
            // The scheduler must know that the session was accepted before anything is written.
            sink.report(Progress::default());
        }
        self.read_spans(&mut connection, slot).await?;
        self.connections.idle(*is_urgent).lock().push(connection);
        Ok(())
    }

    /// Returns `None` if the pages can be written in place.
    async fn take_slot(&self) -> Result<Option<Arc<Slot>>, TransferError> {
        let Incoming { fetch, sink, staging, .. } = &self.incoming;
        if framing::works_in_place(&staging.device, &sink.runs(framing::sample(&fetch.range))?) {
            return Ok(None);
        }
        let account = framing::account(self.connections.sidecar);
        let slot = staging.on_host.receive.take(account, self.connections.dialler.stall).await;
        Ok(Some(Arc::new(slot.map_err(TransferError::Broken)?)))
    }

    async fn read_spans(
        &self,
        connection: &mut Connection,
        slot: Option<Arc<Slot>>,
    ) -> Result<(), TransferError> {
        let Incoming { secret, fetch, sink, staging, .. } = &self.incoming;
        let piece_bytes = framing::piece_bytes(&staging.device, &staging.on_host.receive);
        let enter = || match &slot {
            Some(slot) => Ok(slot.clone() as Arc<dyn Holder>),
            None => sink.enter(),
        };
        let mut hasher = Hasher::new();
        // Both count from the start of the range. What has landed is the lesser.
        let mut checked = if fetch.checksum { 0 } else { u64::MAX };
        let mut in_pool = if slot.is_some() { 0 } else { u64::MAX };
        for span in framing::spans(*secret, fetch, slot.as_ref().map(|_| piece_bytes)) {
            let end = span.range.end - fetch.range.start;
            let runs = match &slot {
                None => sink.runs(span.range.clone())?,
                Some(slot) => vec![span.within(slot.run(span.piece.end - span.piece.start)?)],
            };
            let mut tail = span.seed.map(|_| [0; 4]);
            let frame = Frame {
                head: &mut [],
                body: Cursor::new(&runs),
                tail: tail.as_mut().map_or(&mut [], |tail| tail),
                body_bytes: span.bytes(),
                has_more: false,
            };
            let report = |received: u64, landed: u64| {
                sink.report(Progress { received, landed: landed.min(received) });
            };
            let landed = checked.min(in_pool);
            // The span's last bytes are reported below, together with their check.
            let progress = |left: u64| {
                if left > 0 {
                    report(end - left, landed);
                }
            };
            let received = connection.pump(Interest::READABLE, frame, enter, progress);
            holding(slot.as_deref(), received).await?;
            if fetch.checksum {
                enter()?.memory().hash(&runs, &mut hasher)?;
            }
            if let Some((seed, tail)) = span.seed.zip(tail) {
                if mem::take(&mut hasher).finalize() ^ seed != u32::from_le_bytes(tail) {
                    return Err(TransferError::Damaged);
                }
                checked = end;
            }
            if let Some(slot) = slot.as_ref().filter(|_| span.range.end == span.piece.end) {
                self.incoming.scatter(slot.clone(), span.piece.clone(), None).await?;
                in_pool = end;
            }
            if span.range.end < fetch.range.end {
                report(end, checked.min(in_pool));
            }
        }
        Ok(())
    }
}
