//! The pods that a PodDisruptionBudget covers, across the cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::replicas::is_marked;
use crate::model::{Budget, Filter, Kind, Pod, Query};
use crate::plan::fact::{Fact, Watched};
use crate::plan::planner::Reader;

pub struct Covered<'a> {
    /// By UID.
    pub running: BTreeMap<&'a str, &'a Pod>,
    /// How many of them the budget counts as healthy.
    pub healthy: usize,
    /// The UIDs of those that are healthy and not marked as leaving.
    pub staying: BTreeSet<&'a str>,
    /// They are of several workloads, and some may be set not ready before their eviction.
    pub is_mixed: bool,
}

impl<'a> Covered<'a> {
    /// `None` where they cannot be listed at all.
    pub fn read(reader: &mut Reader<'a>, namespace: &str, budget: &Budget) -> Option<Fact<Self>> {
        let (inputs, query) =
            (reader.inputs, Query::new(Kind::Pod, namespace, Filter::Labelled(budget.selector.clone()?)));
        let pods = match reader.watch::<Pod>(query, format_args!("the pods of PodDisruptionBudget {}", budget.name)) {
            Watched::NotListed(unknown) if !unknown.is_pending() => return None,
            watched => watched.current(),
        };
        Some(pods.map(|mut pods| {
            pods.retain(|pod| !inputs.is_stopping(pod));
            let healthy = || pods.iter().copied().filter(|pod| pod.shows_ready());
            Self {
                running: pods.iter().map(|pod| (pod.id.uid.as_str(), *pod)).collect(),
                healthy: healthy().count(),
                staying: healthy().filter(|pod| !is_marked(inputs, pod)).map(|pod| pod.id.uid.as_str()).collect(),
                is_mixed: pods.windows(2).any(|pair| pair[0].family() != pair[1].family())
                    && pods.iter().any(|pod| pod.endpoint_hold(inputs.policy).is_some()),
            }
        }))
    }
}
