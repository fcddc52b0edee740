//! The messages of reuse, from workers and from peers.

use std::sync::Arc;

use super::{
    pb,
    peer::malformed,
    version::{PEER_VERSION, check_version},
};
use crate::{
    handoff::{EngineId, Failure, Reason, limits},
    layout::{BlockId, Tokens},
    reuse::{Chain, Generation, Key, Match, Prompt, Query, Shared},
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
        Self {
            version: PEER_VERSION,
            engine_id: query.engine.as_ref().map(EngineId::as_str).unwrap_or_default().into(),
            ranks: query.ranks,
            chain: Some((&*query.chain).into()),
        }
    }
}

pub fn query(request: pb::MatchRequest) -> Result<Query, Failure> {
    check_version(request.version)?;
    let name = Some(request.engine_id.as_str()).filter(|name| !name.is_empty());
    Ok(Query {
        engine: name.map(EngineId::new).transpose().map_err(malformed)?,
        ranks: request.ranks,
        chain: chain(&request.chain.unwrap_or_default())?,
    })
}

impl From<Match> for pb::MatchReply {
    fn from(Match { engine, ranks, tokens }: Match) -> Self {
        Self { engine_id: engine.as_str().into(), ranks, tokens: tokens.0 }
    }
}

/// An answer that cannot be right counts as a miss.
pub fn matched(reply: pb::MatchReply, query: &Query) -> Option<Match> {
    let pb::MatchReply { engine_id, ranks, tokens } = reply;
    let fits = (1..=limits::RANKS).contains(&(ranks as usize)) && tokens <= query.chain.tokens().0;
    let engine = EngineId::new(&engine_id).ok().filter(|_| fits)?;
    Some(Match { engine, ranks, tokens: Tokens(tokens) })
}
