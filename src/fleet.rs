//! The work that the agents of a cluster share.

pub mod consul_sweep;
pub mod discovery;
pub mod relay;
