//! What sidecars say to each other about who keeps a prefix.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    shard::{Place, Shard},
    worth::{Stamp, Standing, Worth},
};
use crate::{
    handoff::{Address, EngineId, IdentityId},
    reuse::Chain,
};

/// The prefixes of one bequest. Their keys together are at most those of one chain.
pub const MAX_PREFIXES: usize = 64;

/// A prefix that its sender keeps.
#[derive(Clone, Debug)]
pub struct Offered {
    pub chain: Arc<Chain>,
    /// Since it was last used. The two sidecars' clocks need not agree.
    pub age: Duration,
    pub is_spare: bool,
}

impl Offered {
    pub fn worth(&self, now: Stamp) -> Worth {
        let standing = if self.is_spare { Standing::Spare } else { Standing::Sole };
        Worth { standing, used: now.before(self.age) }
    }
}

/// A draining sidecar asks a peer to fetch one shard of some prefixes, and to keep them.
pub struct Bequest {
    pub from: Address,
    pub shard: Arc<Shard>,
    /// There is at least one, and the prefixes are fetched from the first's holder.
    pub places: Vec<Place>,
    pub prefixes: Vec<Offered>,
    /// Whether older prefixes make way for them, even those that nobody else keeps.
    pub displaces: bool,
}

impl fmt::Debug for Bequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bequest({} prefixes)", self.prefixes.len())
    }
}

/// A sidecar tells the one from which its engine has had a prefix that it now keeps that too.
#[derive(Debug)]
pub struct Settlement {
    pub identity: IdentityId,
    pub chain: Arc<Chain>,
    /// Since the sender's engine got it. What has been used since then is not let go.
    pub age: Duration,
    /// Set after a handoff, when either end may be the one that keeps it.
    pub contest: Option<Contest>,
}

#[derive(Debug)]
pub struct Contest {
    /// These two say where the receiver fetches what it lacks of the prefix.
    pub from: Address,
    pub holder: EngineId,
    /// The engine that handed it off.
    pub producer: EngineId,
    /// The sender's, as in [`super::Store::horizon`].
    pub horizon: Option<Duration>,
}

impl Contest {
    /// The end that would keep it for longer does. A tie goes to the sender, which has all of it.
    pub fn is_won_by(&self, horizon: Option<Duration>) -> bool {
        self.horizon.is_some_and(|theirs| horizon.is_none_or(|ours| ours > theirs))
    }
}

/// The answer to a bequest or a settlement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    /// How many of the first prefixes the receiver now keeps whole.
    pub prefixes: u32,
    /// What it has fetched for that.
    pub blocks: u64,
    pub stop: Stop,
}

/// Why it has taken no more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stop {
    /// It has them all, or the call's time is up.
    Done,
    NoRoom,
    /// It has no cache, it drains, it has been cleared since, or it cannot fetch from the sender.
    #[default]
    Refused,
}
