//! Blocks that an engine has lent to the sidecar.
//!
//! Whatever touches them holds an `Arc<Pages>` meanwhile, and never across a wait for a peer. The
//! engine hears that they are back from the drop of the last one. That is the whole of "no late
//! writes".

use std::{ops::Range, sync::Arc};

use parking_lot::{Mutex, RwLock};

use super::{Holder, Memory, Pool, Traffic, generations::Guard};
use crate::{
    handoff::{Failure, Reason},
    layout::{Blocks, Plan, PlanError, Run, Tokens},
};

type Report = Box<dyn FnOnce() + Send>;

/// The right to touch one request's blocks.
pub struct Pages {
    pool: Arc<Pool>,
    blocks: RwLock<Blocks>,
    /// Set if the blocks are only shared, so that the engine may overwrite them at any time.
    guard: Option<Guard>,
    /// After `pool`, so that it is dropped later.
    report: OnDrop,
}

#[derive(Default)]
struct OnDrop(Mutex<Option<Report>>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(report) = self.0.get_mut().take() {
            report();
        }
    }
}

impl Pages {
    /// Plans something on these blocks.
    pub fn runs(
        &self,
        plan: impl FnOnce(&Blocks) -> Result<Vec<Run>, PlanError>,
    ) -> Result<Vec<Run>, Failure> {
        plan(&self.blocks.read()).map_err(|error| Reason::TransportError.because(error))
    }

    /// Fails if a range that has just been copied out may hold another prompt's bytes.
    pub fn vouch(&self, plan: &Plan, range: &Range<u64>) -> Result<(), Failure> {
        self.guard.as_ref().map_or(Ok(()), |guard| guard.check(plan.tokens_of(range)))
    }

    /// The same for some tokens.
    pub fn check(&self, tokens: Range<Tokens>) -> Result<(), Failure> {
        self.guard.as_ref().map_or(Ok(()), |guard| guard.check(tokens))
    }
}

impl Holder for Pages {
    fn memory(&self) -> &Memory {
        &self.pool.memory
    }
}

pub struct Loan {
    pages: Mutex<Option<Arc<Pages>>>,
    is_pinned: bool,
    traffic: Option<Arc<Traffic>>,
}

impl Loan {
    pub fn new(pool: Arc<Pool>, blocks: Blocks) -> Self {
        Self::of(pool, blocks, None)
    }

    /// A handoff's loan, whose making and every use are noted.
    pub fn for_handoff(pool: Arc<Pool>, blocks: Blocks, traffic: &Arc<Traffic>) -> Self {
        traffic.note();
        Self { traffic: Some(traffic.clone()), ..Self::new(pool, blocks) }
    }

    /// A loan of blocks that the engine has not pinned.
    pub fn guarded(pool: Arc<Pool>, blocks: Blocks, guard: Guard) -> Self {
        Self::of(pool, blocks, Some(guard))
    }

    fn of(pool: Arc<Pool>, blocks: Blocks, guard: Option<Guard>) -> Self {
        let is_pinned = guard.is_none();
        let pages = Pages { pool, blocks: RwLock::new(blocks), guard, report: OnDrop::default() };
        Self { pages: Mutex::new(Some(Arc::new(pages))), is_pinned, traffic: None }
    }

    /// Unless it is, its bytes must go into a slot and be [vouched for](Pages::vouch) before they
    /// go anywhere else.
    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Fails once the loan has been recalled.
    pub fn enter(&self) -> Result<Arc<Pages>, Failure> {
        self.traffic.iter().for_each(|traffic| traffic.note());
        let pages = self.pages.lock().clone();
        pages.ok_or_else(|| Reason::LeaseGone.because("the lease ended mid-load"))
    }

    /// Replaces the block lists, if the new ones only add to them.
    pub fn extend(&self, blocks: Blocks) -> bool {
        let Ok(pages) = self.enter() else { return true };
        let mut current = pages.blocks.write();
        let extends = blocks.extends(&current);
        if extends {
            *current = blocks;
        }
        extends
    }

    /// Lets nobody else in, and calls `report` once those inside have left. Only the first recall
    /// counts.
    pub fn recall(&self, report: impl FnOnce() + Send + 'static) {
        let pages = self.pages.lock().take();
        if let Some(pages) = pages {
            *pages.report.0.lock() = Some(Box::new(report));
        }
    }
}

/// One side of a share: a byte stream that lies in lent blocks.
#[derive(Clone)]
pub struct Stream {
    pub loan: Arc<Loan>,
    pub plan: Arc<Plan>,
}

impl Stream {
    /// Enters the loan, and finds a range of the stream in the pool.
    pub fn enter(&self, range: Range<u64>) -> Result<(Arc<Pages>, Vec<Run>), Failure> {
        let pages = self.loan.enter()?;
        let runs = pages.runs(|blocks| self.plan.runs(blocks, range))?;
        Ok((pages, runs))
    }
}
