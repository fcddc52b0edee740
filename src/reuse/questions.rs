//! When a question is sent to its sidecar, and how long its answer is waited for.
//!
//! A question's time runs only from when it is sent, and a sidecar is sent only so much at once. So a
//! burst of our own questions never passes for its silence.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    time::Instant,
};

use super::{
    query::{Match, Query},
    rests::Rests,
    timing::Timing,
};
use crate::handoff::{Address, Failure, Reason};

/// The keys that one sidecar may have unanswered: 256 KiB, or two prompts of 128,000 tokens.
const WINDOW_KEYS: usize = 1 << 14;
/// The tries after which a silent sidecar is no longer given the whole timeout.
const PATIENT_TRIES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QuestionId(pub(super) u64);

pub(super) enum Step {
    Send(QuestionId, Address, Query),
    /// Each question ends once, though its answer may still come afterwards.
    End(QuestionId, Address, Result<Option<Match>, Failure>),
}

struct Question {
    address: Address,
    keys: usize,
    /// What is asked next, if this is only its opening and the answer leaves room for more.
    whole: Option<Query>,
    /// From when it was sent until the end of its whole timeout.
    sent: Option<Range<Instant>>,
    /// It is `None` once the question has ended without its answer.
    due: Option<Instant>,
}

/// The questions for one sidecar that have not ended.
#[derive(Default)]
struct Line {
    keys_sent: usize,
    /// They are ordered by their keys, so that a short one does not wait for a burst of long ones.
    unsent: BTreeMap<(usize, QuestionId), Query>,
}

pub(super) struct Questions {
    timing: Timing,
    all: BTreeMap<QuestionId, Question>,
    lines: BTreeMap<Address, Line>,
    timers: BTreeSet<(Instant, QuestionId)>,
    pub silent: Rests,
    pub steps: VecDeque<Step>,
}

impl Questions {
    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            all: BTreeMap::new(),
            lines: BTreeMap::new(),
            timers: BTreeSet::new(),
            silent: Rests::new(timing.first_silent_rest, timing.longest_rest),
            steps: VecDeque::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.all.is_empty() && self.lines.is_empty()
    }

    pub fn ask(&mut self, now: Instant, id: QuestionId, address: Address, query: Query) {
        match query.opening() {
            Some(opening) => self.enqueue(now, id, address, opening, Some(query)),
            None => self.enqueue(now, id, address, query, None),
        }
    }

    fn enqueue(
        &mut self,
        now: Instant,
        id: QuestionId,
        address: Address,
        query: Query,
        whole: Option<Query>,
    ) {
        // Even an empty chain takes room, so that a line is empty only when it has no question.
        let keys = query.chain.keys().len().max(1);
        self.lines.entry(address.clone()).or_default().unsent.insert((keys, id), query);
        let question = Question { address: address.clone(), keys, whole, sent: None, due: None };
        self.all.insert(id, question);
        self.set_timer(id, Some(now + self.timing.turn));
        self.advance(now, &address);
    }

    /// Where a question goes, for as long as its answer may come.
    pub fn address(&self, id: QuestionId) -> Option<&Address> {
        self.all.get(&id).map(|question| &question.address)
    }

    pub fn answered(
        &mut self,
        now: Instant,
        id: QuestionId,
        answer: Result<Option<Match>, Failure>,
    ) {
        let Some(Question { address, sent: Some(sent), due, .. }) = self.all.get(&id) else {
            return;
        };
        let is_awaited = due.is_some();
        match &answer {
            // An answer within the whole timeout counts even if it was given less.
            Ok(_) if is_awaited || now <= sent.end => self.silent.worked(address),
            Ok(_) => self.silent.wake(now, address),
            Err(failure) if is_awaited => self.silent.failed(now, address, failure.clone()),
            Err(_) => {}
        }
        let address = address.clone();
        let may_go_on = is_awaited && matches!(&answer, Ok(Some(answer)) if answer.may_go_on());
        if may_go_on && let Some(whole) = self.all.get_mut(&id).and_then(|one| one.whole.take()) {
            self.leave_line(id);
            return self.enqueue(now, id, address, whole, None);
        }
        if is_awaited {
            self.end(id, answer);
        }
        self.all.remove(&id);
        self.advance(now, &address);
    }

    /// Ends a question that is no longer needed, unless it has been sent.
    pub fn withdraw(&mut self, id: QuestionId) {
        let Some(question) = self.all.get_mut(&id) else { return };
        question.whole = None;
        if question.sent.is_none() {
            self.end(id, Ok(None));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn tick(&mut self, now: Instant) {
        while let Some(&(due, id)) = self.timers.first().filter(|(due, _)| *due <= now) {
            let Question { address, sent, .. } = &self.all[&id];
            let address = address.clone();
            let failure = match sent {
                Some(sent) => Reason::Stalled.because(format!(
                    "the sidecar at {address} did not answer a lookup within {:?}; if it is only far \
                     away, raise --lookup-timeout",
                    due - sent.start
                )),
                None => Reason::Overloaded.because(format!(
                    "a lookup waited {:?} behind this sidecar's others to {address}; send fewer at once",
                    self.timing.turn
                )),
            };
            if sent.is_some() {
                self.silent.failed(now, &address, failure.clone());
            }
            self.end(id, Err(failure));
            self.advance(now, &address);
        }
    }

    /// Sends what a sidecar has room for, or ends what waits for one that is left alone.
    fn advance(&mut self, now: Instant, address: &Address) {
        while let Some(line) = self.lines.get_mut(address) {
            let Some(next) = line.unsent.first_entry() else {
                if line.keys_sent == 0 {
                    self.lines.remove(address);
                }
                return;
            };
            let (keys, id) = *next.key();
            if line.keys_sent > 0 && line.keys_sent + keys > WINDOW_KEYS {
                return;
            }
            let whole = self.timing.answer((line.keys_sent + keys).min(WINDOW_KEYS));
            let wait = match self.silent.begin_try(now, address) {
                Ok(tries) if tries <= PATIENT_TRIES => whole,
                Ok(_) => self.timing.doubted(whole),
                Err(failure) => {
                    self.end(id, Err(failure));
                    continue;
                }
            };
            line.keys_sent += keys;
            self.steps.push_back(Step::Send(id, address.clone(), next.remove()));
            self.all.entry(id).and_modify(|question| question.sent = Some(now..now + whole));
            self.set_timer(id, Some(now + wait));
        }
    }

    /// A question that was sent stays known, since its late answer still says something.
    fn end(&mut self, id: QuestionId, answer: Result<Option<Match>, Failure>) {
        self.steps.push_back(Step::End(id, self.all[&id].address.clone(), answer));
        self.leave_line(id);
    }

    fn leave_line(&mut self, id: QuestionId) {
        self.set_timer(id, None);
        let Question { address, keys, sent, .. } = &self.all[&id];
        let Some(line) = self.lines.get_mut(address) else { return };
        if sent.is_some() {
            line.keys_sent -= keys;
        } else {
            line.unsent.remove(&(*keys, id));
            self.all.remove(&id);
        }
    }

    fn set_timer(&mut self, id: QuestionId, due: Option<Instant>) {
        let Some(question) = self.all.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut question.due, due) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(due.map(|due| (due, id)));
    }
}
