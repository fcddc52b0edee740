//! One session at the consumer: one load's dealings with one producer sidecar, across its streams.

use std::time::Instant;

use crate::{
    handoff::{Failure, SessionId},
    layout::Tokens,
    session::{
        Envelope, Greeting, Opening, ToConsumer, ToProducer,
        action::{ConnectionId, Context, PeerAction, StreamId},
        channel::{Channel, Gap},
        load::Owner,
    },
};

pub enum Phase {
    Running,
    /// The producer does not know the engine, and a fresh dial is checking that it is the right one.
    Doubting(Failure),
    /// The load has ended. The session stays to deliver that, and to hear how its pushes end.
    Closing,
}

pub struct Session {
    pub id: SessionId,
    pub owner: Owner,
    pub opening: Opening,
    pub phase: Phase,
    pub began: Instant,
    /// When it stalls, or if it is closing, when it is dropped.
    pub deadline: Instant,
    /// Whether the producer has said anything on it.
    pub is_answered: bool,
    pub is_accepted: bool,
    /// The tokens that the producer has said are ready.
    pub ready: Tokens,
    /// Whether its load has been given a roster to plan early fetches for.
    pub has_guessed: bool,
    pub stream: Option<StreamId>,
    /// When its stream was opened or last heard from.
    stream_heard: Instant,
    /// The oldest message that the producer has not acknowledged, and since when it has been that.
    oldest_kept: Option<(u64, Instant)>,
    channel: Channel<ToProducer>,
}

impl Session {
    pub fn new<A>(cx: &Context<A>, owner: Owner, opening: Opening) -> Self {
        Self {
            id: opening.resume.session,
            owner,
            opening,
            phase: Phase::Running,
            began: cx.now,
            deadline: cx.now + cx.config.timeouts.stall,
            is_answered: false,
            is_accepted: false,
            ready: Tokens(0),
            has_guessed: false,
            stream: None,
            stream_heard: cx.now,
            oldest_kept: None,
            channel: Channel::default(),
        }
    }

    /// The same session from its beginning, for another start of the producer.
    pub fn restart(self) -> Self {
        let channel = Channel::default();
        Self {
            phase: Phase::Running,
            is_answered: false,
            has_guessed: false,
            stream: None,
            channel,
            ..self
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running)
    }

    /// How many streams it has had.
    pub fn streams(&self) -> u32 {
        self.opening.resume.stream
    }

    /// Opens a stream, and sends on it all that the producer may have missed.
    pub fn attach(
        &mut self,
        cx: &mut Context,
        connection: ConnectionId,
        greeting: &Greeting,
    ) -> StreamId {
        let stream = StreamId(cx.next_id());
        self.stream = Some(stream);
        self.stream_heard = cx.now;
        self.oldest_kept = None;
        self.opening.resume.stream += 1;
        self.opening.resume.producer = self.is_answered.then_some(greeting.sidecar);
        cx.act(PeerAction::OpenStream(connection, stream));
        self.send_once(cx, Some(ToProducer::Open(Box::new(self.opening.clone()))));
        self.channel.replay().for_each(|envelope| cx.act(PeerAction::Send(stream, envelope)));
        stream
    }

    pub fn receive(
        &mut self,
        cx: &Context,
        envelope: Envelope<ToConsumer>,
    ) -> Result<Option<ToConsumer>, Gap> {
        self.is_answered = true;
        if self.is_running() {
            self.deadline = cx.now + cx.config.timeouts.stall;
        }
        self.stream_heard = cx.now;
        let message = self.channel.receive(envelope);
        let oldest = self.channel.oldest_kept();
        if oldest != self.oldest_kept.map(|(number, _)| number) {
            self.oldest_kept = oldest.map(|number| (number, cx.now));
        }
        message
    }

    /// When its stream counts as dead although the connection may be well: two heartbeats have been
    /// missed, or have left a message unacknowledged. A damaged length swallows all that follows it.
    pub fn stream_deadline(&self, cx: &Context) -> Option<Instant> {
        let since = self.oldest_kept.map_or(self.stream_heard, |(_, since)| since);
        self.stream.filter(|_| self.is_running()).map(|_| since + cx.config.timeouts.stream_silence)
    }

    /// Sends a message that must arrive, now or on a later stream.
    pub fn send(&mut self, cx: &mut Context, message: ToProducer) {
        let envelope = self.channel.send(message);
        if let Some(stream) = self.stream {
            cx.act(PeerAction::Send(stream, envelope));
        }
    }

    /// Sends a message that may be lost, or a bare acknowledgement.
    pub fn send_once(&mut self, cx: &mut Context, message: Option<ToProducer>) {
        if let Some(stream) = self.stream {
            cx.act(PeerAction::Send(stream, self.channel.send_once(message)));
        }
    }

    /// Whether the producer has stopped acknowledging what it is sent.
    pub fn is_ignored(&self) -> bool {
        self.channel.is_full()
    }
}
