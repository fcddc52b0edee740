//! Blocks that an engine has lent to the sidecar.
//!
//! Whatever touches them holds an `Arc<Pages>` meanwhile, and never across a wait for a peer. The
//! engine hears that they are back from the drop of the last one. That is the whole of "no late
//! writes".

use std::{ops::Range, sync::Arc};

use parking_lot::{Mutex, RwLock};

use super::{Holder, Memory, Pool};
use crate::{
    handoff::{Failure, Reason},
    layout::{Blocks, Plan, PlanError, Run},
};

type Report = Box<dyn FnOnce() + Send>;

/// The right to touch one request's blocks.
pub struct Pages {
    pool: Arc<Pool>,
    blocks: RwLock<Blocks>,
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
}

impl Holder for Pages {
    fn memory(&self) -> &Memory {
        &self.pool.memory
    }
}

pub struct Loan(Mutex<Option<Arc<Pages>>>);

impl Loan {
    pub fn new(pool: Arc<Pool>, blocks: Blocks) -> Self {
        let pages = Pages { pool, blocks: RwLock::new(blocks), report: OnDrop::default() };
        Self(Mutex::new(Some(Arc::new(pages))))
    }

    /// Fails once the loan has been recalled.
    pub fn enter(&self) -> Result<Arc<Pages>, Failure> {
        self.0.lock().clone().ok_or_else(|| Reason::LeaseGone.because("the lease ended mid-load"))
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
        let pages = self.0.lock().take();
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
