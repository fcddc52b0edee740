//! Geometry and the copy planner. Pure: no memory is touched here.
//!
//! [`assign`] splits a consumer rank's needs among the producer's ranks. Each [`Share`] defines a
//! byte stream in token order, a [`Plan`] maps ranges of that stream onto one side's pool as
//! [`Run`]s, and [`zip`] pairs two lists of runs into [`Move`]s for the host or a GPU to execute.

mod assign;
mod blocks;
mod compact;
mod geometry;
mod overlap;
mod plan;
mod runs;
mod tokens;

pub use assign::{Assignment, Incompatible, Need, Pairing, assign};
pub use blocks::{BlockId, Blocks, BlocksError};
pub use compact::Compact;
pub use geometry::{Dcp, Group, Kind, Layer, LayerId, Layout, LayoutError, MadeWith, Part};
pub(crate) use geometry::{gcd, lcm};
pub use plan::{Plan, PlanError, Section, Share};
pub use runs::{Cursor, Move, Run, cut, zip};
pub use tokens::Tokens;
