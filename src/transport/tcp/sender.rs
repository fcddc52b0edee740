//! The producer's end: answers the fetches that come on one data connection.

use std::{mem, pin::pin, sync::Arc, time::Duration};

use crc32fast::Hasher;
use tokio::{
    io::Interest,
    time::{Instant, timeout, timeout_at},
};

use super::{connection::Connection, framing, patience::holding};
use crate::{
    handoff::Reason,
    layout::Cursor,
    memory::{Frame, Holder, Slot},
    session::{TransferError, producer::Ungranted},
    transport::{
        interface::{DataRequest, Grants, Outgoing, RequestCodec},
        timing::{IDLE_CONNECTION, KEEP_ALIVE},
    },
};

/// Serves fetches of up to `most` bytes. It refuses one by closing the connection, and the session
/// says why.
pub(super) async fn serve(
    mut connection: Connection,
    grants: &dyn Grants,
    codec: RequestCodec,
    most: u64,
    stall: Duration,
) -> Result<(), TransferError> {
    while let Some(request) = connection.next_request(IDLE_CONNECTION).await {
        let request = (codec.decode)(request)?;
        let result = match grant(grants, &request).await {
            Ok(_) if request.fetch.bytes() > most => {
                Err(Reason::TransportError.because("the peer asked for too large a chunk").into())
            }
            Ok(outgoing) => answer(&mut connection, &outgoing, stall).await,
            Err(_) if request.fetch.early.is_some() => {
                let header = framing::header(request.secret, &request.fetch);
                connection.write(&framing::declined(header)).await
            }
            Err(_) => break,
        };
        match result {
            Ok(()) => {}
            Err(TransferError::Fatal(failure)) => {
                grants.fail(request.secret, failure);
                break;
            }
            Err(error) => return Err(error),
        }
    }
    // The session's word gets a head start. Otherwise the consumer would hold each refusal against
    // the path, and a source that evicts often would take it down.
    connection.next_request(KEEP_ALIVE).await;
    Ok(())
}

/// An early fetch travels beside its session's opening, and may have overtaken it.
async fn grant(grants: &dyn Grants, request: &DataRequest) -> Result<Outgoing, Ungranted> {
    let until = Instant::now() + KEEP_ALIVE;
    loop {
        let opened = request.fetch.early.map(|_| grants.next_session());
        match (grants.grant(request.secret, request.fetch.clone()), opened) {
            (Err(Ungranted::NoSession), Some(opened)) => {
                timeout_at(until, opened).await.map_err(|_| Ungranted::NoSession)?;
            }
            (result, _) => return result,
        }
    }
}

async fn answer(
    connection: &mut Connection,
    outgoing: &Outgoing,
    stall: Duration,
) -> Result<(), TransferError> {
    let Outgoing { secret, fetch, stream, staging, .. } = outgoing;
    let sample = stream.enter(framing::sample(&fetch.range))?.1;
    let slot = match stream.loan.is_pinned() && framing::works_in_place(&staging.device, &sample) {
        true => None,
        false => Some(Arc::new(take_slot(connection, outgoing, stall).await?)),
    };
    let piece_bytes = framing::piece_bytes(&staging.device, &staging.on_host.send);
    let enter = || match &slot {
        Some(slot) => Ok(slot.clone() as Arc<dyn Holder>),
        None => stream.loan.enter().map(|pages| pages as _),
    };
    // It goes with the first span.
    let mut head = &mut framing::header(*secret, fetch)[..];
    let mut hasher = Hasher::new();
    for span in framing::spans(*secret, fetch, slot.as_ref().map(|_| piece_bytes)) {
        let runs = match &slot {
            None => stream.enter(span.range.clone())?.1,
            Some(slot) => {
                if span.range.start == span.piece.start {
                    outgoing.gather(span.piece.clone(), slot.clone(), false).await?;
                }
                vec![span.within(slot.run(span.piece.end - span.piece.start)?)]
            }
        };
        // Summed first, a segment goes with its checksum in one call, and the kernel finds it cached.
        if fetch.checksum {
            enter()?.memory().hash(&runs, &mut hasher)?;
        }
        let mut tail =
            span.seed.map(|seed| (mem::take(&mut hasher).finalize() ^ seed).to_le_bytes());
        let frame = Frame {
            head: mem::take(&mut head),
            body: Cursor::new(&runs),
            tail: tail.as_mut().map_or(&mut [], |tail| tail),
            body_bytes: span.bytes(),
            has_more: span.range.end < fetch.range.end,
        };
        holding(slot.as_deref(), connection.pump(Interest::WRITABLE, frame, enter, |_| ())).await?;
    }
    Ok(())
}

/// Waiting for a slot is not silence, so the consumer is kept informed.
async fn take_slot(
    connection: &mut Connection,
    outgoing: &Outgoing,
    stall: Duration,
) -> Result<Slot, TransferError> {
    let slots = &outgoing.staging.on_host.send;
    let mut slot = pin!(slots.take(framing::account(outgoing.consumer), stall));
    loop {
        match timeout(KEEP_ALIVE, &mut slot).await {
            Ok(slot) => return slot.map_err(TransferError::Broken),
            Err(_) => {
                let header = framing::header(outgoing.secret, &outgoing.fetch);
                connection.write(&framing::keep_alive(header)).await?;
            }
        }
    }
}
