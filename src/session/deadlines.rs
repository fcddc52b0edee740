//! Deadlines by key, on a clock that is passed in.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

pub struct Deadlines<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    /// Makes `key` due no later than `when`. An earlier deadline stays, so that frequent events cost
    /// no update. Whoever handles a due key must therefore check what is really due, and arm it again.
    pub fn arm(&mut self, key: K, when: Instant) {
        match self.by_key.get(&key) {
            Some(armed) if *armed <= when => {}
            _ => {
                self.remove(key);
                self.by_key.insert(key, when);
                self.by_time.insert((when, key));
            }
        }
    }

    pub fn remove(&mut self, key: K) {
        if let Some(when) = self.by_key.remove(&key) {
            self.by_time.remove(&(when, key));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.by_time.first().map(|(when, _)| *when)
    }

    /// Removes and returns the keys that are due.
    pub fn take_due(&mut self, now: Instant) -> Vec<K> {
        let due = self.by_time.iter().take_while(|(when, _)| *when <= now);
        let due: Vec<K> = due.map(|(_, key)| *key).collect();
        due.iter().for_each(|key| self.remove(*key));
        due
    }
}
