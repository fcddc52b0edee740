//! Asks sources, all at once and under a deadline, how much of a prompt they share.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, future::try_join_all, stream::FuturesUnordered};
use tokio::{sync::oneshot, time::timeout};

use super::{
    metrics::METRICS,
    services::Services,
    shelves::{Shelf, for_prompt},
};
use crate::{
    handoff::{Address, Failure, Reason},
    layout::Tokens,
    reuse::{Chain, MAX_SOURCES, Match, Prompt, Query, Source},
    wire::{self, pb},
};

/// A prompt, and whom to ask for it.
pub(super) struct Search {
    pub chain: Arc<Chain>,
    pub sources: Vec<Source>,
    /// Why some source was not asked, or gave no answer.
    pub failure: Option<Failure>,
    /// The last sidecar that gave no answer, and how long the search waited for such sidecars alone.
    pub unanswered: Option<(Address, Duration)>,
}

impl Search {
    /// With no sources named, the engine's partners are asked.
    pub async fn new(
        services: &Services,
        shelf: &Shelf,
        prompt: Prompt,
        named: &[Bytes],
    ) -> Result<Self, Failure> {
        let mut sources = Vec::new();
        let mut failure = None;
        for json in named.iter().take(MAX_SOURCES) {
            match Source::parse(json) {
                Ok(source) => sources.push(source),
                Err(why) => failure = Some(why),
            }
        }
        if named.is_empty() {
            sources = services.shelves.partners(&shelf.who.engine);
        }
        let shape = shelf.shape.clone();
        let chain = Arc::new(for_prompt(prompt.tokens(), move || shape.chain(&prompt)).await?);
        Ok(Self { chain, sources, failure, unanswered: None })
    }

    /// The source that has the longest prefix, its place in the list, and that prefix in whole
    /// blocks of the asker's.
    pub async fn best(
        &mut self,
        services: &Arc<Services>,
        shelf: &Shelf,
    ) -> Option<(usize, Source, Tokens)> {
        let all = shelf.shape.whole(self.chain.tokens());
        let chain = &self.chain;
        let sources = self.sources.iter().cloned().enumerate().filter(|_| all > Tokens(0));
        let mut answers = FuturesUnordered::new();
        for (place, source) in sources {
            let calls = source.queries(chain).map(|(at, query)| {
                ask(services, at.clone(), query).map_err(|failure| (at, failure))
            });
            let calls = try_join_all(calls.collect::<Vec<_>>());
            answers.push(async move { calls.await.map(|said| (place, source.combine(said))) });
        }
        let mut best = None;
        let mut longest = Tokens(0);
        let mut last_answer = Instant::now();
        while longest < all
            && let Some(answer) = answers.next().await
        {
            let waited = last_answer.elapsed();
            last_answer += waited;
            match answer {
                Ok((place, Some((source, tokens)))) if shelf.shape.whole(tokens) > longest => {
                    longest = shelf.shape.whole(tokens);
                    best = Some((place, source, longest));
                }
                Ok(_) => {}
                Err((address, failure)) => {
                    let before = self.unanswered.take().map(|(_, time)| time).unwrap_or_default();
                    self.unanswered = Some((address, before + waited));
                    self.failure = Some(failure);
                }
            }
        }
        best
    }
}

/// Answers a worker's lookup. Whatever goes wrong is a miss.
pub(super) async fn lookup(
    services: &Arc<Services>,
    shelf: Option<&Shelf>,
    request: pb::Lookup,
) -> pb::Found {
    let began = Instant::now();
    let pb::Lookup { id, prompt, sources, .. } = request;
    let search = async {
        let shelf = shelf?;
        let _room = shelf.searches.try_acquire().ok()?;
        let prompt = wire::prompt(prompt).ok()?;
        let mut search = Search::new(services, shelf, prompt, &sources).await.ok()?;
        let best = search.best(services, shelf).await;
        if let Some(failure) = search.failure {
            let Failure { reason, message } = &failure;
            tracing::debug!(%reason, "a lookup went without a source: {message:?}");
            shelf.savings.went_without(failure);
        }
        best
    };
    let best = search.await;
    METRICS.reuse.looked_up(best.is_some(), began.elapsed());
    if let Some(shelf) = shelf {
        shelf.savings.looked_up(best.is_some());
        services.shelves.log_savings(shelf);
    }
    match best {
        Some((_, source, tokens)) => {
            pb::Found { id, tokens: tokens.0, source: source.to_json().into() }
        }
        None => pb::Found { id, ..Default::default() },
    }
}

/// Asks one sidecar. A task of its own sees the call out, so that the backoff hears how it ended
/// even if the lookup has not waited for that.
fn ask(
    services: &Arc<Services>,
    address: Address,
    query: Query,
) -> impl Future<Output = Result<Option<Match>, Failure>> + use<> {
    let services = services.clone();
    let (tell, told) = oneshot::channel();
    tokio::spawn(async move {
        let shelves = &services.shelves;
        let patience = match shelves.with_backoff(|backoff, now| backoff.ask(now, &address)) {
            Ok(patience) => patience,
            Err(failure) => return drop(tell.send(Err(failure))),
        };
        let asked = Instant::now();
        let mut call = pin!(services.consumer.query(address.clone(), query));
        let in_time = timeout(patience, &mut call).await;
        let is_late = in_time.is_err();
        let answer = in_time.unwrap_or_else(|_| {
            Err(Reason::Stalled.because(format!(
                "the sidecar at {address} did not answer a lookup within {patience:?}; if it is only \
                 far away, raise --lookup-timeout"
            )))
        });
        shelves.with_backoff(|backoff, now| match &answer {
            Ok(_) => backoff.works(&address),
            Err(failure) => backoff.failed(now, &address, failure.clone()),
        });
        tell.send(answer).ok();
        if is_late && call.await.is_ok() {
            shelves.with_backoff(|backoff, now| backoff.answered_late(now, &address, asked));
        }
    });
    async { told.await.unwrap_or(Ok(None)) }
}
