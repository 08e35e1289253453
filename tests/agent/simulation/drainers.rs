//! Models of the other drainers, whose evictions go through the real gate's verdict, and promise 10.

use lastcall::gate::verdict::{Answer, Eviction, Pass, decide};
use lastcall::model::{PodChange, names};

use super::cluster::time;
use super::promises::{Breach, Judge, Promise, out_of_balancers, require};
use super::run::World;
use super::scenario::{Drainer, Fault};

impl Drainer {
    /// Its pause after a refused eviction.
    fn retry(self) -> u64 {
        if self == Self::ClusterAutoscaler { 10_000 } else { 5000 }
    }

    /// When it gives up, counted from its first eviction. Karpenter and kubectl never do, but are held no longer than EKS.
    fn patience(self) -> u64 {
        if self == Self::ClusterAutoscaler { 120_000 } else { 900_000 }
    }

    /// Keeps new pods off the node, and returns how long it then waits before it evicts.
    pub fn begin(self, world: &mut World, node: usize) -> u64 {
        world.cluster.machines[node].cordoned_at.get_or_insert(world.now);
        let facts = world.cluster.edit_node(node);
        match self {
            Self::ClusterAutoscaler => facts.autoscaler_taint = Some(names::CLUSTER_AUTOSCALER_TAINT),
            Self::Karpenter => facts.autoscaler_taint = Some(names::KARPENTER_TAINT),
            Self::Eks => (facts.cordoned, facts.excluded) = (true, true),
            Self::Kubectl => facts.cordoned = true,
        }
        if self == Self::ClusterAutoscaler { 5000 } else { 0 }
    }

    /// Tries each pod of the node once, and returns when to try again. `began` is the time of the first try.
    pub fn evict(self, world: &mut World, judge: &mut Judge, node: usize, began: u64) -> Result<Option<u64>, Breach> {
        let now = world.now;
        for index in 0..world.cluster.pods.len() {
            let pod = world.cluster.pods[index].facts.clone();
            if world.cluster.pods[index].node != Some(node) || !pod.is_running() {
                continue;
            }
            let facts = &world.cluster.machines[node].facts;
            let eviction = Eviction {
                pod: &pod,
                node: facts,
                grace_seconds: None,
                by_name: self != Self::Karpenter,
                gate_pods: None,
            };
            let verdict = decide(&eviction, &mut world.silent_agents, time(now));
            if verdict.record.is_some() {
                world.cluster.edit(index).request = verdict.record;
            }
            let Answer::Pass(why) = verdict.answer else {
                let id = &pod.id;
                require!(now + self.retry() < began + self.patience(), WhoeverDrains, "{id} was still held at {now}");
                require!(!is_long_dead(world, node, began), WhoeverDrains, "{id} was held for a dead agent at {now}");
                continue;
            };
            let is_calm = world.scenario.faults.is_empty();
            require!(
                !is_calm || !matches!(why, Pass::AgentSilent | Pass::NoAgent),
                WhoeverDrains,
                "{} was let through at {now}, as if its agent were gone",
                pod.id
            );
            if matches!(why, Pass::AgentSilent | Pass::NoAgent | Pass::TimeUp) {
                judge.excuse(world.cluster.pods[index].app);
            } else if pod.ready_since.is_some() && world.cluster.may_evict(&world.cluster.pods[index]) {
                judge.require_hold(world, &world.cluster.pods[index])?;
                judge.permit_loss(world, &world.cluster.pods[index])?;
            }
            world.cluster.change_pod(index, &PodChange::EVICT, now);
        }
        // The scheduler may yet bind a pod to the node.
        Ok((world.cluster.on(node).next().is_some() || now == began).then_some(now + self.retry()))
    }
}

/// For longer than the gate waits for an agent, with a pause of the drainer's on top.
fn is_long_dead(world: &World, node: usize, began: u64) -> bool {
    world.scenario.faults.iter().any(|fault| match *fault {
        Fault::Crash { node: of, at, down } => of == node && (at.max(began) + 25_000..at + down).contains(&world.now),
        _ => false,
    }) && world.is_agent_down(node)
}

/// Only a PodDisruptionBudget may keep a drainer from emptying its node.
pub fn judge_end(world: &World) -> Result<(), Breach> {
    for node in (0..world.scenario.nodes).filter(|node| world.scenario.drainer_of(*node).is_some()) {
        for pod in world.cluster.on(node) {
            let has_budget = world.cluster.apps[pod.app].max_unavailable.is_some();
            require!(has_budget, WhoeverDrains, "{} was left on node {node}", pod.facts.id);
        }
    }
    Ok(())
}

/// Karpenter ends the instance as soon as the pods that it has asked for have gone.
pub fn judge_karpenter(world: &World) -> Result<(), Breach> {
    for node in (0..world.scenario.nodes).filter(|node| world.scenario.drainer_of(*node) == Some(Drainer::Karpenter)) {
        let mut pods = world.cluster.on(node).peekable();
        let is_ending = pods.peek().is_some() && pods.all(|pod| !pod.facts.is_running() && pod.facts.evicted.is_some());
        let is_in_time = world.scenario.first_notice(node).is_some_and(|at| (at..at + 600_000).contains(&world.now));
        let is_undisturbed = world.scenario.faults.is_empty()
            && world.scenario.apps.iter().all(|app| app.scaling.is_none() && app.can_overlap());
        require!(
            !is_ending
                || !is_in_time
                || !is_undisturbed
                || out_of_balancers(world, node).is_some_and(|at| at <= world.now),
            WhoeverDrains,
            "node {node}'s last pod was stopped at {}, while its load balancers drained",
            world.now
        );
    }
    Ok(())
}
