//! Whether the engines at the peers could hand off to or from those here, by the checks of a load.

use std::collections::BTreeMap;

use prost::Message;

use super::finding::{Finding, Verdict, ok};
use crate::{
    handoff::{Address, Failure, Identity, Reason, Role},
    layout::{self, Incompatible, Layout, Need, Tokens},
    wire::{self, pb},
};

pub const CHECK: &str = "engines";
/// Long enough to reach every kind of cache. The verdict does not depend on it.
const PROMPT: Tokens = Tokens(4096);

struct Engine {
    role: Role,
    num_ranks: u32,
    /// Those on the sidecars that were asked.
    ranks: BTreeMap<u32, (Identity, Layout)>,
    /// Set if it has a rank on a `--peer`.
    peer: Option<Address>,
}

#[derive(Default)]
pub(super) struct Engines(BTreeMap<String, Engine>);

impl Engines {
    /// Takes the ranks of a peer, or with none those of a sidecar of this machine.
    pub fn add(&mut self, list: pb::RankList, peer: Option<&Address>) -> anyhow::Result<()> {
        for one in list.ranks {
            let role = one.role.parse().map_err(anyhow::Error::msg)?;
            let identity = Identity::new(one.model, one.settings)?;
            let layout =
                wire::layout(pb::Layout::decode(one.layout)?)?.and_made_with(one.made_with)?;
            let new = Engine { role, num_ranks: one.num_ranks, ranks: BTreeMap::new(), peer: None };
            let engine = self.0.entry(one.engine_id).or_insert(new);
            engine.ranks.insert(one.rank, (identity, layout));
            engine.peer = engine.peer.take().or(peer.cloned());
        }
        Ok(())
    }

    /// One for each engine at a peer. A node may serve several models, so one match is enough.
    pub fn findings(&self) -> Vec<Finding> {
        let remote = self.0.iter().filter_map(|(id, one)| Some((id, one, one.peer.as_ref()?)));
        let findings: Vec<_> = remote.map(|(id, one, peer)| self.finding(id, one, peer)).collect();
        if findings.is_empty() {
            let fix = "run this again once the engines have started";
            return vec![Verdict::Note.of(CHECK, "no engine is attached to a peer", fix)];
        }
        findings
    }

    fn finding(&self, id: &str, engine: &Engine, peer: &Address) -> Finding {
        let name = format!("engine {:?} at {peer}", wire::text_for_logs(id));
        let others = || self.0.iter().filter(|(other, _)| *other != id);
        let mut refusal = None;
        for (other_id, other) in others() {
            let other_id = wire::text_for_logs(other_id);
            for (verb, producer, consumer) in
                [("hand off to", engine, other), ("load from", other, engine)]
            {
                if !(producer.role.may_offer() && consumer.role.may_load()) {
                    continue;
                }
                match compare(producer, consumer) {
                    Ok(()) => return ok(CHECK, format!("{name} can {verb} {other_id:?}")),
                    Err(why) => refusal.get_or_insert(format!(
                        "{name} cannot {verb} {other_id:?}: {}",
                        why.message
                    )),
                };
            }
        }
        match refusal {
            Some(refusal) => Verdict::Fail.explained(CHECK, &refusal),
            None if others().next().is_some() => Verdict::Warn.of(
                CHECK,
                format!("{name} is a {}, and so is every other that was found", engine.role),
                "give prefill the role kv_producer, and decode kv_consumer",
            ),
            None => Verdict::Note.of(
                CHECK,
                format!("{name} has no other to be compared with"),
                "give --socket for the sidecar here, or a second --peer",
            ),
        }
    }
}

fn compare(producer: &Engine, consumer: &Engine) -> Result<(), Failure> {
    let sources: Vec<_> = producer.ranks.values().map(|(_, layout)| layout).collect();
    let is_whole = sources.len() == producer.num_ranks as usize;
    for (&rank, (identity, layout)) in &consumer.ranks {
        let mut theirs = producer.ranks.values().map(|(identity, _)| identity);
        if let Some(other) = theirs.find(|other| other.id() != identity.id()) {
            return Err(identity.mismatch(Some(other)));
        }
        let need = Need { layout, num_tokens: PROMPT, cached: Tokens(0), rank, salt: 0 };
        match layout::assign(&need, &sources) {
            // The rest may be on a sidecar that was not asked.
            Err(Incompatible::Missing(_)) if !is_whole => {}
            result => drop(result.map_err(|why| Reason::Incompatible.because(why))?),
        }
    }
    Ok(())
}
