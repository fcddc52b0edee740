//! One data connection, from either end. Any error leaves it unusable: drop it.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use rustix::net::SendFlags;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, Interest},
    net::TcpStream,
};

use super::{
    patience::{broken, while_draining, within},
    sealed,
};
use crate::{
    handoff::{Address, Failure, Reason, SidecarId},
    layout::{Cursor, Run},
    memory::{Device, Holder, SlotPool, Stream},
    transport::{
        Sink, gather, scatter,
        tls::{self, Link, Tls},
    },
};

/// What a data connection begins with. gRPC's connections begin otherwise.
pub const MAGIC: &[u8; 8] = b"KVFERRY1";
const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// Below this, the kernel's cost for each stretch is more than that of packing them first.
const SHORTEST_IN_PLACE: u64 = 1024;
/// Packed host bytes are sent while they are still in the core's own cache.
const HOST_PIECE_BYTES: u64 = 256 << 10;

/// One end's means of packing pages that a socket cannot use in place.
#[derive(Clone)]
pub struct Side {
    /// The pool's.
    pub device: Device,
    /// In host memory.
    pub slots: Arc<SlotPool>,
    pub peer: SidecarId,
}

impl Side {
    fn works_in_place(&self, runs: &[Run]) -> bool {
        let bytes: u64 = runs.iter().map(Run::total).sum();
        let stretches: u64 = runs.iter().map(|run| run.count).sum();
        self.device == Device::Host && (stretches <= 64 || bytes / stretches >= SHORTEST_IN_PLACE)
    }

    fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let most = if self.device == Device::Host { HOST_PIECE_BYTES } else { u64::MAX };
        let (size, end) = (self.slots.slot_bytes().min(most), range.end);
        range.step_by(size as usize).map(move |start| start..end.min(start + size))
    }
}

pub struct Connection {
    socket: Link,
    stall: Duration,
}

impl Connection {
    /// The consumer's end. TLS starts after the magic, so that the port can tell connections apart.
    pub async fn dialled(
        mut socket: TcpStream,
        tls: Option<&Tls>,
        address: &Address,
        stall: Duration,
    ) -> Result<Self, Failure> {
        within(stall, socket.write_all(MAGIC)).await?;
        Ok(Self { socket: tls::connect(tls, socket, address, stall).await?, stall })
    }

    /// The producer's end.
    pub async fn accepted(
        mut socket: TcpStream,
        tls: Option<&Tls>,
        stall: Duration,
    ) -> Result<Self, Failure> {
        expect(&mut socket, MAGIC, stall).await?;
        Ok(Self { socket: tls::accept(tls, socket, stall).await?, stall })
    }

    pub(super) async fn ask(&mut self, request: &[u8], answer: &[u8]) -> Result<(), Failure> {
        let framed = [&(request.len() as u32).to_le_bytes(), request].concat();
        within(self.stall, self.socket.write_all(&framed)).await?;
        within(self.stall, self.socket.flush()).await?;
        expect(&mut self.socket, answer, self.stall).await
    }

    /// The next request, or `None` if the connection closes or stays idle for `idle`.
    pub async fn next_request(&mut self, idle: Duration) -> Option<Bytes> {
        let length = within(idle, self.socket.read_u32_le()).await.ok()?;
        let mut request = vec![0; (length <= MAX_REQUEST_BYTES).then_some(length)? as usize];
        within(self.stall, self.socket.read_exact(&mut request)).await.ok()?;
        Some(request.into())
    }

    /// Answers a request with `header` and a range of a stream.
    pub async fn send(
        &mut self,
        mut header: &[u8],
        range: Range<u64>,
        stream: &Stream,
        side: &Side,
    ) -> Result<(), Failure> {
        let (_, runs) = stream.enter(range.clone())?;
        while !header.is_empty() {
            let Link::Left(socket) = &self.socket else {
                within(self.stall, self.socket.write_all(header)).await?;
                break;
            };
            let flags = SendFlags::MORE | SendFlags::NOSIGNAL;
            let send = || Ok(rustix::net::send(socket, header, flags)?);
            header =
                &header[within(self.stall, socket.async_io(Interest::WRITABLE, send)).await?..];
        }
        if side.works_in_place(&runs) {
            let enter = || stream.loan.enter().map(|pages| pages as _);
            return self.pump(Interest::WRITABLE, &runs, enter, |_| ()).await;
        }
        let slot = Arc::new(side.slots.take(side.peer, self.stall).await?);
        for piece in side.pieces(range) {
            let packed = [slot.run(piece.end - piece.start)?];
            gather(stream, piece, slot.clone()).await?;
            self.pump(Interest::WRITABLE, &packed, || Ok(slot.clone()), |_| ()).await?;
        }
        Ok(())
    }

    pub(super) async fn receive(
        &mut self,
        range: Range<u64>,
        sink: &Sink,
        side: &Side,
    ) -> Result<(), Failure> {
        let (_, runs) = sink.stream.enter(range.clone())?;
        if side.works_in_place(&runs) {
            let enter = || sink.stream.loan.enter().map(|pages| pages as _);
            let landed = |bytes| (sink.landed)(range.start..range.start + bytes);
            return self.pump(Interest::READABLE, &runs, enter, landed).await;
        }
        let slot = Arc::new(side.slots.take(side.peer, self.stall).await?);
        for piece in side.pieces(range) {
            let packed = [slot.run(piece.end - piece.start)?];
            self.pump(Interest::READABLE, &packed, || Ok(slot.clone()), |_| ()).await?;
            scatter(slot.clone(), piece, sink).await?;
        }
        Ok(())
    }

    /// Sends or receives runs, entering their memory anew for each call into the kernel.
    async fn pump(
        &mut self,
        direction: Interest,
        runs: &[Run],
        enter: impl Fn() -> Result<Arc<dyn Holder>, Failure>,
        progress: impl Fn(u64),
    ) -> Result<(), Failure> {
        let socket = match &mut self.socket {
            Link::Left(socket) => &*socket,
            Link::Right(tls) => {
                return sealed::pump(tls, self.stall, direction, runs, enter, progress).await;
            }
        };
        let (mut cursor, mut total) = (Cursor::new(runs), 0);
        while cursor.peek().is_some() {
            let call = || {
                let holder = enter().map_err(io::Error::other)?;
                match direction.is_writable() {
                    true => holder.memory().send(socket.as_fd(), cursor),
                    false => holder.memory().receive(socket.as_fd(), cursor),
                }
            };
            let call = socket.async_io(direction, call);
            let bytes = match direction.is_writable() {
                true => while_draining(self.stall, socket.as_raw_fd(), call).await?,
                false => within(self.stall, call).await?,
            };
            if bytes == 0 {
                return Err(broken(io::ErrorKind::UnexpectedEof.into()));
            }
            cursor.advance(bytes);
            total += bytes;
            progress(total);
        }
        Ok(())
    }
}

async fn expect(
    socket: &mut (impl AsyncRead + Unpin),
    wanted: &[u8],
    stall: Duration,
) -> Result<(), Failure> {
    let mut got = vec![0; wanted.len()];
    within(stall, socket.read_exact(&mut got)).await?;
    match got == wanted {
        true => Ok(()),
        false => Err(Reason::TransportError.because("something else answered the data connection")),
    }
}
