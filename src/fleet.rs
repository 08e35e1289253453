//! The work that the agents of a cluster share. Each kind is a [`Machine`], with no I/O, so the simulation runs it too.

pub mod checks;
pub mod consul_sweep;
pub mod election;
pub mod load_balancers;
mod machine;
pub mod relay;

pub use machine::{Clock, Machine, Step};
