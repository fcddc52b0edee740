//! What computed a rank's pages: its weights, and every setting that decides a page.
//!
//! Two ranks exchange pages only if their identities are equal. Loads carry just the digest, and the
//! whole is sent only to explain a mismatch.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Write},
};

use sha2::{Digest as _, Sha256};

use super::{Failure, Reason, limits};

/// A mismatch names this many settings, and counts the rest.
const SHOWN_SETTINGS: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("model must name the weights, in 1 to {} bytes", limits::NAME_BYTES)]
    Model,
    #[error("settings has {0} entries; the limit is {limit}", limit = limits::SETTINGS)]
    TooMany(usize),
    #[error(
        "the name or the value of the setting {0:?} has over {limit} bytes; give a digest of it",
        limit = limits::SETTING_BYTES
    )]
    TooLong(String),
}

/// The digest of an [`Identity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdentityId(pub [u8; 32]);

/// Enough of it for a person to tell two apart.
impl fmt::Display for IdentityId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..8].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Debug)]
pub struct Identity {
    id: IdentityId,
    model: String,
    settings: BTreeMap<String, String>,
}

impl Identity {
    pub fn new(model: String, settings: BTreeMap<String, String>) -> Result<Self, IdentityError> {
        if !(1..=limits::NAME_BYTES).contains(&model.len()) {
            return Err(IdentityError::Model);
        }
        if settings.len() > limits::SETTINGS {
            return Err(IdentityError::TooMany(settings.len()));
        }
        let mut hash = Sha256::new_with_prefix("kvferry identity");
        let mut add = |text: &str| {
            hash.update((text.len() as u64).to_le_bytes());
            hash.update(text);
        };
        add(&model);
        for (name, value) in &settings {
            if name.len().max(value.len()) > limits::SETTING_BYTES {
                return Err(IdentityError::TooLong(name.chars().take(64).collect()));
            }
            add(name);
            add(value);
        }
        Ok(Self { id: IdentityId(hash.finalize().into()), model, settings })
    }

    /// The identity of pages that have outlived their engine, of which only the digest is known.
    pub fn of_id(id: IdentityId) -> Self {
        Self { id, model: String::new(), settings: BTreeMap::new() }
    }

    pub fn id(&self) -> IdentityId {
        self.id
    }

    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn settings(&self) -> &BTreeMap<String, String> {
        &self.settings
    }

    /// Why this consumer cannot load from a producer with another identity.
    pub fn mismatch(&self, producer: Option<&Self>) -> Failure {
        let producer = producer.filter(|producer| producer.id != self.id);
        let Some(producer) = producer else {
            return Reason::Incompatible.because(
                "the producer has another identity, and has not said how it differs; compare \
                 `kvferry status --json` of both sidecars",
            );
        };
        let mut parts = Vec::new();
        if producer.model != self.model {
            let models = both(Some(&producer.model), Some(&self.model));
            parts.push(format!("the weights differ: for model {models}"));
        }
        let values = |name: &String| (producer.settings.get(name), self.settings.get(name));
        let mut names: BTreeSet<_> = producer.settings.keys().chain(self.settings.keys()).collect();
        names.retain(|name| values(name).0 != values(name).1);
        parts.extend(names.iter().take(SHOWN_SETTINGS).map(|name| {
            let (theirs, ours) = values(name);
            format!("the setting {} differs: {}", Quoted(Some(name)), both(theirs, ours))
        }));
        if names.len() > SHOWN_SETTINGS {
            parts.push(format!("so do {} more", names.len() - SHOWN_SETTINGS));
        }
        Reason::Incompatible.because(parts.join("; ") + "; pair only engines that compute alike")
    }
}

fn both(producer: Option<&String>, consumer: Option<&String>) -> String {
    format!("the producer has {} and the consumer has {}", Quoted(producer), Quoted(consumer))
}

/// A worker's text, on one line. Values are often JSON, so their own quotes are left as they are.
struct Quoted<'a>(Option<&'a String>);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(text) = self.0 else { return f.write_str("it unset") };
        f.write_char('`')?;
        for char in text.chars() {
            match char {
                '"' | '\'' => f.write_char(char)?,
                _ => write!(f, "{}", char.escape_debug())?,
            }
        }
        f.write_char('`')
    }
}
