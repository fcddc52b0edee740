//! Copies between host memory and an ordinary buffer, for streams that must be encrypted.

use std::{ops::Range, ptr};

use super::Memory;
use crate::{
    handoff::{Failure, Reason},
    layout::Cursor,
};

impl Memory {
    /// Fills `buffer` from the cursor on, and moves the cursor past it.
    pub fn pack(&self, from: &mut Cursor, buffer: &mut [u8]) -> Result<(), Failure> {
        self.stretches(from, buffer.len(), |stretch, part| {
            let part = &mut buffer[part];
            // SAFETY: the stretch is as long as the part and lies inside this memory, into which
            // no reference exists.
            unsafe { ptr::copy_nonoverlapping(stretch, part.as_mut_ptr(), part.len()) };
        })
    }

    /// Writes `buffer` at the cursor, and moves the cursor past it.
    pub fn unpack(&self, to: &mut Cursor, buffer: &[u8]) -> Result<(), Failure> {
        self.stretches(to, buffer.len(), |stretch, part| {
            let part = &buffer[part];
            // SAFETY: as in `pack`.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), stretch, part.len()) };
        })
    }

    /// Visits the next `bytes` bytes: each stretch's address, and its place among them.
    fn stretches(
        &self,
        cursor: &mut Cursor,
        bytes: usize,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<(), Failure> {
        let mut at = 0;
        while at < bytes {
            let short = || Reason::TransportError.because("a buffer is longer than its runs");
            let run = cursor.peek().ok_or_else(short)?;
            let (start, before) = (self.locate_on_host(&run)?, at);
            for stretch in 0..run.count {
                let end = bytes.min(at + run.bytes as usize);
                visit((start + (stretch * run.stride) as usize) as *mut u8, at..end);
                at = end;
                if at == bytes {
                    break;
                }
            }
            cursor.advance((at - before) as u64);
        }
        Ok(())
    }
}
