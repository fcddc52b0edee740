//! How long a data connection is waited for.

use std::{future::Future, io, os::fd::RawFd, pin::pin, time::Duration};

use tokio::time::{Instant, timeout};

use crate::{
    handoff::{Failure, Reason},
    memory::Slot,
    session::TransferError,
    transport::timing,
};

pub(super) async fn within<T>(
    limit: Duration,
    io: impl Future<Output = io::Result<T>>,
) -> Result<T, TransferError> {
    timeout(limit, io).await.map_err(|_| stalled(limit))?.map_err(broken)
}

/// Waits for the peer. If the fetch has a slot, it fails when that is reclaimed.
pub(super) async fn holding<T>(
    slot: Option<&Slot>,
    io: impl Future<Output = Result<T, TransferError>>,
) -> Result<T, TransferError> {
    let io = pin!(io);
    match slot {
        Some(slot) => slot.wait_for_peer(io).await.map_err(TransferError::Broken)?,
        None => io.await,
    }
}

/// Waits for a write to `socket`, for as long as the peer takes some bytes within each `stall`.
///
/// The kernel wakes a writer only once much of its buffer is free, which on a slow or shared link
/// can take longer than `stall`.
pub(super) async fn while_draining<T>(
    stall: Duration,
    socket: RawFd,
    write: impl Future<Output = io::Result<T>>,
) -> Result<T, TransferError> {
    let mut write = pin!(write);
    let mut seen: Option<(libc::c_int, Instant)> = None;
    loop {
        if let Ok(result) = timeout(timing::drain_check(stall), &mut write).await {
            return result.map_err(broken);
        }
        let queued = unacknowledged(socket);
        match seen {
            Some((before, since)) if before == queued && since.elapsed() >= stall => {
                return Err(stalled(stall));
            }
            Some((before, _)) if before == queued => {}
            _ => seen = Some((queued, Instant::now())),
        }
    }
}

/// Always zero where the kernel does not say.
fn unacknowledged(socket: RawFd) -> libc::c_int {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and changes nothing else.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) };
    bytes
}

fn stalled(limit: Duration) -> TransferError {
    let why = format!("the data connection was silent for {limit:?}");
    TransferError::Broken(Reason::Stalled.because(why))
}

/// An error that wraps a [`Failure`] came from the pages, and not from the connection.
pub(super) fn broken(error: io::Error) -> TransferError {
    match error.downcast::<Failure>() {
        Ok(failure) => TransferError::Fatal(failure),
        Err(error) => TransferError::Broken(
            Reason::PeerLost.because(format!("the data connection broke: {error}")),
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Read, os::fd::AsRawFd, os::unix::net};

    use tokio::{io::AsyncWriteExt, net::UnixStream, time::sleep};

    use super::*;

    const STALL: Duration = Duration::from_millis(40);
    const MESSAGE: [u8; 1024] = [0; 1024];

    /// How long a write to a full socket lasts, if the peer takes a message every `STALL / 2`.
    async fn write_behind(messages_taken: usize) -> (Result<(), TransferError>, Duration) {
        let (ours, mut theirs) = net::UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut ours = UnixStream::from_std(ours).unwrap();
        ours.writable().await.unwrap();
        while ours.try_write(&MESSAGE).is_ok() {}
        let peer = async {
            for _ in 0..messages_taken {
                sleep(STALL / 2).await;
                theirs.read_exact(&mut { MESSAGE }).unwrap();
            }
            std::future::pending().await
        };
        let start = Instant::now();
        let write = while_draining(STALL, ours.as_raw_fd(), ours.write_all(&MESSAGE));
        // The peer goes first, so that a pause of this process is not its silence.
        (
            tokio::select! { biased; never = peer => never, result = write => result },
            start.elapsed(),
        )
    }

    #[tokio::test]
    async fn a_write_waits_for_a_peer_that_is_slow() {
        let (result, took) = write_behind(usize::MAX).await;
        assert!(result.is_ok() && took > 2 * STALL, "{result:?} after {took:?}");
    }

    #[tokio::test]
    async fn a_write_stalls_once_the_peer_has_stopped() {
        let (result, took) = write_behind(4).await;
        assert!(matches!(result, Err(TransferError::Broken(why)) if why.reason == Reason::Stalled));
        assert!(took >= 3 * STALL, "{took:?}");
    }
}
