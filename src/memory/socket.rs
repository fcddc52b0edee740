//! Vectored socket I/O, straight from and to host memory.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::Memory;
use crate::layout::Cursor;

/// The kernel's limit on one call.
const MAX_IOVECS: usize = 1024;
/// A call keeps its socket locked, so longer ones hold up the other end. This also bounds how long
/// a recall waits for a call.
const MAX_BYTES: u64 = 512 << 10;

impl Memory {
    /// Sends from the cursor on, without blocking. Returns the number of bytes sent.
    pub fn send(&self, socket: BorrowedFd, from: Cursor) -> io::Result<u64> {
        self.vectored(from, |message| {
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            // SAFETY: the message's buffers lie inside this memory, and are copied before return.
            unsafe { libc::sendmsg(socket.as_raw_fd(), message, flags) }
        })
    }

    /// Receives at the cursor, without blocking. Returns the number of bytes, or 0 at the end.
    pub fn receive(&self, socket: BorrowedFd, to: Cursor) -> io::Result<u64> {
        // SAFETY: the message's buffers lie inside this memory, and are written before return.
        self.vectored(to, |message| unsafe {
            libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_DONTWAIT)
        })
    }

    fn vectored(
        &self,
        mut cursor: Cursor,
        call: impl FnOnce(&mut libc::msghdr) -> isize,
    ) -> io::Result<u64> {
        let mut iovecs = [const { MaybeUninit::<libc::iovec>::uninit() }; MAX_IOVECS];
        let (mut used, mut bytes) = (0, 0);
        while let Some(run) = cursor.peek().filter(|_| used < MAX_IOVECS && bytes < MAX_BYTES) {
            let start = self.locate_on_host(&run).map_err(io::Error::other)?;
            let count = run.count.min((MAX_IOVECS - used) as u64);
            for at in 0..count {
                let iov_base = (start + (at * run.stride) as usize) as *mut libc::c_void;
                iovecs[used].write(libc::iovec { iov_base, iov_len: run.bytes as usize });
                used += 1;
            }
            bytes += count * run.bytes;
            cursor.advance(count * run.bytes);
        }
        // SAFETY: all zeroes is a valid, empty msghdr.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = iovecs.as_mut_ptr().cast();
        message.msg_iovlen = used as _;
        u64::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())
    }
}
