//! Host memory: engines' memfds, and the sidecar's own staging.

use std::{
    ffi::c_void,
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    ptr,
    time::Instant,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, Advice, MapFlags, MlockFlags, ProtFlags},
};

use super::{Device, Memory, regions::Span};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Memory {
    pub fn host(mappings: Vec<Mapping>) -> Self {
        let spans = mappings.iter().map(Mapping::span).collect();
        Self { device: Device::Host, spans, backing: Box::new(mappings) }
    }
}

/// Readable and writable memory, unmapped on drop.
pub struct Mapping {
    base: usize,
    bytes: usize,
    is_locked: bool,
}

impl Mapping {
    /// Maps the first `bytes` bytes of an engine's memfd.
    pub fn shared(fd: impl AsFd, bytes: u64) -> io::Result<Self> {
        // Touching a page of a file that has shrunk would kill the sidecar.
        if !fs::fcntl_get_seals(&fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(io::Error::other(
                "it is not a sealed memfd; create it with MFD_ALLOW_SEALING and add F_SEAL_SHRINK",
            ));
        }
        let size = fs::fstat(&fd)?.st_size as u64;
        if bytes == 0 || bytes > size {
            return Err(io::Error::other(format!("it claims {bytes} bytes of a memfd of {size}")));
        }
        let bytes = bytes as usize;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), bytes, READ_WRITE, MapFlags::SHARED, fd, 0) }?;
        let mapping = Self { base: base as usize, bytes, is_locked: false };
        // Users' prompts, and most of the machine's memory, do not belong in a core dump.
        mapping.advise(0, bytes, Advice::LinuxDontDump).ok();
        Ok(mapping)
    }

    /// Zeroed memory of the sidecar's own. It costs nothing until it is touched.
    pub fn private(bytes: u64) -> io::Result<Self> {
        Self::anonymous(bytes, MapFlags::PRIVATE, &[Advice::LinuxHugepage])
    }

    /// The same for memory of which only a part will be used. Huge pages would take more than that.
    pub(super) fn sparse(bytes: u64) -> io::Result<Self> {
        let advice = [Advice::LinuxNoHugepage, Advice::LinuxDontDump, Advice::LinuxDontFork];
        Self::anonymous(bytes, MapFlags::PRIVATE | MapFlags::NORESERVE, &advice)
    }

    fn anonymous(bytes: u64, flags: MapFlags, advice: &[Advice]) -> io::Result<Self> {
        let bytes = bytes as usize;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, READ_WRITE, flags) }?;
        let mapping = Self { base: base as usize, bytes, is_locked: false };
        for advice in advice {
            mapping.advise(0, bytes, *advice).ok();
        }
        Ok(mapping)
    }

    /// Keeps each page out of swap from its first touch on. The whole mapping counts as locked.
    pub(super) fn lock(&mut self) -> io::Result<()> {
        // SAFETY: the range is ours, and locking does not change its contents.
        unsafe { mm::mlock_with(self.base as *mut c_void, self.bytes, MlockFlags::ONFAULT) }?;
        self.is_locked = true;
        Ok(())
    }

    /// Frees whole pages of the sidecar's own memory. For locked ones it needs Linux 5.18.
    pub(super) fn discard(&self, range: Range<u64>) -> rustix::io::Result<()> {
        let bytes = (range.end - range.start) as usize;
        let how = if self.is_locked { Advice::LinuxDontneedLocked } else { Advice::LinuxDontNeed };
        // SAFETY: `at` has checked the range, and no reference into a mapping is ever made.
        unsafe { mm::madvise(self.at(range.start, bytes).cast(), bytes, how) }
    }

    /// Faults the pages in now, so that no load pays for a first touch. Gives up at `deadline`.
    pub fn prefault(&self, deadline: Instant) {
        const STEP: usize = 32 << 20;
        for at in (0..self.bytes).step_by(STEP) {
            let range = at as u64..self.bytes.min(at + STEP) as u64;
            if Instant::now() > deadline || self.populate(range).is_err() {
                return;
            }
        }
    }

    /// Faults in a range that lies inside the mapping.
    pub(super) fn populate(&self, range: Range<u64>) -> rustix::io::Result<()> {
        let bytes = (range.end - range.start) as usize;
        self.advise(range.start as usize, bytes, Advice::LinuxPopulateWrite)
    }

    /// Copies `data` to `offset`. For workers, whose own pool this is.
    ///
    /// # Panics
    /// If the bytes do not lie inside the mapping.
    pub fn write(&self, offset: u64, data: &[u8]) {
        // SAFETY: `at` has checked the range, and no reference into a mapping is ever made.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), self.at(offset, data.len()), data.len()) }
    }

    /// Fills `data` from `offset`.
    ///
    /// # Panics
    /// If the bytes do not lie inside the mapping.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        // SAFETY: as in `write`.
        unsafe {
            ptr::copy_nonoverlapping(self.at(offset, data.len()), data.as_mut_ptr(), data.len())
        }
    }

    pub(super) fn span(&self) -> Span {
        Span { base: self.base, bytes: self.bytes as u64 }
    }

    pub(super) fn at(&self, offset: u64, bytes: usize) -> *mut u8 {
        let offset = offset as usize;
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "outside the mapping");
        (self.base + offset) as *mut u8
    }

    fn advise(&self, at: usize, bytes: usize, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and none of the advice used here changes its contents.
        unsafe { mm::madvise((self.base + at) as *mut c_void, bytes, advice) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever uses its addresses keeps it alive meanwhile.
        unsafe { mm::munmap(self.base as *mut c_void, self.bytes) }.ok();
    }
}

/// Makes a pool that a worker can share: a sealed memfd, and its mapping.
pub fn share_new(bytes: u64) -> io::Result<(OwnedFd, Mapping)> {
    let fd = fs::memfd_create("kvferry-pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&fd, bytes)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
    let mapping = Mapping::shared(&fd, bytes)?;
    Ok((fd, mapping))
}
