//! Lookups among the sidecars of `--reuse-from`: who is asked, and how answers add up to a source.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use kvferry::{
    handoff::{Address, EngineId, SidecarId},
    layout::Tokens,
    reuse::{Action, Found, Holding, Lookup, Lookups, Match, Timing},
};

use crate::{SECOND, SHORT, TIMEOUT, lookup, own};

/// Sidecars that answer at once with their holdings, unless they are frozen.
struct Fleet {
    now: Instant,
    lookups: Lookups,
    holdings: BTreeMap<Address, Vec<Holding>>,
    frozen: Option<Address>,
    unanswered: usize,
}

fn member(number: u16) -> Address {
    format!("127.0.0.1:{}", 100 + number).parse().unwrap()
}

fn kept(num_ranks: u32, ranks: &[u32], tokens: u32) -> Holding {
    Holding {
        ends: Vec::new(),
        engine: EngineId::of_cache([1; 16]),
        num_ranks,
        ranks: ranks.into(),
        tokens: Tokens(tokens),
    }
}

impl Fleet {
    fn new(holdings: impl IntoIterator<Item = Vec<Holding>>) -> Self {
        let (now, mut lookups) = (Instant::now(), Lookups::new(Timing::new(TIMEOUT), own()));
        let holdings: BTreeMap<_, _> = (0..).map(member).zip(holdings).collect();
        lookups.set_fleet(now, holdings.keys().cloned());
        Self { now, lookups, holdings, frozen: None, unanswered: 0 }
    }

    fn act(&mut self) -> Option<Found> {
        let mut ended = None;
        while let Some(action) = self.lookups.poll(self.now) {
            match action {
                Action::Ask(_, address, _) if self.frozen.as_ref() == Some(&address) => {
                    self.unanswered += 1
                }
                Action::Ask(id, address, _) => {
                    let answer =
                        Match { sidecar: SidecarId(1), holdings: self.holdings[&address].clone() };
                    self.lookups.answered(self.now, id, Ok(Some(answer)));
                }
                Action::End(_, found) => ended = Some(found),
            }
        }
        ended
    }

    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.lookups.deadline().filter(|due| *due <= end) {
            self.now = due;
            self.lookups.tick(due);
            self.act();
        }
        self.now = end;
    }

    /// Returns `None` unless the lookup ends with no time passing.
    fn ask(&mut self) -> Option<Found> {
        self.lookups
            .start(self.now, Lookup { sources: Vec::new(), asks_fleet: true, ..lookup(SHORT) });
        self.act()
    }

    /// The tokens that are found, and the numbers of the sidecars that have them.
    fn best(&mut self) -> Option<(u32, Vec<u16>)> {
        let hit = self.ask().unwrap().hit?;
        let has_it =
            |number: &u16| hit.source.addresses().any(|address| *address == member(*number));
        Some((hit.tokens.0, (0..100).filter(has_it).collect()))
    }
}

#[test]
fn no_request_ever_waits_for_a_member_that_probes_have_found_frozen() {
    let mut fleet = Fleet::new(vec![Vec::new(); 32]);
    fleet.pass(SECOND);
    fleet.frozen = Some(member(7));
    fleet.pass(2 * SECOND);
    for _ in 0..100 {
        let found = fleet.ask().expect("the lookup waits");
        assert!(found.hit.is_none() && found.failure.is_none(), "{found:?}");
        fleet.pass(SECOND);
    }
    assert_eq!(fleet.unanswered, 1, "probes pile up");
}

#[test]
fn a_prefix_is_as_long_as_its_shortest_shard() {
    let shards = [
        vec![kept(3, &[0], 48)],
        vec![kept(3, &[1], 16), kept(3, &[2], 48)],
        vec![kept(3, &[1], 32)],
    ];
    assert_eq!(Fleet::new(shards).best(), Some((32, vec![0, 1, 2])));
}

#[test]
fn a_prefix_with_a_shard_missing_is_no_prefix() {
    assert_eq!(
        Fleet::new([vec![kept(2, &[0], 48)], vec![kept(2, &[0], 48), kept(4, &[1], 48)]]).best(),
        None
    );
}

#[test]
fn one_sidecar_that_has_all_shards_is_preferred_to_several() {
    let shards = [vec![kept(2, &[0], 48)], vec![kept(2, &[1], 48)], vec![kept(2, &[0, 1], 48)]];
    assert_eq!(Fleet::new(shards).best(), Some((48, vec![2])));
}
