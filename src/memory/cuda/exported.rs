//! A GPU pool from the worker's side, for `kvferry demo` and `kvferry bench`.

use super::{
    buffer::Buffer,
    context::{self, Context},
    driver::{Error, cu},
    import::Import,
};

/// Zeroed GPU memory that a sidecar in another process can map. Every call returns only once the
/// GPU has finished, so its pages are ready to lend.
pub struct Exported {
    buffer: Buffer,
    handle: [u8; 64],
}

impl Exported {
    /// Allocates on the first visible GPU.
    pub fn new(bytes: u64) -> Result<Self, String> {
        let gpu = context::visible()?.into_iter().next().ok_or("no GPU is visible")?;
        let context = Context::retain(gpu)?;
        let make = || {
            let buffer = Buffer::allocate(&context, bytes)?;
            // SAFETY: the range is the buffer, whose making has bound the context.
            unsafe {
                cu!(cuMemsetD8_v2(buffer.address, 0, bytes as usize))?;
                cu!(cuCtxSynchronize())?;
            }
            Ok(Self { handle: buffer.export()?, buffer })
        };
        make().map_err(|error: Error| {
            format!("cannot make a pool of {bytes} bytes on {}: {error}", context.gpu.uuid)
        })
    }

    /// What a sidecar needs to map it.
    pub fn describe(&self) -> Import<'_> {
        let (gpu, bytes) = (&self.buffer.context.gpu.uuid, self.buffer.bytes);
        Import { gpu, handle: &self.handle, offset: 0, bytes, pid: std::process::id() }
    }

    pub fn upload(&self, offset: u64, data: &[u8]) -> Result<(), String> {
        let to = self.locate(offset, data.len())?;
        // SAFETY: the range is within the buffer.
        unsafe { self.buffer.context.upload(to, data) }.map_err(|error| error.to_string())
    }

    pub fn download(&self, offset: u64, data: &mut [u8]) -> Result<(), String> {
        let from = self.locate(offset, data.len())?;
        // SAFETY: the range is within the buffer.
        unsafe { self.buffer.context.download(from, data) }.map_err(|error| error.to_string())
    }

    fn locate(&self, offset: u64, bytes: usize) -> Result<u64, String> {
        match offset.checked_add(bytes as u64) {
            Some(end) if end <= self.buffer.bytes => Ok(self.buffer.address + offset),
            _ => Err(format!("{bytes} bytes at {offset} are outside the pool")),
        }
    }
}
