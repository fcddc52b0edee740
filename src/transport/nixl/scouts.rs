//! Finds out whether a libfabric peer answers, before the agent that reads is asked to greet it.
//!
//! The plugin sends its greeting inside `loadRemoteMD`, retrying for as long as the provider says "try
//! again", and waits a minute for the answer inside `makeConnection` or the first post. Both hold the
//! agent's lock, and nothing tells whether the answer has come. So the wait is left to a *scout*: an
//! agent with no memory, on a thread of its own. It greets the peer's scout, which has the same NICs,
//! and so uses up none of the numbers that the peer's reading agent has for its peers.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Instant,
};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot, watch},
    time::sleep,
};

use super::{
    backend::{Backend, Setup},
    driver::{MAX_LIBFABRIC_PEERS, NixlFailure},
    library::Library,
};
use crate::transport::{
    descriptors,
    timing::{REST_AFTER_NO_ANSWER, SCOUT_WAIT},
    unavailable::Unavailable,
};

/// The scouts that a device starts while its first is held up. Each pins 32 MiB for each NIC, for
/// the time of one greeting.
const MAX_SPARES: usize = 8;

#[derive(Clone)]
enum Verdict {
    Answered,
    Unanswered(Instant),
    /// No scout could be started, which says nothing of the peer.
    Untried(Unavailable),
}

pub(super) struct Scouts {
    library: Library,
    name: String,
    /// It lives for good, because peers greet it. NIXL's own thread answers them.
    first: Arc<tokio::sync::Mutex<Backend>>,
    metadata: Vec<u8>,
    spares: Arc<Semaphore>,
    spares_started: AtomicU64,
    /// By the metadata of the peer's scout. A greeting goes on when those who wait for it give up.
    verdicts: Mutex<HashMap<Bytes, watch::Receiver<Option<Verdict>>>>,
}

impl Scouts {
    /// Starts the first scout of the agent that has this name. Blocks meanwhile.
    pub fn start(library: &Library, agent: &str) -> Result<Self, Unavailable> {
        let name = format!("{agent}-scout");
        let first = start(library, name.clone())?;
        Ok(Self {
            library: library.clone(),
            name,
            metadata: first.metadata()?,
            first: Arc::new(first.into()),
            spares: Arc::new(Semaphore::new(MAX_SPARES)),
            spares_started: AtomicU64::new(0),
            verdicts: Mutex::default(),
        })
    }

    /// Puts the scout's metadata before the agent's, as [`Self::try_peer`] expects it.
    pub fn introduce(&self, agent: &[u8]) -> Vec<u8> {
        [&(self.metadata.len() as u32).to_le_bytes(), &self.metadata[..], agent].concat()
    }

    /// Returns the metadata of the peer's agent, once its scout has answered.
    pub async fn try_peer(self: &Arc<Self>, mut metadata: Bytes) -> Result<Bytes, NixlFailure> {
        let length = metadata.try_get_u32_le().ok().map(|length| length as usize);
        let length = length.filter(|length| *length <= metadata.len());
        let mut verdict = self.verdict(metadata.split_to(length.ok_or(NixlFailure::NoScout)?))?;
        match verdict.wait_for(Option::is_some).await.ok().and_then(|verdict| verdict.clone()) {
            Some(Verdict::Answered) => Ok(metadata),
            Some(Verdict::Unanswered(_)) => Err(NixlFailure::NoAnswer),
            Some(Verdict::Untried(why)) => Err(why.into()),
            None => Err(NixlFailure::ThreadDied),
        }
    }

    /// What is known of a peer, or will be when a greeting has ended.
    fn verdict(
        self: &Arc<Self>,
        peer: Bytes,
    ) -> Result<watch::Receiver<Option<Verdict>>, NixlFailure> {
        let mut verdicts = self.verdicts.lock();
        let stands = |verdict: &Option<Verdict>| match verdict {
            None | Some(Verdict::Answered) => true,
            Some(Verdict::Unanswered(when)) => when.elapsed() < REST_AFTER_NO_ANSWER,
            Some(Verdict::Untried(_)) => false,
        };
        match verdicts.get(&peer) {
            Some(known) if stands(&known.borrow()) => return Ok(known.clone()),
            None if verdicts.len() >= MAX_LIBFABRIC_PEERS => return Err(NixlFailure::TooManyPeers),
            _ => descriptors::promise(descriptors::FOR_A_PEER)?,
        }
        let (report, verdict) = watch::channel(None);
        verdicts.insert(peer.clone(), verdict.clone());
        let scouts = self.clone();
        tokio::spawn(async move {
            report.send_replace(Some(match scouts.greet(peer).await {
                Ok(true) => Verdict::Answered,
                Ok(false) => Verdict::Unanswered(Instant::now()),
                Err(why) => Verdict::Untried(why),
            }))
        });
        Ok(verdict)
    }

    /// Returns whether the peer has answered.
    async fn greet(&self, peer: Bytes) -> Result<bool, Unavailable> {
        let (reply, answered) = oneshot::channel();
        let spare = async {
            sleep(SCOUT_WAIT).await;
            self.spares.clone().acquire_owned().await
        };
        let greet: Box<dyn FnOnce() + Send> = tokio::select! {
            biased;
            first = self.first.clone().lock_owned() => {
                Box::new(move || drop(reply.send(Ok(first.greet(&peer).is_ok()))))
            }
            room = spare => {
                let number = self.spares_started.fetch_add(1, Ordering::Relaxed);
                let (library, name) = (self.library.clone(), format!("{}-{number}", self.name));
                Box::new(move || {
                    let spare = start(&library, name);
                    let answered = spare.as_ref().map(|spare| spare.greet(&peer).is_ok());
                    reply.send(answered.map_err(Clone::clone)).ok();
                    drop((spare, room));
                })
            }
        };
        let thread = thread::Builder::new().name("nixl-scout".into()).spawn(greet);
        thread.map_err(Unavailable::call("start a thread"))?;
        answered.await.map_err(Unavailable::call("greet a peer"))?
    }
}

fn start(library: &Library, name: String) -> Result<Backend, Unavailable> {
    Ok(Backend::start(library, &Setup { name, workers: 1, ..Setup::default() })?.0)
}
