//! A sidecar's lookups. Each asks all its sidecars at once, and ends with the longest prefix that a
//! source has and is trusted to deliver.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    chain::Chain,
    cover::Heard,
    fleet::Fleet,
    query::{Engines, Match, Query, Source},
    questions::{QuestionId, Questions, Step},
    rests::Rests,
    shape::Shape,
    timing::Timing,
};
use crate::{
    handoff::{Address, EngineId, Failure, SidecarId},
    layout::Tokens,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LookupId(u64);

/// The sidecar that makes the lookups.
#[derive(Clone)]
pub struct Own {
    pub sidecar: SidecarId,
    pub address: Address,
    pub has_cache: bool,
}

/// A prompt, the pool that wants it, and whom to ask for it. This sidecar's cache always is.
#[derive(Clone)]
pub struct Lookup {
    pub shape: Shape,
    pub chain: Arc<Chain>,
    pub asker: EngineId,
    pub sources: Vec<Source>,
    /// Whether this sidecar's other engines are asked too.
    pub asks_neighbours: bool,
    /// Whether the sidecars of `--reuse-from` are.
    pub asks_fleet: bool,
    /// Whether only the whole chain is of use.
    pub is_exact: bool,
    /// The sources that have failed this prompt's fetch.
    pub excluded: Vec<Source>,
}

/// A prefix that is on offer, in whole blocks of the asker's.
#[derive(Debug)]
pub struct Hit {
    /// Its engine is named, even if the lookup did not name it.
    pub source: Source,
    pub tokens: Tokens,
}

#[derive(Debug, Default)]
pub struct Found {
    pub hit: Option<Hit>,
    /// Why some source was passed over.
    pub failure: Option<Failure>,
    /// The last sidecar that gave no answer, and how long the lookup waited for such sidecars alone.
    pub unanswered: Option<(Address, Duration)>,
}

pub enum Action {
    /// The driver must report how the call ends, however late that is.
    Ask(QuestionId, Address, Query),
    End(LookupId, Found),
}

struct Running {
    lookup: Lookup,
    awaited: BTreeMap<QuestionId, Engines>,
    heard: Heard,
    last_news: Instant,
    found: Found,
}

pub struct Lookups {
    pub(super) timing: Timing,
    own: Own,
    /// The sidecars that have failed to deliver. An answer to a lookup does not clear them, since a
    /// link that loses only large packets still carries answers.
    pub(super) barren: Rests,
    questions: Questions,
    fleet: Fleet,
    probes: BTreeMap<QuestionId, Address>,
    askers: BTreeMap<QuestionId, LookupId>,
    running: BTreeMap<LookupId, Running>,
    /// The lookups that have nothing to ask, and so end at the next poll.
    needless: Vec<(LookupId, Found)>,
    last_id: u64,
}

impl Lookups {
    pub fn new(timing: Timing, own: Own) -> Self {
        Self {
            timing,
            own,
            barren: Rests::new(timing.first_barren_rest, timing.longest_rest),
            questions: Questions::new(timing),
            fleet: Fleet::default(),
            probes: BTreeMap::new(),
            askers: BTreeMap::new(),
            running: BTreeMap::new(),
            needless: Vec::new(),
            last_id: 0,
        }
    }

    /// Replaces the sidecars of `--reuse-from`, of which none has an address of this one's.
    pub fn set_fleet(&mut self, now: Instant, addresses: impl IntoIterator<Item = Address>) {
        self.fleet.set(now, addresses);
    }

    /// Those sidecars, each with whether it has ever answered, and why it is not asked now.
    pub fn fleet(&self) -> impl Iterator<Item = (&Address, bool, Option<&Failure>)> {
        let silent = &self.questions.silent;
        self.fleet
            .others()
            .map(|(address, has_answered)| (address, has_answered, silent.failure(address)))
    }

    pub fn start(&mut self, now: Instant, lookup: Lookup) -> LookupId {
        let id = LookupId(self.next_id());
        let (mut awaited, mut found) = (BTreeMap::new(), Found::default());
        let sidecars = if lookup.most() > Tokens(0) { self.sidecars(&lookup) } else { Vec::new() };
        for (address, engines) in sidecars {
            let failure = self.questions.silent.failure(&address);
            if let Some(failure) = failure.filter(|_| self.fleet.contains(&address)) {
                found.failure = lookup.names(&address).then(|| failure.clone()).or(found.failure);
                continue;
            }
            let question = QuestionId(self.next_id());
            awaited.insert(question, engines.clone());
            self.askers.insert(question, id);
            self.questions.ask(
                now,
                question,
                address,
                Query { engines, chain: lookup.chain.clone(), needs_end: lookup.shape.has_ends() },
            );
        }
        if awaited.is_empty() {
            self.needless.push((id, found));
        } else {
            let heard = Heard::default();
            self.running.insert(id, Running { lookup, awaited, heard, last_news: now, found });
        }
        id
    }

    /// Ends a running lookup with what it has, and with no action. The questions that it has sent are
    /// still seen out, so that a silent sidecar is put to rest even if no lookup waits for it.
    pub fn stop(&mut self, id: LookupId) -> Option<Found> {
        let Running { awaited, found, .. } = self.running.remove(&id)?;
        awaited.into_keys().for_each(|question| self.questions.withdraw(question));
        Some(found)
    }

    pub fn answered(
        &mut self,
        now: Instant,
        id: QuestionId,
        answer: Result<Option<Match>, Failure>,
    ) {
        self.probes.remove(&id).into_iter().for_each(|address| self.fleet.probe_ended(&address));
        if let (Ok(Some(answer)), Some(address)) = (&answer, self.questions.address(id)) {
            self.fleet.heard(now, address, answer.sidecar == self.own.sidecar);
        }
        self.questions.answered(now, id, answer);
    }

    /// A load from this source has completed, which shows that it both answers and delivers.
    pub fn delivered(&mut self, source: &Source) {
        for address in source.addresses() {
            self.questions.silent.worked(address);
            self.barren.worked(address);
        }
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.questions.deadline().into_iter().chain(self.fleet.due).min()
    }

    pub fn tick(&mut self, now: Instant) {
        self.questions.tick(now);
        for address in self.fleet.take_due(now, self.timing, &self.questions.silent) {
            let question = QuestionId(self.next_id());
            self.probes.insert(question, address.clone());
            self.questions.silent.wake(now, &address);
            let query = Query {
                engines: Engines::Named(Vec::new()),
                chain: Arc::new(Chain::EMPTY),
                needs_end: false,
            };
            self.questions.ask(now, question, address, query);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.askers.is_empty() && self.questions.is_idle()
    }

    /// The next thing for the driver to do. Call it after every input, until there is none.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some((id, found)) = self.needless.pop() {
            return Some(Action::End(id, found));
        }
        loop {
            let (question, address, answer) = match self.questions.steps.pop_front()? {
                Step::Send(id, address, query) => return Some(Action::Ask(id, address, query)),
                Step::End(id, address, answer) => (id, address, answer),
            };
            // A probe that was never sent gets no answer.
            if self.questions.address(question).is_none() && self.probes.remove(&question).is_some()
            {
                self.fleet.probe_ended(&address);
            }
            if let Some(id) = self.askers.remove(&question)
                && let Some(running) = self.running.get_mut(&id)
            {
                running.hear(now, (&self.own, &self.barren), question, address, answer);
                if running.is_over() {
                    return self.stop(id).map(|found| Action::End(id, found));
                }
            }
        }
    }

    /// Each sidecar that a lookup asks, this one first, with the engines that it asks about there.
    fn sidecars(&self, lookup: &Lookup) -> Vec<(Address, Engines)> {
        let own = &self.own.address;
        let mut all = BTreeMap::new();
        if lookup.asks_fleet {
            all.extend(self.fleet.others().map(|(address, _)| (address, Engines::AllBut(None))));
        }
        if lookup.asks_neighbours {
            all.insert(own, Engines::AllBut(Some(lookup.asker.clone())));
        } else if self.own.has_cache {
            all.insert(own, Engines::Named(Vec::new()));
        }
        for source in &lookup.sources {
            for address in source.addresses() {
                let engines = all.entry(address).or_insert(Engines::Named(Vec::new()));
                match (&source.engine, &mut *engines) {
                    (Some(engine), engines) if engine.is_cache() || engines.include(engine) => {}
                    (Some(engine), Engines::Named(named)) => named.push(engine.clone()),
                    _ => *engines = Engines::AllBut(None),
                }
            }
        }
        let first = all.remove_entry(own).into_iter();
        first.chain(all).map(|(address, engines)| (address.clone(), engines)).collect()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

impl Lookup {
    fn most(&self) -> Tokens {
        self.shape.whole(self.chain.tokens())
    }

    /// As much of a prefix as the asker can use.
    fn usable(&self, tokens: Tokens) -> Tokens {
        let is_short = self.is_exact && tokens < self.most();
        if is_short { Tokens(0) } else { self.shape.whole(tokens) }
    }

    fn names(&self, address: &Address) -> bool {
        self.sources.iter().flat_map(Source::addresses).any(|named| named == address)
    }

    /// Has it ask the fleet too. Returns whether that adds any sidecar.
    pub(super) fn widen(&mut self, lookups: &Lookups) -> bool {
        !std::mem::replace(&mut self.asks_fleet, true) && lookups.fleet.others().next().is_some()
    }

    pub(super) fn exclude(&mut self, failed: Source) {
        self.sources.retain(|source| !failed.overlaps(source.engine.as_ref(), source.addresses()));
        self.excluded.push(failed);
    }
}

impl Running {
    fn is_over(&self) -> bool {
        let is_whole = |hit: &Hit| hit.tokens == self.lookup.most();
        self.awaited.is_empty() || self.found.hit.as_ref().is_some_and(is_whole)
    }

    fn hear(
        &mut self,
        now: Instant,
        (own, barren): (&Own, &Rests),
        question: QuestionId,
        address: Address,
        answer: Result<Option<Match>, Failure>,
    ) {
        let Self { lookup, awaited, heard, last_news, found } = self;
        let Some(engines) = awaited.remove(&question) else { return };
        let waited = now - std::mem::replace(last_news, now);
        let Match { sidecar, holdings } = match answer {
            Ok(Some(answer)) => answer,
            Ok(None) => return,
            Err(failure) => {
                found.failure = lookup.names(&address).then_some(failure).or(found.failure.take());
                let before = found.unanswered.take().map(|(_, time)| time).unwrap_or_default();
                found.unanswered = Some((address, before + waited));
                return;
            }
        };
        if sidecar == own.sidecar && address != own.address && !lookup.names(&address) {
            return;
        }
        // This sidecar is the cheapest source, and kept blocks cannot be evicted under a fetch.
        let merit = |hit: &Hit| {
            let is_own = hit.source.addresses().all(|address| *address == own.address);
            let is_kept = hit.source.engine.as_ref().is_some_and(EngineId::is_cache);
            (hit.tokens, is_own, Reverse(hit.source.sidecars.len()), is_kept)
        };
        for holding in holdings {
            let engine = &holding.engine;
            let is_excluded = |failed: &Source| failed.overlaps(Some(engine), [&address]);
            if !(engine.is_cache() || engines.include(engine))
                || lookup.excluded.iter().any(is_excluded)
            {
                continue;
            }
            let best = found.hit.as_ref().map_or(Tokens(0), |hit| hit.tokens);
            if let Err(failure) = barren.check(now, &address) {
                let is_better = lookup.usable(holding.tokens) > best;
                found.failure = is_better.then_some(failure).or(found.failure.take());
                continue;
            }
            let whole = heard.add(&address, holding, |tokens| lookup.usable(tokens));
            let hit = whole.map(|(source, tokens)| Hit { source, tokens });
            if hit.as_ref().map(merit) > found.hit.as_ref().map(merit) {
                found.hit = hit;
            }
        }
    }
}
