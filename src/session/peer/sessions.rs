//! What a peer does for its sessions: it opens and ends them, and tells their loads what happens.

use std::net::IpAddr;

use super::{
    machine::{Machine, Mail},
    scheduler::Update,
    session::{Phase, Session},
};
use crate::{
    handoff::{Address, Failure, Reason, Release, SessionId},
    layout::Tokens,
    session::{
        Envelope, Opened, Request, SessionKey, ToConsumer, ToProducer,
        action::{Context, PeerAction, StreamId},
        channel::Gap,
        load::{Accepted, Load, Wants},
    },
};

/// For each crowd of this many sessions, one of them may go unheard for one more stall timeout.
const SESSIONS_PER_STALL: usize = 512;

impl Machine {
    pub fn add_session(&mut self, cx: &mut Context, session: Session) {
        // It may have retired since the consumer chose it.
        if self.is_retired {
            return self.mail.push(Mail::Moved(vec![session], Vec::new()));
        }
        let id = session.id;
        self.last_used = cx.now;
        self.timers.arm(id, session.deadline);
        self.control.asks_about.get_or_insert_with(|| session.opening.open.key.engine.clone());
        self.sessions.insert(id, session);
        let outage = self.outage.clone();
        self.tell_load(cx, id, |load, part| load.joined(part, outage));
        self.attach(cx, id);
    }

    /// Starts fetching a session's streams, as far as they are ready or are `guessed` to be.
    pub fn fetch(
        &mut self,
        cx: &mut Context,
        id: SessionId,
        wants: Wants,
        guessed: Option<Tokens>,
    ) {
        let Some(session) = self.sessions.get(&id).filter(|one| one.is_running()) else { return };
        for wanted in wants.streams {
            self.scheduler.add(cx, &self.control, id, wants.support, wanted);
        }
        self.scheduler.ready(cx, id, guessed.unwrap_or(session.ready));
    }

    /// The session's load is ending. Unless it is `done`, that gives its ticket up. The load is told
    /// of all that has landed, and of nothing afterwards.
    pub fn close_session(&mut self, cx: &mut Context, id: SessionId, done: bool) {
        if !done {
            self.count_progress(cx);
        }
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.streams() == 0 || !session.is_running() {
            return self.drop_session(cx, id, false);
        }
        self.scheduler.remove(cx, id);
        session.phase = Phase::Closing;
        session.deadline = cx.now + cx.config.timeouts.stall;
        session.send(cx, if done { ToProducer::Done } else { ToProducer::GiveUp });
        self.control.sent();
    }

    /// Tells the loads of all that has landed by now.
    pub fn count_progress(&mut self, cx: &mut Context) {
        self.scheduler.read_meters(cx, true);
        self.deliver_updates(cx);
    }

    /// Gives the load of a running session some news, with the index of the session's part.
    fn tell_load<T>(
        &mut self,
        cx: &Context,
        id: SessionId,
        news: impl FnOnce(&mut Load, usize) -> T,
    ) -> Option<T> {
        let owner = &self.sessions.get(&id).filter(|session| session.is_running())?.owner;
        let mut load = owner.load.lock();
        let result = news(&mut load, owner.index);
        load.keep_time(cx.now);
        self.mail.extend(load.take_padding().map(|padding| Mail::Landed(owner.id, padding)));
        Some(result)
    }

    pub(super) fn note_phases(&mut self, cx: &Context) {
        let last_heard = self.scheduler.is_moving().then(|| self.scheduler.last_heard());
        let lacks_path = self.scheduler.lacks_path().then_some(cx.now);
        self.outage.set(cx.now, lacks_path.or(self.control.out_of_reach(cx, last_heard)));
        let now = self.scheduler.transferring(cx).collect();
        for id in std::mem::take(&mut self.transferring).symmetric_difference(&now) {
            self.tell_load(cx, *id, |load, part| load.transferring(part, now.contains(id)));
        }
        self.transferring = now;
    }

    pub(super) fn tick_session(&mut self, cx: &mut Context, id: SessionId) {
        let Some(session) = self.sessions.get(&id) else { return };
        // In a crowd, a session's messages queue behind the others'. That is not silence, for as long
        // as those are arriving.
        let slack = cx.config.timeouts.stall * (self.sessions.len() / SESSIONS_PER_STALL) as u32;
        let excused = (session.deadline + slack).min(self.last_message + cx.config.timeouts.stall);
        let deadline = session.deadline.max(excused);
        if cx.now < deadline {
            self.timers.arm(id, deadline);
            match session.stream_deadline(cx).map(|when| when + slack) {
                Some(when) if cx.now < when => self.timers.arm(id, when),
                Some(_) if self.control.searching_since().is_none() => self.attach(cx, id),
                Some(_) => self.timers.arm(id, cx.now + cx.config.timeouts.stream_recheck),
                None => {}
            }
        } else if let Phase::Doubting(failure) = &session.phase {
            self.fail(cx, id, failure.clone(), false);
        } else {
            self.fail(cx, id, self.control.silence(cx), false);
        }
    }

    pub(super) fn attach(&mut self, cx: &mut Context, id: SessionId) {
        let connected = self.control.connection().zip(self.control.greeting.as_ref());
        let Some(((connection, greeting), session)) = connected.zip(self.sessions.get_mut(&id))
        else {
            return;
        };
        if let Some(old) = session.stream {
            self.by_stream.remove(&old);
            cx.act(PeerAction::CloseStream(old));
        }
        self.by_stream.insert(session.attach(cx, connection, greeting), id);
        session.stream_deadline(cx).into_iter().for_each(|when| self.timers.arm(id, when));
        self.control.sent();
        self.fetch_early(cx, id);
    }

    /// Starts a session's fetches before its answer, by its engine's roster as that was last heard.
    fn fetch_early(&mut self, cx: &mut Context, id: SessionId) -> Option<()> {
        let may_guess =
            |one: &&Session| one.opening.secret.is_some() && !one.is_answered && !one.has_guessed;
        let open = &self.sessions.get(&id).filter(may_guess)?.opening.open;
        let (roster, tokens) = (self.roster(&open.key.engine)?.clone(), open.num_tokens);
        self.sessions.get_mut(&id)?.has_guessed = true;
        let wants = self.tell_load(cx, id, |load, _| load.guess(roster))??;
        self.fetch(cx, id, wants, Some(tokens));
        Some(())
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        stream: StreamId,
        envelope: Envelope<ToConsumer>,
    ) {
        let Some(&id) = self.by_stream.get(&stream) else { return };
        let Some(session) = self.sessions.get_mut(&id) else { return };
        self.control.heard(cx);
        self.scheduler.heard(cx, cx.now);
        self.last_message = cx.now;
        let is_first = !session.is_answered;
        let message = match session.receive(cx, envelope) {
            Ok(Some(message)) => message,
            Ok(None) => return,
            Err(Gap) => return self.broke(cx),
        };
        let is_running = session.is_running();
        match message {
            ToConsumer::Opened(opened) => {
                session.is_accepted = true;
                session.ready = opened.ready.tokens;
                let engine = session.opening.open.key.engine.clone();
                self.remember(cx, engine, &opened.roster);
                self.opened(cx, id, opened);
            }
            ToConsumer::Ready(ready) => {
                session.ready = ready.tokens;
                self.scheduler.ready(cx, id, ready.tokens);
                self.tell_load(cx, id, |load, part| load.ready(part, ready));
            }
            ToConsumer::Heartbeat if is_running => {
                // Only a load that is not waiting for prefill renews its leases.
                let renews = !session.owner.load.lock().is_waiting_for_prefill();
                session.send_once(cx, renews.then_some(ToProducer::Renew));
            }
            ToConsumer::Heartbeat => {}
            ToConsumer::Staged { id: fetch, .. }
            | ToConsumer::Confirmed { id: fetch, .. }
            | ToConsumer::Connected(fetch)
            | ToConsumer::Declined(fetch)
            | ToConsumer::Queued { id: fetch, .. }
            | ToConsumer::Pushed { id: fetch, .. }
            | ToConsumer::FetchFailed { id: fetch, .. } => {
                self.scheduler.answered(cx, id, fetch, message);
            }
            ToConsumer::Closed if is_running => {
                self.fail(cx, id, self.went_away("it ended the session"), false);
            }
            ToConsumer::Closed => {
                self.scheduler.forget(cx, id, true);
                self.drop_session(cx, id, true);
            }
            ToConsumer::Failure { mut failure, no_engine } => {
                if no_engine {
                    failure.message += &whose_address(self.control.address());
                }
                // This lets the producer drop the session.
                session.send(cx, ToProducer::GiveUp);
                if !session.is_accepted && session.streams() == 1 {
                    // No early push has been served, so no slot needs quarantine.
                    self.scheduler.forget(cx, id, true);
                }
                let is_kept = self.control.connected_since().is_some_and(|at| at < session.began);
                if !(no_engine && is_first && is_kept && is_running) {
                    return self.fail(cx, id, failure, true);
                }
                session.phase = Phase::Doubting(failure);
                session.stream = None;
                self.by_stream.remove(&stream);
                cx.act(PeerAction::CloseStream(stream));
                self.control.check(cx);
            }
        }
    }

    fn opened(&mut self, cx: &mut Context, id: SessionId, opened: Box<Opened>) -> Option<()> {
        let ready = opened.ready.tokens;
        let accepted = self.tell_load(cx, id, |load, part| load.opened(part, opened))?;
        let owner = self.sessions.get(&id)?.owner.clone();
        match accepted {
            Ok(Accepted::Waiting) => {}
            Ok(Accepted::AsGuessed) => self.scheduler.accepted(cx, id, ready),
            Ok(Accepted::Planned(parts)) => {
                // The producer serves no early fetch that was planned for another roster.
                self.scheduler.forget(cx, id, true);
                for (index, wants) in parts.into_iter().enumerate() {
                    match index == owner.index {
                        true => self.fetch(cx, id, wants, None),
                        false => self.mail.push(Mail::Planned(owner.id, index, wants)),
                    }
                }
            }
            Err(failure) => self.fail_load(cx, id, failure),
        }
        Some(())
    }

    pub(super) fn deliver_updates(&mut self, cx: &mut Context) {
        while let Some((id, update)) = self.scheduler.updates.pop_front() {
            let Some(session) = self.sessions.get_mut(&id).filter(|one| one.is_running()) else {
                continue;
            };
            match update {
                Update::Send(_) if session.is_ignored() => {
                    let why = "the producer's sidecar has stopped listening";
                    self.fail_load(cx, id, Reason::TransportError.because(why));
                }
                Update::Send(message) => {
                    session.send(cx, message);
                    self.control.sent();
                }
                Update::Used(route) => {
                    // The answer to an early fetch may come before any on the session's stream.
                    session.is_answered = true;
                    session.owner.load.lock().used(session.owner.index, route);
                }
                Update::Landed { source, range } => {
                    self.tell_load(cx, id, |load, part| load.landed(cx.now, part, source, range));
                }
                Update::Failed(failure) => self.fail_load(cx, id, failure),
            }
        }
    }

    /// Has a session's load end, and fetches nothing more for it meanwhile.
    fn fail_load(&mut self, cx: &mut Context, id: SessionId, failure: Failure) {
        let owner = self.sessions.get(&id).map(|session| session.owner.clone());
        self.mail.extend(owner.map(|owner| Mail::Failed(owner, failure)));
        self.scheduler.read_meters(cx, true);
        self.scheduler.remove(cx, id);
    }

    /// Ends a session that can go no further. With `producer_knows`, it has ended there too.
    pub(super) fn fail(
        &mut self,
        cx: &mut Context,
        id: SessionId,
        mut failure: Failure,
        producer_knows: bool,
    ) {
        self.count_progress(cx);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if session.is_answered && failure.reason == Reason::PeerUnreachable {
            failure = Reason::PeerLost.because(failure.message);
        }
        if !matches!(session.phase, Phase::Closing) {
            self.mail.push(Mail::Failed(session.owner.clone(), failure));
            if !producer_knows {
                session.send(cx, ToProducer::GiveUp);
            }
        }
        self.drop_session(cx, id, producer_knows);
    }

    fn drop_session(&mut self, cx: &mut Context, id: SessionId, producer_knows: bool) {
        let Some(session) = self.sessions.remove(&id) else { return };
        self.last_used = cx.now;
        self.timers.remove(id);
        self.scheduler.forget(cx, id, false);
        if let Some(stream) = session.stream {
            self.by_stream.remove(&stream);
            cx.act(PeerAction::CloseStream(stream));
        }
        // A fetch pins nothing, so its producer can be left to drop the session in its own time.
        if !producer_knows && session.opening.chain.is_none() {
            let open = session.opening.open;
            let request = Request::Release {
                key: open.key,
                release: Release::GaveUp(open.digest, open.consumer),
                session: Some(SessionKey { consumer: cx.config.sidecar, session: id }),
            };
            self.mail.push(Mail::Unheard { request, is_wide: session.owner.is_wide });
        }
    }
}

/// The producer cannot know by which address it was reached, so its refusal lacks that.
fn whose_address(address: &Address) -> String {
    let is_loopback = address.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let advice = match is_loopback {
        true => {
            ", a loopback address; if that engine is on another machine, mend its sidecar's --listen"
        }
        false => "",
    };
    format!(": {address}{advice}")
}
