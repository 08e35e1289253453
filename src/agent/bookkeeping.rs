//! What an agent knows and has under way between two plans. It does no I/O, so the simulation runs it too.

use std::collections::BTreeMap;

use crate::model::time::Time;
use crate::model::{Action, Instance, NodeIdentity, Observation, Picture, Query, Saved, View};
use crate::plan::{DiscoveryRequest, Plan};

pub struct Bookkeeping {
    pub picture: Picture,
    /// The last plan, less its actions. It holds the saved state, which only a plan changes.
    pub plan: Plan,
    /// The queries of each running watch.
    watches: Vec<Vec<Query>>,
    /// Nothing is changed, in Kubernetes or in AWS.
    pub dry_run: bool,
}

/// What has to start and stop for a plan.
#[derive(Default)]
pub struct Work {
    /// A watch is known by the queries that it answers.
    pub watches_to_stop: Vec<Vec<Query>>,
    pub watches_to_start: Vec<Vec<Query>>,
    pub calls: Vec<Action>,
    pub discovery: Option<DiscoveryChange>,
}

pub enum DiscoveryChange {
    /// In place of any that is under way.
    Start(DiscoveryRequest),
    Stop,
}

impl Bookkeeping {
    /// `chance`, from 0 to 1, sets this agent apart from others that drain at the same time.
    pub fn new(instance: Instance, node: NodeIdentity, dry_run: bool, now: Time, chance: f64) -> Self {
        let plan = Plan { saved: Saved::new(&instance.id), wake: Some(now), ..Plan::default() };
        Self { picture: Picture::new(instance, node, now, chance), plan, watches: Vec::new(), dry_run }
    }

    /// `chance`, from 0 to 1, spreads retries.
    pub fn observe(&mut self, observation: Observation, now: Time, chance: f64) {
        self.picture.observe(observation, &self.plan.saved, now, chance);
    }

    /// Takes over a plan that was made from the picture as it is now.
    pub fn adopt(&mut self, mut plan: Plan, now: Time) -> Work {
        self.picture.unrecorded.clear();
        if plan.drain_changed {
            self.picture.forget_drain();
        }
        let asked = |plan: &Plan| plan.discovery.as_ref().map(|request| request.asked);
        let discovery = (asked(&plan) != asked(&self.plan))
            .then(|| plan.discovery.clone().map_or(DiscoveryChange::Stop, DiscoveryChange::Start));
        let mut calls = std::mem::take(&mut plan.actions);
        calls.retain(|action| !self.dry_run || action.only_reads());
        self.plan = plan;
        let (watches_to_stop, watches_to_start) = (self.stop_unused_watches(), self.start_new_watches());
        calls.iter().for_each(|action| self.picture.begin(action, now));
        Work { watches_to_stop, watches_to_start, calls, discovery }
    }

    fn stop_unused_watches(&mut self) -> Vec<Vec<Query>> {
        let is_unused = |watch: &mut Vec<Query>| !watch.iter().any(|query| self.plan.queries.contains(query));
        let stopped: Vec<Vec<Query>> = self.watches.extract_if(.., is_unused).collect();
        stopped.iter().flatten().for_each(|query| _ = self.picture.views.remove(query));
        stopped
    }

    /// Queries that differ only in their values share one watch.
    fn start_new_watches(&mut self) -> Vec<Vec<Query>> {
        let mut by_shape: BTreeMap<_, Vec<Query>> = BTreeMap::new();
        for query in self.plan.queries.iter().filter(|query| !self.picture.views.contains_key(query)) {
            by_shape.entry(query.shape()).or_default().push(query.clone());
        }
        let started: Vec<Vec<Query>> = by_shape.into_values().collect();
        self.picture.views.extend(started.iter().flatten().map(|query| (query.clone(), View::default())));
        self.watches.extend(started.iter().cloned());
        started
    }

    /// Whether everything that the plan asked to know has been answered, or has failed.
    pub fn is_settled(&self) -> bool {
        let Picture { views, calls, discovery, .. } = &self.picture;
        views.values().all(|view| view.objects.is_some() || view.error.is_some())
            && calls.values().all(|call| !call.in_flight || call.error.is_some() || call.answer.is_some())
            && (self.plan.discovery.is_none() || discovery.as_ref().is_some_and(|(_, found)| found.error.is_some()))
    }

    pub fn has_call_in_flight(&self) -> bool {
        self.picture.calls.values().any(|call| call.in_flight)
    }
}
