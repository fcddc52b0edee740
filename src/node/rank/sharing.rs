//! A rank's shares and lookups.

use std::sync::Arc;

use super::state::{Answer, Breach, Rank, answer};
use crate::{
    handoff::limits,
    layout::Tokens,
    node::{driver::for_prompt, services::Services},
    reuse::ShareError,
    wire::{self, pb, pb::sidecar_message::Message},
};

/// A share that cannot be made is dropped, since all that follows from it is a miss.
pub(super) async fn share(rank: &Rank, mut request: pb::SharePrefix) -> Result<(), Breach> {
    let shelf = rank.shelf.clone().ok_or(Breach::NoReuse)?;
    let entered = async {
        let prompt = wire::prompt(request.prompt.take())?;
        let lists = wire::shared_blocks(&request)?;
        let first = Tokens(request.first_token);
        let name = Some(request.request_id);
        let name = name.filter(|name| (1..=limits::NAME_BYTES).contains(&name.len()));
        let tokens = prompt.tokens();
        for_prompt(tokens, move || {
            let hashed = shelf.sharer.lock().hash(name.as_deref(), first, prompt, &lists);
            hashed.map(|share| {
                let jobs = shelf.keepers().map(|keeper| keeper.job(&share, &request.block_hashes));
                let jobs: Vec<_> = jobs.collect();
                shelf.insert(share);
                shelf.keepers().zip(jobs).for_each(|(keeper, job)| keeper.push(job));
            })
        })
        .await
    };
    match entered.await {
        Ok(Ok(())) => {}
        // This is usual for the requests that were running when the sidecar restarted.
        Ok(Err(why @ ShareError::NothingToContinue(_))) => {
            tracing::debug!("a share is dropped: {why}")
        }
        Ok(Err(why)) => tracing::warn!("a share is dropped: {why}"),
        Err(why) => tracing::warn!("a share is dropped: {}", why.message),
    }
    Ok(())
}

pub(super) fn lookup(services: &Arc<Services>, rank: &Rank, request: pb::Lookup, reply: Answer) {
    let services = services.clone();
    let shelf = rank.shelf.clone();
    tokio::spawn(async move {
        answer(reply, Message::Found(services.lookups.answer(shelf.as_deref(), request).await));
    });
}
