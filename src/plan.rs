//! Every decision of a drain, as one pure function of the settings, the picture, the saved state and the time.
//!
//! It makes three passes. *Record* brings the saved state up to date with what has happened. *Derive* works out
//! read-only facts, and can ask only for reads. *Decide* asks for writes, one stage of the drain after another.

mod auto_scaling;
mod condition;
mod drain;
mod estimate;
mod fact;
mod finish;
mod history;
mod hook;
mod inputs;
pub mod launch_hooks;
mod lifetime;
mod load_balancers;
mod node;
mod node_patch;
mod notices;
mod pause;
mod planner;
mod pods;
mod record;
mod requests;
mod response;
mod routes;
mod stored_waits;
mod targets;
mod volumes;
mod wait;

use std::cell::Cell;
use std::collections::BTreeSet;

use crate::model::time::Time;
use crate::model::{Action, Picture, Policy, Query, Saved};
use inputs::Inputs;
use planner::Planner;

pub use estimate::{Estimate, estimate, time_to_leave};
pub use planner::DiscoveryRequest;
pub use pods::{Method, PodForecast};
pub use response::{Pause, Response};
pub use wait::{Wait, WaitKind};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// What the drain, or its undoing, still waits for.
    pub waits: Vec<Wait>,
    pub forecasts: Vec<PodForecast>,
    /// What to keep watching.
    pub queries: BTreeSet<Query>,
    pub discovery: Option<DiscoveryRequest>,
    /// When to plan again if nothing happens.
    pub wake: Option<Time>,
    /// The saved state from now on.
    pub saved: Saved,
    pub response: Response,
    /// The pause that is set, whether or not there is a drain for it to hold.
    pub pause: Option<Pause>,
    /// The UIDs of the stopped pods whose workloads have now been counted.
    pub counted_pods: Vec<String>,
    /// Why the drain is not waiting for Consul.
    pub consul_trouble: Option<String>,
    /// This plan begins a drain or ends one.
    pub drain_changed: bool,
    /// The Node is ours and the watches are current.
    pub ready: bool,
    /// The drain has finished and no hook of ours holds the instance.
    pub may_terminate: bool,
}

pub fn plan(policy: &Policy, picture: &Picture, saved: &Saved, now: Time) -> Plan {
    let wake = Cell::new(None);
    let inputs = Inputs::new(policy, picture, now, &wake);
    let mut planner = Planner::new(inputs, record::outcomes(saved, &picture.unrecorded));
    let began = planner.saved.drain_started();

    let node = node::identify(&mut planner);
    notices::record(&mut planner, node.own());
    let pause = pause::read(&mut planner, &node);
    planner.response.pause = pause;
    let progress = match lifetime::begin_or_end(&mut planner, &node) {
        Some(mut drain) => {
            let progress = drain::advance(&mut planner, &node, &mut drain);
            planner.saved.drain = Some(drain);
            progress
        }
        None => drain::undo(&mut planner, &node),
    };
    if let Some(own) = node.own() {
        planner.response.cordon &= own.cordoned || planner.response.pause.is_none();
        let condition = condition::of_node(&planner, own, &progress.waits);
        node_patch::write(&mut planner, own, condition);
    }

    let Planner { reader, saved, response, discovery, counted_pods, .. } = planner;
    let (actions, queries) = reader.into_requests();
    Plan {
        actions,
        waits: progress.waits,
        forecasts: progress.forecasts,
        queries,
        discovery,
        wake: wake.get(),
        consul_trouble: progress.consul_trouble,
        drain_changed: saved.drain_started() != began,
        saved,
        response,
        pause,
        counted_pods,
        ready: node.is_current,
        may_terminate: progress.may_terminate,
    }
}
