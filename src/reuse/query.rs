//! An engine to ask, the question that each of its sidecars gets, and the answer.

use std::sync::Arc;

use serde_json::json;

use super::chain::Chain;
use crate::{
    handoff::{Address, EngineId, Failure, Reason, Ticket, limits},
    layout::Tokens,
};

/// The most sources that one lookup asks.
pub(super) const MAX_SOURCES: usize = 8;

/// An engine that may share a prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// `None` stands for any engine whose ranks are all on the one sidecar.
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

    /// The question for each of its sidecars.
    pub(super) fn queries(&self, chain: &Arc<Chain>) -> impl Iterator<Item = (Address, Query)> {
        let query = |ranks| Query { engine: self.engine.clone(), ranks, chain: chain.clone() };
        self.sidecars.iter().map(move |(address, ranks)| (address.clone(), query(*ranks)))
    }

    /// What all its ranks share, given each sidecar's answer, and the source with its engine named.
    pub(super) fn combine(&self, answers: Vec<Option<Match>>) -> Option<(Self, Tokens)> {
        let answers: Vec<_> = answers.into_iter().collect::<Option<_>>()?;
        let tokens = answers.iter().map(|answer| answer.tokens).min()?;
        let mut named = self.clone();
        if named.engine.is_none() {
            let Match { engine, ranks, .. } = answers.into_iter().next()?;
            named.engine = Some(engine);
            named.sidecars.first_mut()?.1 = ranks;
        }
        Some((named, tokens))
    }
}

impl From<&Ticket> for Source {
    fn from(ticket: &Ticket) -> Self {
        Self { engine: Some(ticket.key.engine.clone()), sidecars: ticket.sidecars.clone() }
    }
}

/// Asks one sidecar how much of a prompt is shared there.
#[derive(Clone, Debug)]
pub struct Query {
    /// As in [`Source`].
    pub engine: Option<EngineId>,
    /// How many of a named engine's ranks should be there.
    pub ranks: u32,
    pub chain: Arc<Chain>,
}

/// What all of an engine's ranks on one sidecar share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    pub engine: EngineId,
    pub ranks: u32,
    pub tokens: Tokens,
}
