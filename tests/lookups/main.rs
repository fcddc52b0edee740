//! The timers of lookups and rounds, on virtual time.

mod fleet;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvferry::{
    client::{Dense, Order},
    handoff::{Address, EngineId, Identity, Outcome, Reason, SidecarId, Status},
    layout::Tokens,
    reuse::{
        Action, Fetch, Found, Holding, Lookup, Lookups, Match, Own, Progress, Prompt, QuestionId,
        Review, Round, Shape, Source, Timing,
    },
    wire,
};

const TIMEOUT: Duration = Duration::from_millis(200);
const SECOND: Duration = Duration::from_secs(1);
const SHORT: u32 = 64;
const LONG: u32 = 128_000;

fn address() -> Address {
    "127.0.0.1:1".parse().unwrap()
}

fn own() -> Own {
    Own { sidecar: SidecarId(0), address: "127.0.0.1:2".parse().unwrap(), has_cache: false }
}

fn lookup(tokens: u32) -> Lookup {
    let dense = Dense {
        layers: 1,
        heads: 1,
        block_tokens: 16,
        cell_bytes: 8,
        num_blocks: 1,
        order: Order::Lbhnc,
        tp_size: 1,
    };
    let identity = Identity::new("model".into(), Default::default()).unwrap();
    let layout = Arc::new(wire::layout(dense.describe(0, "raw")).unwrap());
    let shape = Shape::new(identity.id(), layout).unwrap();
    let prompt = Prompt::new(vec![0; 8 * tokens as usize].into(), Bytes::new()).unwrap();
    let sources = vec![Source { engine: EngineId::new("e").ok(), sidecars: vec![(address(), 1)] }];
    Lookup {
        is_exact: false,
        chain: Arc::new(shape.chain(&prompt)),
        shape,
        asker: EngineId::new("asker").unwrap(),
        sources,
        asks_neighbours: false,
        asks_fleet: false,
        excluded: Vec::new(),
    }
}

/// A sidecar that asks one source.
struct Asker {
    now: Instant,
    lookups: Lookups,
    sent: Vec<QuestionId>,
    ended: Vec<Found>,
}

impl Asker {
    fn new() -> Self {
        let lookups = Lookups::new(Timing::new(TIMEOUT), own());
        Self { now: Instant::now(), lookups, sent: Vec::new(), ended: Vec::new() }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.lookups.tick(self.now);
        while let Some(action) = self.lookups.poll(self.now) {
            match action {
                Action::Ask(id, ..) => self.sent.push(id),
                Action::End(_, found) => self.ended.push(found),
            }
        }
    }

    fn ask(&mut self, lookup: Lookup) {
        self.lookups.start(self.now, lookup);
        self.pass(Duration::ZERO);
    }

    /// Answers the latest question that is unanswered.
    fn answer(&mut self) {
        let id = self.sent.pop().unwrap();
        self.answer_to(id);
    }

    fn answer_to(&mut self, id: QuestionId) {
        self.answer_with(id, SHORT);
    }

    fn answer_with(&mut self, id: QuestionId, tokens: u32) {
        let engine = EngineId::new("e").unwrap();
        let holding = Holding {
            engine,
            num_ranks: 1,
            ranks: vec![0],
            tokens: Tokens(tokens),
            ends: Vec::new(),
        };
        let found = Match { sidecar: SidecarId(1), holdings: vec![holding] };
        self.lookups.answered(self.now, id, Ok(Some(found)));
        self.pass(Duration::ZERO);
    }

    fn begin_round(&mut self) -> Option<(Fetch, Round)> {
        let mut fetch = Fetch::new(lookup(SHORT), Tokens(0), None);
        self.ask(fetch.lookup().unwrap());
        self.answer();
        let (round, _) = fetch.found(self.now, &mut self.lookups, self.ended.pop().unwrap())?;
        Some((fetch, round))
    }

    fn review(&self, round: &mut Round, waited: Duration, heard: Option<Instant>) -> Review {
        let progress = Progress { valid: Tokens(0), waited, peer: address(), heard };
        round.review(self.now, &self.lookups, progress)
    }

    fn give_up(&mut self, (mut fetch, mut round): (Fetch, Round)) -> Outcome {
        self.pass(SECOND);
        assert_eq!(self.review(&mut round, SECOND, None), Review::GiveUp);
        let outcome = Outcome { status: Status::Cancelled, valid_tokens: Tokens(0), failure: None };
        fetch.ended(self.now, &mut self.lookups, round, outcome, None);
        fetch.outcome(false)
    }
}

/// How long a sidecar is waited for after a long silence, and then one answer that took so long.
fn wait_after_an_answer_in(took: Duration) -> Duration {
    let mut asker = Asker::new();
    for _ in 0..5 {
        asker.pass(30 * SECOND);
        asker.ask(lookup(SHORT));
        asker.pass(took);
    }
    asker.answer();
    asker.ask(lookup(SHORT));
    asker.lookups.deadline().unwrap() - asker.now
}

#[test]
fn a_long_prompts_opening_and_its_whole_each_get_a_timeout() {
    let mut asker = Asker::new();
    let mut of_all_engines = lookup(16_384);
    of_all_engines.sources[0].engine = None;
    asker.ask(of_all_engines);
    for tokens in [4096, 16_384] {
        asker.pass(TIMEOUT * 9 / 10);
        assert!(asker.ended.is_empty());
        let id = asker.sent.pop().unwrap();
        asker.answer_with(id, tokens);
    }
    assert_eq!(asker.ended.pop().unwrap().hit.unwrap().tokens, Tokens(16_384));
    assert!(asker.lookups.is_idle());
}

#[test]
fn a_far_sidecar_gets_the_whole_timeout_back_once_it_answers_within_that() {
    assert_eq!(wait_after_an_answer_in(TIMEOUT), TIMEOUT);
}

#[test]
fn a_sidecar_that_stays_too_slow_is_not_waited_for_in_full() {
    assert_eq!(wait_after_an_answer_in(2 * TIMEOUT), TIMEOUT / 8);
}

#[test]
fn a_burst_of_questions_takes_turns_and_delays_no_short_one() {
    let (mut asker, long) = (Asker::new(), lookup(LONG));
    (0..96).for_each(|_| asker.ask(long.clone()));
    asker.ask(lookup(SHORT));
    assert_eq!(asker.sent.len(), 3);
    while !asker.sent.is_empty() {
        asker.pass(TIMEOUT / 2);
        std::mem::take(&mut asker.sent).into_iter().for_each(|id| asker.answer_to(id));
    }
    assert_eq!(asker.ended.iter().filter(|found| found.hit.is_some()).count(), 97);
    assert!(asker.lookups.is_idle());
}

#[test]
fn a_burst_of_questions_to_a_silent_sidecar_waits_only_for_the_first_two() {
    let (mut asker, long) = (Asker::new(), lookup(LONG));
    (0..96).for_each(|_| asker.ask(long.clone()));
    asker.pass(8 * TIMEOUT);
    assert_eq!((asker.sent.len(), asker.ended.len()), (2, 96));
}

#[test]
fn a_round_that_is_slow_or_queued_is_not_given_up() {
    let mut asker = Asker::new();
    let (_, mut round) = asker.begin_round().unwrap();
    asker.pass(60 * SECOND);
    let slow = asker.review(&mut round, 60 * SECOND, Some(asker.now - SECOND / 2));
    assert_eq!(slow, Review::Again(asker.now + SECOND / 2));
    assert_eq!(asker.review(&mut round, Duration::ZERO, None), Review::Again(asker.now + SECOND));
}

#[test]
fn a_round_that_queues_behind_one_that_is_given_up_goes_with_it() {
    let mut asker = Asker::new();
    let (first, (_, mut second)) = (asker.begin_round().unwrap(), asker.begin_round().unwrap());
    assert_eq!(asker.give_up(first).failure.unwrap().reason, Reason::Stalled);
    assert_eq!(asker.review(&mut second, Duration::ZERO, None), Review::GiveUp);
}

#[test]
fn a_source_that_only_answers_is_tried_ever_more_seldom_and_by_one_fetch_at_a_time() {
    let mut asker = Asker::new();
    let mut round = asker.begin_round().unwrap();
    for rest in [2, 4, 8, 16, 30, 30] {
        asker.give_up(round);
        for _ in 0..rest {
            assert!(asker.begin_round().is_none());
            asker.pass(SECOND);
        }
        round = asker.begin_round().unwrap();
        assert!(asker.begin_round().is_none());
    }
    asker.lookups.delivered(&round.1.source);
    assert!(asker.begin_round().is_some());
}
