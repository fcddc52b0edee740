//! An engine to ask, the question that each of its sidecars gets, and the answer.

use std::sync::Arc;

use serde_json::json;

use super::chain::Chain;
use crate::{
    handoff::{Address, EngineId, Failure, Reason, SidecarId, Ticket, limits},
    layout::Tokens,
};

/// The most sources that one lookup names.
pub const MAX_SOURCES: usize = 8;
/// The most ranks and end points that count in all the holdings of one answer.
pub const MAX_HELD_RANKS: usize = 4 * limits::RANKS;

const OPENING_TOKENS: u32 = 4096;

/// An engine that may share a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// `None` stands for any engine on the one sidecar.
    pub engine: Option<EngineId>,
    /// Each sidecar, with the number of the engine's ranks that it serves.
    pub sidecars: Vec<(Address, u32)>,
}

impl Source {
    /// Reads a source, or a ticket as one. It is as untrusted as a ticket is.
    pub fn parse(json: &[u8]) -> Result<Self, Failure> {
        let bad = |why: &str| {
            Reason::BadTicket.because(format!("a source {why}; make one with kvferry.new_source"))
        };
        let (engine, sidecars) = Ticket::read_engine(json).map_err(|why| bad(&why))?;
        if sidecars.len() > limits::NARROW_TICKET {
            return Err(bad(&format!("names more than {} sidecars", limits::NARROW_TICKET)));
        }
        if engine.is_none() && sidecars.len() > 1 {
            return Err(bad("has several addresses and no \"engine_id\""));
        }
        Ok(Self { engine, sidecars })
    }

    /// Reads as many sources as a lookup asks. A bad one hides no other, and its failure is returned.
    pub fn parse_all(named: &[impl AsRef<[u8]>]) -> (Vec<Self>, Option<Failure>) {
        let mut failure = None;
        let read = named.iter().take(MAX_SOURCES).map(|json| Self::parse(json.as_ref()));
        let sources = read.filter_map(|one| one.map_err(|why| failure = Some(why)).ok()).collect();
        (sources, failure)
    }

    pub fn to_json(&self) -> String {
        let sidecars = self.sidecars.iter();
        let addresses = sidecars.flat_map(|(at, ranks)| (0..*ranks).map(|_| at.as_str()));
        let engine_id = self.engine.as_ref().map(EngineId::as_str);
        let addresses: Vec<_> = addresses.collect();
        json!({"kvferry": {"version": 1, "engine_id": engine_id, "addresses": addresses}})
            .to_string()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.sidecars.iter().map(|(address, _)| address)
    }

    /// Whether it is this engine, or any if none is given, at one of these addresses.
    pub(super) fn overlaps<'a>(
        &self,
        engine: Option<&EngineId>,
        addresses: impl IntoIterator<Item = &'a Address>,
    ) -> bool {
        engine.is_none_or(|engine| self.engine.as_ref() == Some(engine))
            && addresses.into_iter().any(|address| self.addresses().any(|own| own == address))
    }
}

impl From<&Ticket> for Source {
    fn from(ticket: &Ticket) -> Self {
        Self { engine: Some(ticket.key.engine.clone()), sidecars: ticket.sidecars.clone() }
    }
}

/// Asks one sidecar how much of a prompt it keeps, and how much its engines share.
#[derive(Clone, Debug)]
pub struct Query {
    pub engines: Engines,
    pub chain: Arc<Chain>,
    /// Whether the asker needs an end point, of which the prompt's beginning says nothing.
    pub needs_end: bool,
}

impl Query {
    /// The same about the beginning alone, if the prompt is long and the sidecar is asked only on the
    /// chance. Most of a fleet has none of a prompt, and need not be sent all its keys.
    pub(super) fn opening(&self) -> Option<Self> {
        let is_worth_it = matches!(self.engines, Engines::AllBut(None))
            && !self.needs_end
            && self.chain.tokens().0 > 2 * OPENING_TOKENS;
        is_worth_it.then(|| Self {
            chain: Arc::new(self.chain.first(Tokens(OPENING_TOKENS))),
            ..self.clone()
        })
    }
}

/// The engines that a query is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Engines {
    Named(Vec<EngineId>),
    /// The exception is the asker, on its own sidecar. Elsewhere its id may be another engine's too.
    AllBut(Option<EngineId>),
}

impl Engines {
    pub fn include(&self, engine: &EngineId) -> bool {
        match self {
            Self::Named(named) => named.contains(engine),
            Self::AllBut(asker) => asker.as_ref() != Some(engine),
        }
    }
}

/// One sidecar's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub sidecar: SidecarId,
    pub holdings: Vec<Holding>,
}

impl Match {
    /// Whether this answer to an opening leaves room for a longer one. A holding is rounded down to
    /// whole cells, so it need not reach the opening's end.
    pub(super) fn may_go_on(&self) -> bool {
        self.holdings.iter().any(|holding| holding.tokens.0 >= OPENING_TOKENS / 2)
    }
}

/// How much of a prompt some of an engine's ranks have on one sidecar. For kept blocks, the engine is
/// their holder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub engine: EngineId,
    pub num_ranks: u32,
    pub ranks: Vec<u32>,
    pub tokens: Tokens,
    /// If there are any, a prefix can end only at one of these. The furthest is first, and is `tokens`.
    pub ends: Vec<Tokens>,
}

impl Holding {
    pub(super) fn has(&self, tokens: Tokens) -> bool {
        tokens <= self.tokens && (self.ends.is_empty() || self.ends.contains(&tokens))
    }
}
