//! The streams between two devices that have ranges waiting, in the order of their turns.
//!
//! Every stream takes turns at a path's ordinary places. A small one also waits for the places that
//! only small ones get. So it does not wait for a large one's chunks, and cannot starve one either.
//! For those places the smallest goes first, or a crowd of small streams would hold up a tiny one.
//!
//! A turn is long enough for most prompts. Sharing a path evenly would end all of a burst's loads at
//! its very end, where one after another their engine can start on the first.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use super::stream::{Stream, StreamKey};
use crate::session::{Devices, action::Context, path::Place};

/// A turn ends after so many ranges, or on a slow path by its timer.
const TURN_RANGES: u32 = 32;

pub struct Queue {
    pub devices: Devices,
    /// By place, with each stream's bytes. One that has ended, or has nothing left, is dropped when
    /// its turn comes.
    lines: [VecDeque<(StreamKey, u64)>; 2],
    turn: Option<Turn>,
}

/// One that has begun, at the ordinary places.
struct Turn {
    stream: StreamKey,
    began: Instant,
    ranges: u32,
}

impl Queue {
    pub fn new(devices: Devices) -> Self {
        Self { devices, lines: Default::default(), turn: None }
    }

    pub fn push(&mut self, key: StreamKey, stream: &mut Stream) {
        let small = stream.is_small().then_some(Place::Small);
        for place in small.into_iter().chain([Place::Ordinary]) {
            if !std::mem::replace(&mut stream.is_queued[place as usize], true) {
                let (line, bytes) = (&mut self.lines[place as usize], stream.wanted.plan.bytes());
                let at = match place {
                    Place::Ordinary => line.len(),
                    Place::Small => line.partition_point(|(_, other)| *other <= bytes),
                };
                line.insert(at, (key, bytes));
            }
        }
    }

    /// The stream whose turn it is.
    pub fn front(
        &mut self,
        place: Place,
        streams: &mut BTreeMap<StreamKey, Stream>,
    ) -> Option<StreamKey> {
        let line = &mut self.lines[place as usize];
        loop {
            let (key, bytes) = *line.front()?;
            let has_begun = self.turn.as_ref().is_some_and(|turn| turn.stream == key);
            match streams.get_mut(&key) {
                Some(stream) if !stream.has_backlog() => stream.is_queued[place as usize] = false,
                Some(stream) => match !has_begun && stream.passes() {
                    true => line.push_back((key, bytes)),
                    false => return Some(key),
                },
                None => {}
            }
            line.pop_front();
            self.turn.take_if(|_| place == Place::Ordinary);
        }
    }

    /// The stream at the front has been given a range at an ordinary place. The small line has no
    /// turns.
    pub fn served(&mut self, cx: &Context, stream: StreamKey) {
        let turn = self.turn.get_or_insert(Turn { stream, began: cx.now, ranges: 0 });
        turn.ranges += 1;
        if turn.ranges >= TURN_RANGES || cx.now >= turn.began + cx.config.timeouts.turn {
            self.turn = None;
            self.lines[Place::Ordinary as usize].rotate_left(1);
        }
    }
}
