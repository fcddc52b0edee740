//! The steps of one fetch at each end, with a trait for each method.
//!
//! A transport implements only the steps that its method has. This is the one place where a step
//! that a machine has asked for meets them.

use std::{fmt::Debug, future::pending, sync::Arc};

use futures_util::future::BoxFuture;

use crate::{
    handoff::{Failure, Reason, SlotId},
    session::{Output, ReceiveStep, SendStep, SlotTable, TransferError},
};

/// A step in progress. Dropping it is safe at any moment: what it still has in flight lands in a
/// quarantined slot or a closed socket, or holds the pages until it is over.
pub type Step<T = ()> = BoxFuture<'static, Result<T, TransferError>>;

/// The wait between two steps, in which a fetch holds its slot until the peer answers. It resolves if
/// that slot is reclaimed, and the fetch must then fail.
pub type Reclaimed = BoxFuture<'static, Failure>;

/// A slot of the producer's that holds a range.
pub struct Gathered {
    pub slot: SlotId,
    pub checksum: u32,
}

/// The consumer's end of a copy or a stream.
pub trait WholeReceiver: Send + Sync {
    fn receive(self: Arc<Self>) -> Step;
}

pub trait PullReceiver: Send + Sync {
    fn reserve(self: Arc<Self>) -> Step<SlotId>;

    fn read(self: Arc<Self>, theirs: SlotId) -> Step;

    fn scatter(self: Arc<Self>, checksum: u32) -> Step;

    fn reclaimed(&self) -> Reclaimed;
}

pub trait PushReceiver: Send + Sync {
    /// Returns the slot with the inbox that it belongs to.
    fn reserve(self: Arc<Self>) -> Step<(SlotId, SlotTable)>;

    fn scatter(self: Arc<Self>, checksum: u32) -> Step;

    fn reclaimed(&self) -> Reclaimed;

    /// No further step will be run, so the slot is to go back, or into quarantine.
    fn abandon(&self);

    /// The producer will not write to the slot again.
    fn settle(&self);
}

/// It lends its slot for as long as it lives.
pub trait PullSender: Send + Sync {
    fn gather(self: Arc<Self>) -> Step<Gathered>;

    fn reclaimed(&self) -> Reclaimed;
}

pub trait PushSender: Send + Sync {
    /// Returns whether the consumer has vouched for these connections before.
    fn connect(self: Arc<Self>) -> Step<bool>;

    /// It runs only once the consumer has vouched.
    fn gather(self: Arc<Self>) -> Step<Gathered>;

    fn write(self: Arc<Self>) -> Step;
}

/// The consumer's end of one fetch. It owns its slot, if it has one.
#[derive(Clone)]
pub enum Receiver {
    Whole(Arc<dyn WholeReceiver>),
    Pull(Arc<dyn PullReceiver>),
    Push(Arc<dyn PushReceiver>),
}

impl Receiver {
    pub async fn run(self, step: ReceiveStep) -> Result<Output, TransferError> {
        let done = match (self, step) {
            (Self::Pull(pull), ReceiveStep::Reserve) => {
                return Ok(Output::Reserved { slot: pull.reserve().await?, inbox: None });
            }
            (Self::Push(push), ReceiveStep::Reserve) => {
                let (slot, inbox) = push.reserve().await?;
                return Ok(Output::Reserved { slot, inbox: Some(inbox) });
            }
            (Self::Whole(whole), ReceiveStep::Receive) => whole.receive(),
            (Self::Pull(pull), ReceiveStep::Read(theirs)) => pull.read(theirs),
            (Self::Pull(pull), ReceiveStep::Scatter { checksum }) => pull.scatter(checksum),
            (Self::Push(push), ReceiveStep::Scatter { checksum }) => push.scatter(checksum),
            _ => return Err(wrong_method(step)),
        };
        done.await.map(|()| Output::Done)
    }

    /// Await this from the end of each step until the next, and report its error as a step's.
    pub fn reclaimed(&self) -> impl Future<Output = TransferError> + use<> {
        broken_by(match self {
            Self::Whole(_) => None,
            Self::Pull(pull) => Some(pull.reclaimed()),
            Self::Push(push) => Some(push.reclaimed()),
        })
    }

    /// Only a push needs this and [`Self::settle`], since only there does the peer write to our slot.
    pub fn abandon(&self) {
        if let Self::Push(push) = self {
            push.abandon();
        }
    }

    pub fn settle(&self) {
        if let Self::Push(push) = self {
            push.settle();
        }
    }
}

/// The producer's end of one fetch that passes through a slot, which it owns.
#[derive(Clone)]
pub enum Sender {
    Pull(Arc<dyn PullSender>),
    Push(Arc<dyn PushSender>),
}

impl Sender {
    pub async fn run(self, step: SendStep) -> Result<Output, TransferError> {
        let gathered = |Gathered { slot, checksum }| Output::Gathered { slot, checksum };
        match (self, step) {
            (Self::Pull(pull), SendStep::Gather) => pull.gather().await.map(gathered),
            (Self::Pull(_), SendStep::Connect | SendStep::Write) => Err(wrong_method(step)),
            (Self::Push(push), SendStep::Connect) => {
                Ok(Output::Connected { vouched: push.connect().await? })
            }
            (Self::Push(push), SendStep::Gather) => push.gather().await.map(gathered),
            (Self::Push(push), SendStep::Write) => push.write().await.map(|()| Output::Done),
        }
    }

    /// As [`Receiver::reclaimed`]. A push that has its slot goes straight on to its write.
    pub fn reclaimed(&self) -> impl Future<Output = TransferError> + use<> {
        broken_by(match self {
            Self::Pull(pull) => Some(pull.reclaimed()),
            Self::Push(_) => None,
        })
    }
}

async fn broken_by(reclaimed: Option<Reclaimed>) -> TransferError {
    match reclaimed {
        Some(reclaimed) => TransferError::Broken(reclaimed.await),
        None => pending().await,
    }
}

fn wrong_method(step: impl Debug) -> TransferError {
    let why = format!("a path's method has no step {step:?}, which is a bug; report the log");
    Reason::TransportError.because(why).into()
}
