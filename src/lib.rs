//! lastcall drains a Kubernetes node on EC2 before AWS takes it away.
//!
//! Watches and pollers ([`k8s`], [`aws`], [`consul`], [`fleet`]) feed observations into one [`model::Picture`]. The pure
//! [`plan::plan`] turns the settings, that picture and the time into calls, whose outcomes are observations too.
//! [`agent`] runs that loop for its own node, and the [`commands`] run it from anywhere. The [`gate`] passes other
//! drainers' evictions to the agents. See docs/architecture.md.

pub mod agent;
pub mod aws;
pub mod check;
pub mod commands;
pub mod config;
pub mod consul;
mod driver;
pub mod fleet;
pub mod gate;
pub mod inventory;
pub mod k8s;
pub mod logging;
pub mod migrate;
pub mod model;
pub mod plan;
pub mod report;
pub mod services;
pub mod setup;
