//! A sidecar's lookups. Each asks all its sources at once, and ends with the longest prefix that a
//! source has and is trusted to deliver.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    chain::Chain,
    query::{Match, Query, Source},
    questions::{QuestionId, Questions, Step},
    rests::Rests,
    shape::Shape,
    timing::Timing,
};
use crate::{
    handoff::{Address, Failure},
    layout::Tokens,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LookupId(u64);

/// A prompt, the pool that wants it, and whom to ask for it.
#[derive(Clone)]
pub struct Lookup {
    pub shape: Shape,
    pub chain: Arc<Chain>,
    pub sources: Vec<Source>,
}

/// A prefix that is on offer, in whole blocks of the asker's.
#[derive(Debug)]
pub struct Hit {
    /// Its engine is named, even if the lookup did not name it.
    pub source: Source,
    pub tokens: Tokens,
    /// The source's place in the lookup's list.
    pub(super) place: usize,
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
    /// What the sidecars have said so far of each source that is still awaited, by its place.
    awaited: BTreeMap<usize, Vec<Option<Match>>>,
    questions: Vec<QuestionId>,
    last_news: Instant,
    found: Found,
}

pub struct Lookups {
    pub(super) timing: Timing,
    /// The sidecars that have failed to deliver. An answer to a lookup does not clear them, since a
    /// link that loses only large packets still carries answers.
    pub(super) barren: Rests,
    questions: Questions,
    askers: BTreeMap<QuestionId, (LookupId, usize)>,
    running: BTreeMap<LookupId, Running>,
    /// The lookups that have nothing to ask, and so end at the next poll.
    needless: Vec<LookupId>,
    last_id: u64,
}

impl Lookups {
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            barren: Rests::new(timing.first_barren_rest, timing.longest_rest),
            questions: Questions::new(timing),
            askers: BTreeMap::new(),
            running: BTreeMap::new(),
            needless: Vec::new(),
            last_id: 0,
        }
    }

    pub fn start(&mut self, now: Instant, lookup: Lookup) -> LookupId {
        let id = LookupId(self.next_id());
        if lookup.sources.is_empty() || lookup.most() == Tokens(0) {
            self.needless.push(id);
            return id;
        }
        let mut questions = Vec::new();
        for (place, source) in lookup.sources.iter().enumerate() {
            for (address, query) in source.queries(&lookup.chain) {
                let question = QuestionId(self.next_id());
                questions.push(question);
                self.askers.insert(question, (id, place));
                self.questions.ask(now, question, address, query);
            }
        }
        let awaited = (0..lookup.sources.len()).map(|place| (place, Vec::new())).collect();
        let found = Found::default();
        self.running.insert(id, Running { lookup, awaited, questions, last_news: now, found });
        id
    }

    /// Ends a running lookup with what it has, and with no action. The questions that it has sent are
    /// still seen out, so that a silent sidecar is put to rest even if no lookup waits for it.
    pub fn stop(&mut self, id: LookupId) -> Option<Found> {
        let Running { questions, found, .. } = self.running.remove(&id)?;
        questions.into_iter().for_each(|question| self.questions.withdraw(question));
        Some(found)
    }

    pub fn answered(
        &mut self,
        now: Instant,
        id: QuestionId,
        answer: Result<Option<Match>, Failure>,
    ) {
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
        self.questions.deadline()
    }

    pub fn tick(&mut self, now: Instant) {
        self.questions.tick(now);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.askers.is_empty() && self.questions.is_idle()
    }

    /// The next thing for the driver to do. Call it after every input, until there is none.
    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if let Some(id) = self.needless.pop() {
            return Some(Action::End(id, Found::default()));
        }
        loop {
            let (question, address, answer) = match self.questions.steps.pop_front()? {
                Step::Send(id, address, query) => return Some(Action::Ask(id, address, query)),
                Step::End(id, address, answer) => (id, address, answer),
            };
            if let Some((id, place)) = self.askers.remove(&question)
                && let Some(running) = self.running.get_mut(&id)
            {
                running.hear(now, &self.barren, place, answer.map_err(|why| (address, why)));
                if running.awaited.is_empty() {
                    return self.stop(id).map(|found| Action::End(id, found));
                }
            }
        }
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
}

impl Running {
    fn hear(
        &mut self,
        now: Instant,
        barren: &Rests,
        place: usize,
        answer: Result<Option<Match>, (Address, Failure)>,
    ) {
        let Self { lookup, awaited, last_news, found, .. } = self;
        let Some(mut said) = awaited.remove(&place) else { return };
        let waited = now - std::mem::replace(last_news, now);
        match answer {
            Ok(answer) => said.push(answer),
            Err((address, failure)) => {
                let before = found.unanswered.take().map(|(_, time)| time).unwrap_or_default();
                found.unanswered = Some((address, before + waited));
                found.failure = Some(failure);
                return;
            }
        }
        if said.len() < lookup.sources[place].sidecars.len() {
            awaited.insert(place, said);
            return;
        }
        let Some((source, tokens)) = lookup.sources[place].combine(said) else { return };
        let tokens = lookup.shape.whole(tokens);
        if tokens <= found.hit.as_ref().map_or(Tokens(0), |hit| hit.tokens) {
            return;
        }
        if let Err(failure) = source.addresses().try_for_each(|at| barren.check(now, at)) {
            found.failure = Some(failure);
            return;
        }
        if tokens == lookup.most() {
            awaited.clear();
        }
        found.hit = Some(Hit { source, tokens, place });
    }
}
