//! A model of `kubectl drain`, and promise 8: a world must end no worse under lastcall than under that.

use std::collections::BTreeSet;

use lastcall::model::PodChange;

use super::cluster::{Cluster, Running, time};
use super::promises::{Breach, Promise, require};
use super::run::World;
use super::scenario::{AppKind, Readiness, Rule, Scenario, Warning};
use super::scheduler;

/// kubectl's pause after a refused eviction.
const RETRY: u64 = 5000;

/// What has become of a world.
#[derive(Debug, PartialEq)]
pub struct Ending {
    pub emptied: BTreeSet<usize>,
    /// For each app.
    pub fewest_ready: Vec<u32>,
    pub by_zone: Vec<Vec<u32>>,
}

impl Ending {
    fn of(cluster: &Cluster, scenario: &Scenario) -> Self {
        let is_emptied = |node: &usize| scenario.first_notice(*node).is_some() && cluster.on(*node).next().is_none();
        Self {
            emptied: (0..scenario.nodes).filter(is_emptied).collect(),
            fewest_ready: cluster.fewest_ready.clone(),
            by_zone: (0..cluster.apps.len())
                .map(|app| scheduler::by_zone(cluster, app, |pod| pod.facts.is_running()))
                .collect(),
        }
    }
}

/// From each node's first notice: cordon it, evict all of its pods at once, and keep trying those that are refused.
/// It meets none of the world's faults, and is never interrupted.
pub fn drain(scenario: &Scenario) -> Ending {
    let mut cluster = Cluster::new(scenario);
    let mut tries: Vec<Option<u64>> = (0..scenario.nodes).map(|node| scenario.first_notice(node)).collect();
    let mut cluster_due = Some(0);
    while let Some(now) = tries.iter().flatten().copied().chain(cluster_due).min().filter(|now| *now < scenario.end()) {
        cluster.advance(now);
        let due: Vec<usize> = (0..scenario.nodes).filter(|node| tries[*node] == Some(now)).collect();
        for node in &due {
            cluster.cordon(*node, now);
        }
        for node in due {
            for index in 0..cluster.pods.len() {
                if cluster.pods[index].node == Some(node) && cluster.pods[index].facts.is_running() {
                    cluster.change_pod(index, &PodChange::EVICT, now);
                }
            }
            tries[node] =
                (cluster.on(node).next().is_some() || Some(now) == scenario.first_notice(node)).then_some(now + RETRY);
        }
        cluster_due = cluster.advance(now);
    }
    Ending::of(&cluster, scenario)
}

/// Whether lastcall may still be waiting for this pod: for room, for a replacement that works, or to keep the minimum.
fn is_excused(world: &World, pod: &Running) -> bool {
    let (cluster, spec) = (&world.cluster, &world.cluster.apps[pod.app]);
    let is_another = |other: &Running| other.facts.id != pod.facts.id;
    let has_room = !scheduler::allowed(cluster, pod.app, cluster.open_nodes(world.now), is_another).is_empty();
    let is_short = cluster.ready(pod.app) < spec.replicas;
    let never_works = spec.readiness == Readiness::Never || spec.readiness == Readiness::Lease && !spec.may_roll_down;
    // kubectl moves no pod of such an app, and so sticks on the node that this replacement came from.
    let is_pinned_newcomer = spec.max_unavailable == Some(0) && !spec.can_overlap() && pod.facts.created > time(0);
    // A place under `maxSurge`, or in a budget, may be held by another pod that is excused.
    !has_room || never_works || is_pinned_newcomer || is_short && !pod.facts.detached
}

/// `hurried` are the apps that a deadline has taken a pod from.
pub fn compare(world: &World, hurried: &BTreeSet<usize>) -> Result<(), Breach> {
    let (scenario, cluster) = (world.scenario, &world.cluster);
    let (ours, theirs) = (Ending::of(cluster, scenario), drain(scenario));
    for node in theirs.emptied.difference(&ours.emptied).filter(|node| scenario.is_requested_for_good(**node)) {
        for pod in cluster.on(*node) {
            let id = &pod.facts.id;
            require!(is_excused(world, pod), NeverWorse, "kubectl drain empties node {node}, where {id} was left");
        }
    }
    let starts: BTreeSet<u64> = (0..scenario.nodes).filter_map(|node| scenario.first_notice(node)).collect();
    let ends_in_time = scenario.notices.iter().all(|(node, _, warning)| {
        matches!(warning, Warning::ScaleIn { .. }) || *warning != Warning::Spot && scenario.is_requested_for_good(*node)
    });
    let skew = |zones: &[u32]| zones.iter().max().unwrap() - zones.iter().min().unwrap();
    for (app, spec) in scenario.apps.iter().enumerate().filter(|(app, _)| !hurried.contains(app)) {
        // Where drains begin at different times, or the app shrinks, either drainer may be luckier in its timing.
        let is_luck = starts.len() > 1 || spec.scaling.is_some_and(|(_, replicas)| replicas < spec.replicas);
        let (fewest, least) = (ours.fewest_ready[app], theirs.fewest_ready[app]);
        require!(
            is_luck || fewest >= least,
            NeverWorse,
            "app {app} fell to {fewest}, and under kubectl drain to {least}"
        );
        let is_comparable = matches!((spec.rule, spec.kind), (Rule::Spread { .. }, AppKind::Deployment { .. }))
            && ends_in_time
            && scenario.room == Some(0)
            && spec.max_unavailable != Some(0)
            && ours.emptied == theirs.emptied;
        let (zones, other) = (&ours.by_zone[app], &theirs.by_zone[app]);
        require!(
            !is_comparable || skew(zones) <= skew(other).max(1),
            NeverWorse,
            "app {app} ended as {zones:?}, and under kubectl drain as {other:?}"
        );
    }
    Ok(())
}
