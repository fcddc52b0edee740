//! Every timer of the transports: its name, its value, and what it costs.
//!
//! None of them judges a path, which is for `session::timing`. `stall` is `--stall-timeout`.

use std::time::Duration;

// Connections between sidecars

/// How long a path may spend on what only speeds up its first fetch. A load may come meanwhile.
pub(super) fn preparation(stall: Duration) -> Duration {
    stall / 4
}

/// How long a socket that was dialled ahead is kept. The peer closes it after `stall` of silence.
pub(super) fn spare_socket(stall: Duration) -> Duration {
    stall / 4
}

/// How often a blocked write looks whether the peer has taken any bytes. It adds to `stall`.
pub(super) fn drain_check(stall: Duration) -> Duration {
    stall / 8
}

/// The time before and between the kernel's probes of a quiet connection. It counts in whole seconds.
pub(super) fn kernel_probe(stall: Duration) -> Duration {
    stall.clamp(Duration::from_secs(1), Duration::from_secs(60))
}

/// So many of the kernel's probes go unanswered before it closes a connection, ours or UCX's.
pub(super) const KERNEL_PROBES: u32 = 3;

/// How long bytes may stay unacknowledged, which is as long as the probes would take.
pub(super) fn unacknowledged(stall: Duration) -> Duration {
    (kernel_probe(stall) * (KERNEL_PROBES + 1)).max(stall)
}

/// How often the certificates' files are read again, and so how late a new one is used.
pub(super) const CERTIFICATE_RELOAD: Duration = Duration::from_secs(1);

// The producer's end of `tcp`

/// Longer than consumers keep an idle peer, so that they close first.
pub(super) const IDLE_CONNECTION: Duration = Duration::from_secs(900);
/// The longest that a fetch goes unanswered while it waits for a slot or for its session. It is well
/// below the least silence that a consumer acts on.
pub(super) const KEEP_ALIVE: Duration = Duration::from_millis(25);

// Descriptors

/// By then a peer has connected, and the descriptors that it was promised count as open.
pub(super) const PROMISE_TIME: Duration = Duration::from_secs(2);
/// Promises this close together are kept as one, which bounds their number.
pub(super) const PROMISE_GRAIN: Duration = Duration::from_millis(50);

// Starting NIXL

/// A start takes seconds on a node with many NICs and GPUs. After this it is taken to hang.
pub(super) const START_TIME: Duration = Duration::from_secs(120);
/// How long a NIC may take to connect to itself and read a GPU's slot. After this the GPU goes through
/// host slots for good, and its first attach has waited this long.
pub(super) const GPUDIRECT_READ: Duration = Duration::from_secs(10);
/// The same for a second read, which is made only where `UCX_PROTOS` allows emulation.
pub(super) const UNAIDED_READ: Duration = Duration::from_secs(2);
/// How often the process that tries NIXL is looked at. It adds to the sidecar's start.
pub(super) const TRIAL_CHECK: Duration = Duration::from_millis(2);
/// The wait for a turn at UCX's ports, which is far longer than all of a machine's agents take.
pub(super) const PORT_LOCK_TIME: Duration = Duration::from_secs(30);
/// How often that turn is asked for. It adds to the start of each agent that had to wait.
pub(super) const PORT_LOCK_RETRY: Duration = Duration::from_millis(5);

// Polling NIXL, which has no completion event

/// A lone transfer is somebody's latency, so it is polled this often.
pub(super) const LONE_POLL: Duration = Duration::from_micros(20);
/// With several in flight, or with peers reading, a longer pause lets each call do more.
pub(super) const BUSY_POLL: Duration = Duration::from_micros(100);
/// The pause grows to this while no transfer ends. An idle agent is polled at this pace.
pub(super) const IDLE_POLL: Duration = Duration::from_millis(40);

/// The pause between polls, which makes a slow transfer at most an eighth later.
pub(super) fn poll_pause(in_flight: usize, since_last_event: Duration) -> Duration {
    match in_flight {
        0 => IDLE_POLL,
        1 => (since_last_event / 8).clamp(LONE_POLL, IDLE_POLL),
        _ => (since_last_event / 8).clamp(BUSY_POLL, IDLE_POLL),
    }
}

// UCX

/// Its progress thread wakes on events. This is only its fallback, and 0 would make it spin.
pub(super) const UCX_PROGRESS: Duration = Duration::from_millis(100);
/// The quiet before the kernel probes one of its TCP connections.
pub(super) const UCX_FIRST_PROBE: Duration = Duration::from_secs(4);
/// The time between those probes. With the above, a vanished host is noticed in 10 s.
pub(super) const UCX_NEXT_PROBE: Duration = Duration::from_secs(2);

// libfabric

/// Its progress thread has no events, and sleeps for this whenever it has found nothing to do.
pub(super) const LIBFABRIC_PROGRESS: Duration = Duration::from_micros(100);
/// How long a new peer waits for the first scout. A healthy greeting is far shorter, and a spare
/// scout costs an agent's start.
pub(super) const SCOUT_WAIT: Duration = Duration::from_millis(100);
/// A greeting that is not answered holds an agent for a minute, so the next is this much later.
pub(super) const REST_AFTER_NO_ANSWER: Duration = Duration::from_secs(600);
/// How often a liveness check looks whether the thread that it waits for has begun a greeting.
pub(super) const GREETING_CHECK: Duration = Duration::from_millis(100);
