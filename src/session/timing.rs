//! Every timer of the sessions and their paths: its name, its value, and what it costs.
//!
//! Most follow from two times. `stall` is how long a peer may be silent before its loads fail, and
//! `patience` is the shortest silence that is acted on. A peer's slow answers stretch the silences.

use std::time::Duration;

/// Loopback and a data centre answer in far less, and a busy machine's scheduler rarely takes more.
const PATIENCE: Duration = Duration::from_millis(50);

macro_rules! timeouts {
    (|$stall:ident, $patience:ident| $($(#[$doc:meta])+ $name:ident = $value:expr;)+) => {
        #[derive(Clone, Copy, Debug)]
        pub struct Timeouts {
            /// A session or a call that hears nothing for this long fails. It is `--stall-timeout`.
            pub $stall: Duration,
            /// The least wait for any answer. A shorter one fails over sooner, with more false alarms.
            pub $patience: Duration,
            $($(#[$doc])+ pub $name: Duration,)+
        }

        impl Timeouts {
            pub fn with_patience($stall: Duration, $patience: Duration) -> Self {
                $(let $name = $value;)+
                Self { $stall, $patience, $($name),+ }
            }
        }
    };
}

timeouts! { |stall, patience|
    /// The first wait before a retry. Each failure doubles it, up to a limit for each kind of retry.
    first_retry = patience / 5;

    // Sessions

    /// The longest time between a producer's heartbeats. Each costs a message each way.
    heartbeat = stall / 4;
    /// No peer's settings make heartbeats or renewals more frequent than this.
    shortest_period = Duration::from_millis(5);
    /// A stream that misses two heartbeats is replaced, in time for its session to resume.
    stream_silence = heartbeat * 5 / 2;
    /// How often such a session looks whether its peer has a connection again.
    stream_recheck = stall / 16;
    /// How often a producer dials a consumer whose streams have broken, to see whether it is dead.
    consumer_probe = patience * 5;
    /// The longest wait before a hold or a release is sent again. The lease stays pinned meanwhile.
    longest_call_retry = patience * 40;

    // The control connection

    /// How often a connection in use is pinged, if nothing is moving or unacknowledged.
    idle_ping = patience * 10;
    /// A slower answer counts as this slow, since a pause of the peer says nothing of its next one.
    longest_round_trip = stall / 16;
    /// The longest wait between two rounds of dials, and so for a peer's return to be noticed.
    longest_redial = patience * 2;
    /// While first dials are scarce, one that has hung this long makes way for a peer that waits. A
    /// peer that has had turns before waits twice as long for each.
    first_dial_turn = patience * 4;
    /// A connection that lasts this long has proved itself, and its successor is dialled at once.
    connection_trial = patience * 4;
    /// A known peer whose addresses all refuse for this long is gone. It outlasts a proxy's reload.
    refusal = (patience * 12).min(stall / 2);
    /// A peer that is unheard for this long, beyond its usual answer, has paused. Its paths then get
    /// a while to catch up.
    pause = patience * 2;
    /// How long an unused peer keeps its connections and endpoints.
    idle_peer = Duration::from_secs(300);

    // The silence of a path

    /// How often the paths that have work are examined. It adds to each silence below.
    path_review = patience / 2;
    /// For a stream that another path can take over at once, so that a false alarm costs little.
    twin_silence = patience * 2;
    /// For any other stream. A false alarm costs new connections.
    lone_silence = patience * 3;
    /// For one connection that has begun its answer. On a crowded link it may wait long for its turn.
    answer_silence = stall / 4;
    /// For a read or a write, which shows no progress until its whole chunk has arrived.
    chunk_silence = (stall / 10).max(lone_silence);
    /// For a new endpoint's first read, which has its connections to make.
    first_read_silence = stall / 5;
    /// For its first write. Starting again starts the connecting again, so that is tried only once.
    first_write_silence = stall / 2;
    /// However slow a path has been, its silence is stretched no further than this.
    longest_silence = stall / 3;
    /// A pull with no slot after this long counts as queued, since a gather is far quicker. Only the
    /// reported phases depend on it.
    slot_wait = patience * 2;

    // Paths that are not in use

    /// How long loads wait for a better path: a faster one at its first connect, or one that has not
    /// damaged their range.
    better_path = stall / 2;
    /// The longest wait between probes of a path that is all that its loads have.
    longest_lone_probe = patience * 4;
    /// The same for an address, whose probe costs a connection. A path that crawls rests this long.
    longest_address_probe = patience * 20;
    /// The same for a fabric, whose probe costs an endpoint.
    longest_fabric_probe = patience * 60;
    /// A fabric is probed only for this long after the last load.
    fabric_wanted = stall * 4;
    /// A probe that greets a sidecar is given up after this, since the kernel's retries soon grow rare.
    greeting_probe = Duration::from_secs(2);

    // Rates

    /// A busy machine reads its fetches' meters this often. Each reading visits all of them.
    meter_reading = Duration::from_millis(2);
    /// The time over which a path's rate is averaged. A shorter one follows bursts.
    rate_memory = patience;
    /// A path that has been idle for this long is measured again, which may delay one load's end.
    stale_rate = patience * 20;
    /// A window follows the highest rate of one to two such periods, so it shrinks no sooner.
    peak_memory = patience * 10;
    /// What each of several paths may have queued. More would be lost with the path.
    path_queue = patience / 2;
    /// The longest turn of one stream on a slow path, for which all others wait.
    turn = Duration::from_millis(100);
}

impl Timeouts {
    /// A short stall timeout shortens the patience, to leave room for some retries.
    pub fn new(stall: Duration) -> Self {
        Self::with_patience(stall, (stall / 8).clamp(Duration::from_millis(1), PATIENCE))
    }

    /// The wait after so many failures in a row.
    pub(super) fn backoff(&self, failures: u32, longest: Duration) -> Duration {
        (self.first_retry * (1 << failures.min(12))).min(longest)
    }

    /// How often a lease is renewed, so that it outlives the loss of one renewal.
    pub(super) fn renewal(&self, ttl: Duration) -> Duration {
        (ttl / 3).max(self.shortest_period)
    }

    /// The wait before a call is made again. Its peer's dials have had the shorter waits already.
    pub(super) fn call_retry(&self, failures: u32) -> Duration {
        self.backoff(failures + 3, self.longest_call_retry)
    }

    /// How long a stream with a twin may be silent. Bytes follow each other closely, so only the
    /// round trip can excuse a gap in them. `caution` counts the path's recent false alarms.
    pub(super) fn beside_twin(&self, round_trip: Duration, caution: u32) -> Duration {
        self.twin_silence.max(round_trip * 3) * (1 << caution.min(2))
    }

    /// Stretches any other silence to what answers take on its `path` and on the `control`
    /// connection, and doubles it for each recent false alarm.
    pub(super) fn stretched(
        &self,
        silence: Duration,
        path: Duration,
        control: Duration,
        caution: u32,
    ) -> Duration {
        let usual = silence.max(path).max(control * 2);
        (usual * (1 << caution.min(8))).min(silence.max(self.longest_silence))
    }

    /// How long a path that may be silent for `silence` gets to catch up after a pause of its peer.
    pub(super) fn catch_up(silence: Duration) -> Duration {
        silence / 2
    }

    /// For how long a path may have work in flight, unless it needs more to stay full.
    pub(super) fn short_queue(&self, round_trip: Duration) -> Duration {
        self.path_queue + round_trip * 2
    }

    /// How long a ping may go unanswered before its connection gets rivals. On a slow link it queues
    /// behind large messages, which each rival would begin again. So once two connections in a row
    /// have been `outrun`, the wait doubles for each.
    pub(super) fn pong(&self, answer: Duration, outrun: u32) -> Duration {
        (answer * (1 << outrun.saturating_sub(1).min(8))).min(answer.max(self.longest_silence))
    }

    /// How long a dial may hang before it gets company, if the peer's answers take up to `answer`.
    pub(super) fn hung_dial(&self, answer: Duration) -> Duration {
        (answer * 5).min(self.stall / 4)
    }
}
