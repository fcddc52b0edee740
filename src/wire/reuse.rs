//! The messages of reuse, from workers and from peers.

use std::sync::Arc;

use super::{
    pb,
    peer::malformed,
    version::{PEER_VERSION, check_version},
};
use crate::{
    handoff::{EngineId, Failure, Reason, SidecarId, limits},
    layout::{BlockId, Tokens},
    reuse::{
        Chain, Engines, Generation, GroupReuse, Holding, Key, MAX_ENDS, MAX_HELD_RANKS,
        MAX_SOURCES, Match, Prompt, Query, Shared,
    },
};

pub fn prompt(prompt: Option<pb::Prompt>) -> Result<Prompt, Failure> {
    let pb::Prompt { token_ids, context } = prompt.unwrap_or_default();
    Prompt::new(token_ids, context).map_err(|why| Reason::InvalidRequest.because(why))
}

/// Each group's blocks with their generations.
pub fn shared_blocks(share: &pb::SharePrefix) -> Result<Vec<Vec<Shared>>, Failure> {
    if share.blocks.iter().map(|list| list.ids.len()).sum::<usize>() != share.generations.len() {
        return Err(Reason::InvalidRequest.because("a share needs one generation for each block"));
    }
    let mut generations = share.generations.iter().copied().map(Generation);
    let pair = |list: &pb::Blocks| {
        list.ids.iter().copied().map(BlockId).zip(&mut generations).collect::<Vec<_>>()
    };
    Ok(share.blocks.iter().map(pair).collect())
}

impl From<pb::GroupReuse> for GroupReuse {
    fn from(pb::GroupReuse { left_out, id_space }: pb::GroupReuse) -> Self {
        Self { is_left_out: left_out, id_space }
    }
}

impl From<&Chain> for pb::Chain {
    fn from(chain: &Chain) -> Self {
        let keys: Vec<_> = chain.keys().iter().map(|key| key.0).collect();
        Self { grain: chain.grain(), keys: keys.into_flattened().into() }
    }
}

pub(super) fn chain(chain: &pb::Chain) -> Result<Arc<Chain>, Failure> {
    let (keys, rest) = chain.keys.as_chunks();
    let chain = Chain::from_keys(chain.grain, keys.iter().copied().map(Key).collect());
    chain.filter(|_| rest.is_empty()).map(Arc::new).ok_or_else(|| malformed("a chain of keys"))
}

impl From<&Query> for pb::MatchRequest {
    fn from(query: &Query) -> Self {
        let (engine_ids, all_engines) = match &query.engines {
            Engines::Named(named) => (named.iter().map(|id| id.as_str().into()).collect(), false),
            Engines::AllBut(_) => (Vec::new(), true),
        };
        Self { version: PEER_VERSION, engine_ids, all_engines, chain: Some((&*query.chain).into()) }
    }
}

pub fn query(request: pb::MatchRequest) -> Result<Query, Failure> {
    check_version(request.version)?;
    let named = request.engine_ids.iter().take(MAX_SOURCES).map(|name| EngineId::new(name));
    let named = named.collect::<Result<_, _>>().map_err(malformed)?;
    Ok(Query {
        engines: if request.all_engines { Engines::AllBut(None) } else { Engines::Named(named) },
        chain: chain(&request.chain.unwrap_or_default())?,
        needs_end: false,
    })
}

impl From<Match> for pb::MatchReply {
    fn from(Match { sidecar, holdings }: Match) -> Self {
        let holding =
            |Holding { engine, num_ranks, ranks, tokens, ends }| pb::match_reply::Holding {
                engine_id: engine.as_str().into(),
                num_ranks,
                ranks,
                tokens: tokens.0,
                ends: ends.into_iter().map(|end| end.0).collect(),
            };
        let holdings = holdings.into_iter().take(MAX_HELD_RANKS).map(holding).collect();
        Self { sidecar: sidecar.0, holdings }
    }
}

/// A holding that cannot be right is left out.
pub fn matched(reply: pb::MatchReply, query: &Query) -> Match {
    let holding = |pb::match_reply::Holding { engine_id, num_ranks, ranks, tokens, ends }| {
        let fits = (1..=num_ranks as usize).contains(&ranks.len())
            && num_ranks as usize <= limits::RANKS
            && ranks.iter().all(|rank| *rank < num_ranks)
            && ends.len() <= MAX_ENDS
            && tokens <= query.chain.tokens().0;
        let engine = EngineId::new(&engine_id).ok().filter(|_| fits)?;
        let ends = ends.into_iter().map(Tokens).collect();
        Some(Holding { engine, num_ranks, ranks, tokens: Tokens(tokens), ends })
    };
    let mut ranks = 0;
    let holdings = reply.holdings.into_iter().filter_map(holding).take_while(|holding| {
        ranks += holding.ranks.len() + holding.ends.len();
        ranks <= MAX_HELD_RANKS
    });
    let holdings = holdings.collect();
    Match { sidecar: SidecarId(reply.sidecar), holdings }
}
