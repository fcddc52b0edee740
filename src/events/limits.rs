//! Bounds on what engines and subscribers can make a relay hold.
//! `docs/reference/events.md` lists them.

pub const RELAYS: usize = 1024;
pub const BATCH_BYTES: usize = 64 << 20;
pub const TOPIC_BYTES: usize = 1024;
/// What is kept for replay, and for subscribers that lag.
pub const LOG_BATCHES: usize = 65_536;
pub const LOG_BYTES: usize = 32 << 20;
/// How far the numbers count for llm-d before they start again.
pub const LAP_BATCHES: u64 = 131_072;
/// What is kept for snapshots.
pub const VIEW_BYTES: usize = 128 << 20;
/// The kept blocks that one relay announces. Their events have `VIEW_BYTES` of their own.
pub const KEPT_BLOCKS: usize = 1 << 20;
/// What the cache has kept and dropped, and the relays' thread has yet to hear of.
pub const NEWS_BLOCKS: usize = 1 << 20;
/// A worker's batches that wait for the relay's thread.
pub const INBOX_BYTES: usize = 32 << 20;
/// Of one relay, at each of its three outlets.
pub const SUBSCRIBERS: usize = 128;
pub const TOPICS_PER_SUBSCRIBER: usize = 64;
