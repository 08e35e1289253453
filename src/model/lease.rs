//! The Leases by which agents elect one of themselves.

use std::time::Duration;

use super::time::seconds;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Office {
    /// The name of its Lease.
    pub name: &'static str,
    /// A holder is taken to be dead once its Lease has been seen unchanged for this long.
    pub duration: Duration,
}

impl Office {
    pub const LOAD_BALANCERS: Self = Self { name: "lastcall-load-balancers", duration: seconds(6) };
    pub const CHECKS: Self = Self { name: "lastcall-checks", duration: seconds(10) };
    pub const RECHECK: Self = Self { name: "lastcall-recheck", duration: seconds(10) };
    pub const CONSUL: Self = Self { name: super::names::SHARED_FOR_CONSUL, duration: seconds(20) };
}

#[derive(Clone, Debug, PartialEq)]
pub enum LeaseCall {
    Read,
    /// Applies to that version only, and creates the Lease if there is none. No holder frees it.
    Write {
        version: Option<u64>,
        holder: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum LeaseOutcome {
    Absent,
    Read {
        version: u64,
        holder: Option<String>,
    },
    Written(u64),
    /// Another agent wrote first.
    Conflict,
    Failed(String),
}
