//! Holds, releases and queries: the calls that each makes, and when they are repeated.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use super::action::{Action, Context};
use crate::{
    handoff::{Address, Failure, Reason, limits},
    session::{
        Reply, Request,
        action::{CallId, JobId},
        deadlines::Deadlines,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Hold,
    /// It is tried again for a TTL, after which the lease has expired anyway.
    Release,
    /// Somebody is waiting to hear how it went.
    Once,
    /// The end of a session that its producer may not have heard of. No driver knows this job.
    Farewell,
}

struct Job {
    kind: Kind,
    request: Request,
    until: Instant,
    is_wide: bool,
    calls: Vec<CallId>,
    unfinished: usize,
    result: Result<Reply, Failure>,
}

struct Call {
    job: JobId,
    is_hold: bool,
    address: Address,
    failures: u32,
    /// Whether a peer has it. Otherwise it waits for its timer.
    is_out: bool,
}

/// A call for a peer to make.
pub(super) struct Due {
    pub id: CallId,
    pub address: Address,
    pub request: Request,
    pub is_wide: bool,
}

#[derive(Default)]
pub(super) struct Calls {
    jobs: BTreeMap<JobId, Job>,
    calls: BTreeMap<CallId, Call>,
    /// How many of the calls are holds'. Releases have room of their own, which holds cannot use up.
    holding: usize,
    timers: Deadlines<CallId>,
    pub due: VecDeque<Due>,
}

impl Calls {
    pub fn start(
        &mut self,
        cx: &mut Context,
        kind: Kind,
        request: Request,
        addresses: Vec<Address>,
        is_wide: bool,
    ) -> JobId {
        let id = JobId(cx.next_id());
        let is_hold = kind == Kind::Hold;
        let lease = cx.config.lease;
        let until = cx.now + if is_hold { lease.max_age + lease.ttl } else { lease.ttl };
        let calls = Vec::new();
        let result = Ok(Reply::Nothing);
        // Queries may be lost, so they leave room for releases.
        let is_minor = is_wide || !request.is_about_a_lease();
        let mut job = Job { kind, request, until, is_wide, calls, unfinished: 0, result };
        let room = if is_minor { limits::CALLS / 8 } else { limits::CALLS };
        if self.count(is_hold) + addresses.len() > room {
            job.result = Err(Reason::Overloaded.because(format!(
                "this sidecar is at its limit of {room} such calls to other sidecars"
            )));
        } else {
            for address in addresses {
                let call = CallId(cx.next_id());
                self.holding += usize::from(is_hold);
                self.calls
                    .insert(call, Call { job: id, is_hold, address, failures: 0, is_out: false });
                job.calls.push(call);
            }
        }
        job.unfinished = job.calls.len();
        let calls = job.calls.clone();
        self.jobs.insert(id, job);
        calls.into_iter().for_each(|call| self.send(call));
        self.end_if_finished(cx, id);
        id
    }

    /// Stops a hold. A renewal that is already out is left to end by itself.
    pub fn cancel(&mut self, id: JobId) {
        for call in self.jobs.remove(&id).into_iter().flat_map(|job| job.calls) {
            if self.calls.get(&call).is_some_and(|call| !call.is_out) {
                self.remove(call);
            }
        }
    }

    /// Returns the call's job, if that has now ended.
    pub fn answered(
        &mut self,
        cx: &mut Context,
        id: CallId,
        result: Result<Reply, Failure>,
    ) -> Option<JobId> {
        // With the table half full, new releases matter more than old ones to peers that are down.
        let has_room = self.count(false) < limits::CALLS / 2;
        let call = self.calls.get_mut(&id)?;
        let job_id = call.job;
        let Some(job) = self.jobs.get_mut(&job_id) else {
            self.remove(id);
            return None;
        };
        call.is_out = false;
        call.failures = if result.is_ok() { 0 } else { call.failures + 1 };
        let timeouts = &cx.config.timeouts;
        let again = match (&result, job.kind) {
            (Ok(Reply::Renewed(ttl)), Kind::Hold) => Some(timeouts.renewal(*ttl)),
            (Ok(_), _) | (_, Kind::Once) => None,
            (Err(why), _)
                if matches!(why.reason, Reason::PeerNotAllowed | Reason::Incompatible) =>
            {
                None
            }
            // A ticket of dead addresses must not keep the sidecar dialling for a TTL.
            (Err(why), kind)
                if why.reason == Reason::PeerUnreachable
                    && (job.is_wide || kind == Kind::Farewell) =>
            {
                None
            }
            (Err(_), kind) if kind != Kind::Hold && !has_room => None,
            (Err(_), _) => Some(timeouts.call_retry(call.failures)),
        };
        match again.and_then(|wait| cx.now.checked_add(wait)).filter(|when| *when < job.until) {
            Some(when) => self.timers.arm(id, when),
            None => {
                job.unfinished -= 1;
                if job.result.is_ok() {
                    job.result = result;
                }
                self.remove(id);
                self.end_if_finished(cx, job_id);
            }
        }
        (!self.is_running(job_id)).then_some(job_id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline()
    }

    pub fn tick(&mut self, cx: &Context) {
        self.timers.take_due(cx.now).into_iter().for_each(|id| self.send(id));
    }

    pub fn is_running(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    fn count(&self, of_holds: bool) -> usize {
        if of_holds { self.holding } else { self.calls.len() - self.holding }
    }

    fn send(&mut self, id: CallId) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let Some(job) = self.jobs.get(&call.job) else { return };
        call.is_out = true;
        let address = call.address.clone();
        self.due.push_back(Due { id, address, request: job.request.clone(), is_wide: job.is_wide });
    }

    fn remove(&mut self, id: CallId) {
        self.timers.remove(id);
        if self.calls.remove(&id).is_some_and(|call| call.is_hold) {
            self.holding -= 1;
        }
    }

    fn end_if_finished(&mut self, cx: &mut Context, id: JobId) {
        if self.jobs.get(&id).is_some_and(|job| job.unfinished == 0)
            && let Some(job) = self.jobs.remove(&id).filter(|job| job.kind != Kind::Farewell)
        {
            cx.act(Action::EndJob(id, job.result));
        }
    }
}
