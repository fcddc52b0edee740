//! The encoding of the peer protocol's messages, each of which begins with a CRC-32 of the rest.
//!
//! The CRC is encoded as a field, so that any protobuf decoder passes over it. It comes first, so
//! that a message whose length has been damaged cannot lose it.

use std::{any::Any, marker::PhantomData};

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::{pb, pb::consumer_message::Message as FromConsumer, version::PEER_VERSION};

/// Field 1000, as a `fixed32`.
const TAG: [u8; 2] = [0xc5, 0x3e];

#[derive(Debug, thiserror::Error)]
pub enum Damaged {
    /// It does not match its CRC, or is not protobuf.
    #[error("a message was damaged on its way")]
    Changed,
    #[error(
        "a message has no CRC: it was damaged on its way, or its sender does not speak version \
         {PEER_VERSION} of the peer protocol and needs an upgrade"
    )]
    NoCrc,
}

pub(super) fn encode(message: &impl Message, out: &mut impl BufMut) {
    let body = message.encode_to_vec();
    out.put_slice(&TAG);
    out.put_u32_le(crc32fast::hash(&body));
    out.put_slice(&body);
}

pub(super) fn decode<M: Message + Default + 'static>(bytes: Bytes) -> Result<M, Damaged> {
    let checked = bytes.strip_prefix(&TAG).and_then(<[u8]>::split_first_chunk);
    match checked {
        Some((crc, body)) if u32::from_le_bytes(*crc) == crc32fast::hash(body) => {
            M::decode(bytes.slice_ref(body)).map_err(|_| Damaged::Changed)
        }
        Some(_) => Err(Damaged::Changed),
        None => {
            M::decode(bytes).ok().filter(|message| is_first_word(message)).ok_or(Damaged::NoCrc)
        }
    }
}

/// Whether a message only asks who answers, or shows its sender to be of another version. These are
/// read without a CRC, so that any two sidecars can refuse each other by name.
fn is_first_word(message: &dyn Any) -> bool {
    let version = match message.downcast_ref() {
        Some(pb::ConsumerMessage { message: Some(FromConsumer::Open(open)), .. }) => {
            open.ticket.as_ref().map(|ticket| ticket.version)
        }
        _ => message.downcast_ref().map(|hello: &pb::HelloReply| hello.version),
    };
    // A version of 0 is what a message that has been cut short decodes to.
    let is_other = version.is_some_and(|version| version != 0 && version != PEER_VERSION);
    is_other || message.is::<pb::HelloRequest>()
}

/// Sends `T` and receives `U`. A damaged message ends its stream with `DATA_LOSS`.
pub struct CheckedCodec<T, U>(PhantomData<fn(T) -> U>);

impl<T, U> Default for CheckedCodec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for CheckedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T: Message, U> Encoder for CheckedCodec<T, U> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, message: T, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        encode(&message, out);
        Ok(())
    }

    fn buffer_settings(&self) -> tonic::codec::BufferSettings {
        small_buffers()
    }
}

impl<T, U: Message + Default + 'static> Decoder for CheckedCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let message = decode(bytes.copy_to_bytes(bytes.remaining()));
        message.map(Some).map_err(|error| Status::data_loss(error.to_string()))
    }

    fn buffer_settings(&self) -> tonic::codec::BufferSettings {
        small_buffers()
    }
}

/// Every session has two buffers at each end, there are thousands of them, and most messages are tiny.
fn small_buffers() -> tonic::codec::BufferSettings {
    tonic::codec::BufferSettings::new(1024, 32 << 10)
}
