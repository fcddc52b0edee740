//! Runs of memory over TLS.
//!
//! They pass through a buffer of our own, so pages are held only for a copy and never while the
//! cipher or the peer is waited for.

use std::{os::fd::AsRawFd, sync::Arc, time::Duration};

use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

use super::patience::{while_draining, within};
use crate::{
    handoff::Failure,
    layout::{Cursor, Run},
    memory::Holder,
    transport::tls::Sealed,
};

/// Four TLS records, which is what rustls queues for one write.
const PIECE_BYTES: u64 = 64 << 10;

pub(super) async fn pump(
    stream: &mut Sealed,
    stall: Duration,
    direction: Interest,
    runs: &[Run],
    enter: impl Fn() -> Result<Arc<dyn Holder>, Failure>,
    progress: impl Fn(u64),
) -> Result<(), Failure> {
    let (all, mut done) = (runs.iter().map(Run::total).sum::<u64>(), 0);
    let (mut cursor, mut buffer) = (Cursor::new(runs), vec![0; all.min(PIECE_BYTES) as usize]);
    let socket = stream.get_ref().0.get_ref().as_raw_fd();
    while done < all {
        let piece = &mut buffer[..(all - done).min(PIECE_BYTES) as usize];
        if direction.is_writable() {
            enter()?.memory().pack(&mut cursor, piece)?;
            while_draining(stall, socket, stream.write_all(piece)).await?;
        } else {
            within(stall, stream.read_exact(piece)).await?;
            enter()?.memory().unpack(&mut cursor, piece)?;
        }
        done += piece.len() as u64;
        progress(done);
    }
    while_draining(stall, socket, stream.flush()).await
}
