//! The facts that the planner works from, and the actions that it can ask for. No I/O.

mod action;
mod amount;
mod calls;
mod cloud;
mod cluster;
mod consul;
mod event;
pub mod names;
pub mod notice;
mod picture;
mod pod;
mod policy;
mod query;
mod saved;
pub mod time;

pub use action::*;
pub use amount::*;
pub use calls::*;
pub use cloud::*;
pub use cluster::*;
pub use consul::*;
pub use event::*;
pub use picture::*;
pub use pod::*;
pub use policy::*;
pub use query::*;
pub use saved::*;
