//! Every timer of reuse: its name, its value, and what it costs.
//!
//! A request can always compute what it does not get, so these are far shorter than a handoff's.

use std::time::Duration;

/// The keys that a sidecar is given one lookup timeout for, which are those of 32,768 tokens.
const KEYS_PER_TIMEOUT: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// It is `--lookup-timeout`, from which [`Self::answer`] follows.
    lookup: Duration,
    /// How long a question may wait to be sent, behind others that their sidecar is answering.
    pub(super) turn: Duration,
    /// How long a round may wait for a source from which no bytes come. It leaves time to connect a
    /// path, and to replace a connection that has died while it was idle.
    pub(super) first_byte: Duration,
    /// The least time between two looks at such a round. A round that queues is looked at this often.
    pub(super) review: Duration,
    /// How long a sidecar that does not answer is left alone at first. A try costs little, and the
    /// cause is often a short pause.
    pub(super) first_silent_rest: Duration,
    /// The same for one that answers and does not deliver, whose try costs a whole `first_byte`.
    pub(super) first_barren_rest: Duration,
    /// Each try doubles a rest up to this, which is how long a mended source may go unused.
    pub(super) longest_rest: Duration,
    /// How often a sidecar of `--reuse-from` is probed, so that no request has to find it silent.
    pub(super) probe: Duration,
    /// The same for one that has failed, which is how long it may go unused once it is back.
    pub(super) probe_of_failed: Duration,
}

impl Timing {
    pub fn new(lookup_timeout: Duration) -> Self {
        Self {
            lookup: lookup_timeout,
            turn: lookup_timeout * 50,
            first_byte: lookup_timeout * 5,
            review: lookup_timeout / 2,
            first_silent_rest: Duration::from_millis(250),
            first_barren_rest: Duration::from_secs(2),
            longest_rest: Duration::from_secs(30),
            probe: Duration::from_secs(1),
            probe_of_failed: Duration::from_millis(250),
        }
    }

    /// How long a sidecar has for a question that leaves it with so many keys to answer. Long prompts
    /// take longer to send, come back behind their own fetches' bytes, and have more to gain.
    pub(super) fn answer(&self, keys: usize) -> Duration {
        self.lookup * keys.div_ceil(KEYS_PER_TIMEOUT) as u32
    }

    /// What is left of that time for a sidecar that keeps failing, since each try delays a request.
    pub(super) fn doubted(&self, answer: Duration) -> Duration {
        answer / 8
    }
}
