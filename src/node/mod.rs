//! The driver: it runs the state machines of `session` against ranks, peers, transports and the
//! clock. It decides nothing, and names no transport.

mod cache;
mod connection;
mod consumer;
mod drain;
mod driver;
mod fleet;
mod gauges;
mod greeting;
mod history;
mod holders;
mod keeping;
mod lending;
mod links;
mod lookup;
mod metrics;
mod notices;
mod peer;
mod producer;
mod rank;
mod reuse_metrics;
mod savings;
mod services;
mod settings;
mod shelves;
mod sidecar;
mod survey;
mod watchdog;

pub use drain::GRACE_PERIODS;
pub use metrics::{METRICS, Refusal};
pub use producer::{Caller, Inbound};
pub use rank::{AttachError, Attachment, Breach, Brought, Outbox, outbox};
pub use settings::Settings;
pub use sidecar::Node;
pub use survey::{Survey, SurveyedPath};
