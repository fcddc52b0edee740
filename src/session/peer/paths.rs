//! All the paths to one peer: which exist for each pair of devices, and which transport is in use.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use super::control::Control;
use crate::{
    handoff::{Address, Device, Failure, Reason},
    session::{
        ConnectError, Devices, FetchId, PathTraits, Scope, Support,
        action::{Context, Notice, PathId, PeerAction},
        path::{self, Path, PathView, State, Target},
    },
};

/// Pairs of one device here and one there. Two nodes of 16 GPUs have 289.
const MAX_PAIRS: usize = 1024;

struct Pair {
    /// In order of preference.
    paths: Vec<PathId>,
    /// The tier that was last announced.
    chosen: Option<usize>,
}

pub struct Paths {
    all: BTreeMap<PathId, Path>,
    pairs: BTreeMap<Devices, Pair>,
    /// Probing a fabric stops at this time, unless loads keep coming.
    wanted_until: Instant,
}

impl Paths {
    pub fn new(now: Instant) -> Self {
        Self { all: BTreeMap::new(), pairs: BTreeMap::new(), wanted_until: now }
    }

    pub fn get(&self, id: PathId) -> Option<&Path> {
        self.all.get(&id)
    }

    pub fn get_mut(&mut self, id: PathId) -> Option<&mut Path> {
        self.all.get_mut(&id)
    }

    /// The confirmations that are due, or with `all` every one that is held.
    pub fn take_confirmations(&mut self, all: bool) -> Vec<FetchId> {
        self.all.values_mut().flat_map(|path| path.confirmations.take(all)).collect()
    }

    pub fn views(&self) -> impl Iterator<Item = PathView> {
        self.all.values().filter_map(Path::view)
    }

    /// The paths between two devices, in order of preference.
    pub fn between(&self, devices: &Devices) -> Vec<&Path> {
        let ids = self.pairs.get(devices).into_iter().flat_map(|pair| &pair.paths);
        ids.filter_map(|id| self.all.get(id)).collect()
    }

    /// The other paths that are up, and that could carry what this one does.
    pub fn rivals(&self, id: PathId) -> Vec<&Path> {
        let Some(path) = self.all.get(&id) else { return Vec::new() };
        let mut rivals = self.between(&path.target.devices);
        rivals.retain(|rival| rival.id != id && rival.is_up());
        rivals
    }

    /// The paths that have something in flight, with their rates brought up to date.
    pub fn busy(&mut self, cx: &Context) -> Vec<PathId> {
        let busy = self.all.values_mut().filter(|path| path.controller.is_busy());
        let update = |path: &mut Path| {
            path.controller.received(cx, 0);
            path.id
        };
        busy.map(update).collect()
    }

    /// Makes sure that a pair of devices has its paths, and that those that are due are probed.
    pub fn prepare(
        &mut self,
        cx: &mut Context,
        control: &Control,
        devices: &Devices,
        support: Support,
        is_ahead: bool,
    ) -> Result<(), Failure> {
        self.keep_probing(cx);
        if self.pairs.contains_key(devices) {
            self.probe(cx, control);
            return Ok(());
        }
        let greeting = control.greeting.as_ref().filter(|_| self.pairs.len() < MAX_PAIRS);
        let sidecar = greeting.map(|greeting| greeting.sidecar).ok_or_else(|| {
            let address = control.address();
            let why =
                format!("the sidecar at {address} has named over {MAX_PAIRS} pairs of devices");
            Reason::Overloaded.because(why)
        })?;
        let mut paths = Vec::new();
        for (tier, transport) in cx.config.transports.clone().into_iter().enumerate() {
            let has_host = [&devices.ours, &devices.theirs].contains(&&Device::Host);
            if (transport.scope == Scope::Local) != (sidecar == cx.config.sidecar)
                || (transport.scope == Scope::Gpus && has_host)
            {
                continue;
            }
            let by_address = transport.scope == Scope::Address;
            for address in control.addresses().take(if by_address { usize::MAX } else { 1 }) {
                let is_same = |path: &&Path| path.tier == tier && path.target.address == *address;
                if let Some(shared) = self.all.values().find(is_same).filter(|_| by_address) {
                    paths.push(shared.id);
                    continue;
                }
                let target = Target {
                    sidecar,
                    peer: control.address().clone(),
                    address: address.clone(),
                    devices: devices.clone(),
                    support,
                };
                let mut path = Path::new(cx, tier, target);
                let verify = by_address && control.connected_address() != Some(address);
                path.connect(cx, control.connection(), verify, is_ahead);
                paths.push(path.id);
                self.all.insert(path.id, path);
            }
        }
        self.pairs.insert(devices.clone(), Pair { paths, chosen: None });
        self.announce_choices(cx);
        Ok(())
    }

    pub fn connected(
        &mut self,
        cx: &mut Context,
        id: PathId,
        result: Result<PathTraits, ConnectError>,
    ) {
        if let Some(path) = self.all.get_mut(&id) {
            path.connected(cx, result);
            self.announce_choices(cx);
        }
    }

    pub fn take_down(&mut self, cx: &mut Context, id: PathId, rest: Duration) {
        if let Some(path) = self.all.get_mut(&id) {
            path.go_down(cx, rest);
            self.announce_choices(cx);
        }
    }

    pub fn keep_probing(&mut self, cx: &mut Context) {
        self.wanted_until = cx.now + cx.config.timeouts.fabric_wanted;
        if self.pairs.values().any(|pair| pair.chosen.is_none()) {
            self.announce_choices(cx);
        }
    }

    pub fn probe_deadline(&self, cx: &Context) -> Option<Instant> {
        self.all.values().filter_map(|path| self.next_probe(cx, path)).min()
    }

    pub fn probe(&mut self, cx: &mut Context, control: &Control) {
        let is_due = |path: &&Path| self.next_probe(cx, path).is_some_and(|when| when <= cx.now);
        let due: Vec<_> = self.all.values().filter(is_due).map(|path| path.id).collect();
        for id in due {
            if let Some(path) = self.all.get_mut(&id) {
                path.connect(cx, control.connection(), true, false);
            }
        }
    }

    fn next_probe(&self, cx: &Context, path: &Path) -> Option<Instant> {
        let is_wanted = cx.now < self.wanted_until;
        if path.is_up() || !(is_wanted || path.transport.scope == Scope::Address) {
            return None;
        }
        path.probe_deadline(cx, !is_wanted || !self.rivals(path.id).is_empty())
    }

    /// The pairs none of whose paths works, each with the failure to report. The time is that in which
    /// they have all been failing, and is `None` if there is no path to wait for.
    pub fn hopeless(&self, cx: &Context) -> Vec<(Devices, Option<Range<Instant>>, Failure)> {
        let judge = |devices: &Devices| {
            let paths = self.between(devices);
            let mut all: Option<(Range<Instant>, Failure)> = None;
            for path in paths.iter().filter(|path| path.may_work()) {
                let (mut time, failure) = path.failing(cx)?;
                if let Some((others, _)) = all {
                    time = time.start.max(others.start)..time.end.min(others.end);
                }
                all = Some((time, failure));
            }
            Some(match all {
                Some((time, failure)) => (devices.clone(), Some(time), failure),
                None => {
                    let peer = &paths.first()?.target.peer;
                    (devices.clone(), None, no_transport(peer, &excuses(&paths)))
                }
            })
        };
        self.pairs.keys().filter_map(judge).collect()
    }

    pub fn close(&mut self, cx: &mut Context) {
        self.pairs.clear();
        std::mem::take(&mut self.all).into_keys().for_each(|id| cx.act(PeerAction::DropPath(id)));
    }

    /// Logs each pair whose transport has changed. No slow path is taken silently.
    fn announce_choices(&mut self, cx: &mut Context) {
        for pair in self.pairs.values_mut() {
            let paths: Vec<_> = pair.paths.iter().filter_map(|id| self.all.get(id)).collect();
            let tier = path::tier(cx, &paths).filter(|tier| pair.chosen != Some(*tier));
            let Some(first) = paths.iter().find(|path| Some(path.tier) == tier && path.is_up())
            else {
                continue;
            };
            let better: Vec<_> = paths.iter().copied().filter(|p| p.tier < first.tier).collect();
            let is_fallback = better.iter().any(|path| !matches!(path.state, State::Unsuitable(_)));
            pair.chosen = tier;
            if let Some(route) = first.route().filter(|_| first.transport.scope != Scope::Local) {
                let peer = first.target.peer.clone();
                let why = excuses(&better);
                cx.act(PeerAction::Notice(Notice::Chose { peer, route, why, is_fallback }));
            }
        }
    }
}

fn excuses(paths: &[&Path]) -> String {
    let mut excuses: Vec<_> = paths.iter().map(|path| path.excuse()).collect();
    excuses.dedup();
    excuses.join(", and ")
}

/// `why` says what rules each transport out.
pub fn no_transport(peer: &Address, why: &str) -> Failure {
    Reason::TransportError.because(format!(
        "no transport suits both this sidecar and the one at {peer}: {why}; mend the fabric, or use \
         --transport auto on both"
    ))
}
