//! Scenarios that run the real binary against a real control plane and a simulated AWS.

#![allow(clippy::unwrap_used)]

mod architecture;
mod balancers;
mod check;
mod clocks;
mod commands;
mod consul;
mod controllers;
mod counting;
mod deadlines;
mod discovery;
mod endpoint_hold;
mod evacuation;
mod faults;
mod fleet;
mod gate;
mod hooks;
mod hosted;
mod identity;
mod in_the_way;
mod interference;
mod last_release;
mod launch_hooks;
mod lifecycles;
mod migrate;
mod moto;
mod notices;
mod on_call;
mod other_drainers;
mod planner;
mod pods;
mod process;
mod properties;
mod queue;
mod reporting;
mod returning;
mod setup;
mod shipped_rights;
mod simulation;
mod stored;
mod support;
mod traffic;
mod trust;
mod upheaval;
mod whole_cluster;
