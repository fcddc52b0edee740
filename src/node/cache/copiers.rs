//! The threads that fill the cache. They run only when nothing else wants to.

use std::{io, thread};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::{Mutex, MutexGuard},
};

use crate::{cache::Shard, handoff::Failure, node::driver::panicked, reuse::Key};

/// The lowest priority that needs no privilege.
const NICE: i32 = 19;
const TURNS: usize = 64;

pub(in crate::node) struct Copiers {
    handle: Handle,
    runtime: Option<Runtime>,
    turns: [Mutex<()>; TURNS],
}

impl Copiers {
    pub fn start() -> io::Result<Self> {
        // One thread keeps up with two GPUs' prefill.
        let threads = (thread::available_parallelism().map_or(1, usize::from) / 4).clamp(1, 8);
        let be_nice = || {
            rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE).ok();
        };
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("keep")
            .on_thread_start(be_nice)
            .enable_time()
            .build()?;
        let turns = std::array::from_fn(|_| Mutex::new(()));
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime), turns })
    }

    /// Ranks with the same shard, as under MLA, share the same blocks at the same time. They take
    /// turns, so that only the first copies them.
    pub async fn turn(&self, shard: &Shard, last: Key) -> MutexGuard<'_, ()> {
        self.turns[(usize::from(last.0[0]) + shard.id.spread()) % TURNS].lock().await
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, Failure> {
        self.handle.spawn(work).await.map_err(|_| panicked())?
    }
}

impl Drop for Copiers {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
