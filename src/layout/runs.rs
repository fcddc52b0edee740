//! Strided runs of bytes: what a plan is made of, and what an executor is given.

use std::ops::Range;

/// `count` stretches of `bytes` bytes, `stride` apart. Neither number is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub region: u32,
    pub offset: u64,
    pub bytes: u64,
    pub count: u64,
    pub stride: u64,
}

impl Run {
    pub fn contiguous(region: u32, offset: u64, bytes: u64) -> Self {
        Self { region, offset, bytes, count: 1, stride: bytes }
    }

    pub fn total(&self) -> u64 {
        self.bytes * self.count
    }

    /// One past the last byte, unless that overflows.
    pub fn end(&self) -> Option<u64> {
        let last = self.count.checked_sub(1)?.checked_mul(self.stride)?;
        self.offset.checked_add(last)?.checked_add(self.bytes)
    }
}

/// One copy between two runs of equal `bytes` and `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: Run,
    pub to: Run,
}

/// Collects the part of a stream of runs that falls in a range, merging what touches.
pub(super) struct Clip {
    /// The stream offset of the next run.
    pub at: u64,
    range: Range<u64>,
    pub runs: Vec<Run>,
}

impl Clip {
    pub fn new(at: u64, range: Range<u64>) -> Self {
        Self { at, range, runs: Vec::new() }
    }

    pub fn is_full(&self) -> bool {
        self.at >= self.range.end
    }

    /// Passes over `bytes` bytes if none of them is wanted.
    pub fn skip(&mut self, bytes: u64) -> bool {
        let unwanted = self.at + bytes <= self.range.start || self.is_full();
        if unwanted {
            self.at += bytes;
        }
        unwanted
    }

    pub fn push(&mut self, mut run: Run) {
        if run.count == 1 || run.stride == run.bytes {
            run = Run::contiguous(run.region, run.offset, run.total());
        }
        if self.skip(run.total()) {
            return;
        }
        let mut from = self.range.start.saturating_sub(self.at);
        let to = run.total().min(self.range.end - self.at);
        self.at += run.total();
        if from == 0 && to == run.total() {
            return self.keep(run);
        }
        while from < to {
            let within = from % run.bytes;
            let offset = run.offset + from / run.bytes * run.stride + within;
            let piece = match (within, (to - from) / run.bytes) {
                (0, count @ 2..) => Run { offset, count, ..run },
                _ => Run::contiguous(run.region, offset, (run.bytes - within).min(to - from)),
            };
            from += piece.total();
            self.keep(piece);
        }
    }

    fn keep(&mut self, run: Run) {
        match self.runs.last_mut() {
            Some(last)
                if (last.count, run.count) == (1, 1)
                    && (last.region, last.offset + last.bytes) == (run.region, run.offset) =>
            {
                *last = Run::contiguous(last.region, last.offset, last.bytes + run.bytes);
            }
            _ => self.runs.push(run),
        }
    }
}

/// A range of the bytes that a list of runs holds.
pub fn cut(runs: &[Run], range: Range<u64>) -> Vec<Run> {
    let mut clip = Clip::new(0, range);
    runs.iter().for_each(|run| clip.push(*run));
    clip.runs
}

/// A position in a list of runs.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    runs: &'a [Run],
    /// Whole stretches of the first run, and bytes of the next stretch, that lie behind.
    stretches: u64,
    within: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(runs: &'a [Run]) -> Self {
        Self { runs, stretches: 0, within: 0 }
    }

    /// What comes next: the rest of a stretch that has been started, or else the rest of the run.
    pub fn peek(&self) -> Option<Run> {
        let run = self.runs.first()?;
        let offset = run.offset + self.stretches * run.stride + self.within;
        Some(match self.within {
            0 => Run { offset, count: run.count - self.stretches, ..*run },
            within => Run::contiguous(run.region, offset, run.bytes - within),
        })
    }

    pub fn advance(&mut self, mut bytes: u64) {
        while let Some(run) = self.runs.first() {
            let behind = self.stretches * run.bytes + self.within + bytes;
            if behind < run.total() {
                (self.stretches, self.within) = (behind / run.bytes, behind % run.bytes);
                return;
            }
            bytes = behind - run.total();
            *self = Self::new(&self.runs[1..]);
            if bytes == 0 {
                return;
            }
        }
    }
}

/// Pairs two lists of runs that hold the same bytes in the same order.
pub fn zip(from: &[Run], to: &[Run]) -> Vec<Move> {
    let mut moves = Vec::with_capacity(from.len().max(to.len()));
    let (mut from, mut to) = (Cursor::new(from), Cursor::new(to));
    while let (Some(a), Some(b)) = (from.peek(), to.peek()) {
        let bytes = a.bytes.min(b.bytes);
        // A longer stretch is seen as several of the shorter kind, back to back.
        let split = |run: Run| match run.bytes == bytes {
            true => run,
            false => Run { bytes, count: run.bytes / bytes, stride: bytes, ..run },
        };
        let (a, b) = (split(a), split(b));
        let count = a.count.min(b.count);
        moves.push(Move { from: Run { count, ..a }, to: Run { count, ..b } });
        from.advance(bytes * count);
        to.advance(bytes * count);
    }
    moves
}
