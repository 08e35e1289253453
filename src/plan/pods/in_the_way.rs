//! Whether a pod is in its own replacement's way, so that it has to be evicted first.

use std::time::Duration;

use super::nodes;
use super::quota::Quotas;
use super::replicas::Replicas;
use super::topology::{Domains, Effect};
use crate::model::time::seconds;
use crate::model::{Budget, Drain, Filter, Kind, Pod, Query, TopologyRule, names};
use crate::plan::fact::{Fact, Watched};
use crate::plan::planner::Reader;

/// Enough for a listing that times out, and the next. Then the pod is detached, and the scheduler's answer shows the rest.
const NODES_WAIT: Duration = seconds(15);
/// A quota refuses a pod for a moment after another has gone.
const REFUSAL_WAIT: Duration = seconds(3);

/// What a pod's rules are judged by.
pub struct Surroundings<'s, 'a> {
    pub own_pods: &'s Watched<'a, Pod>,
    pub replicas: &'s Replicas<'a>,
    pub budgets: &'s [&'a Budget],
    pub quotas: Quotas<'a>,
    pub drain: &'s Drain,
}

/// Why the pod is in the way. Before it is detached that is foreseen, and afterwards it is seen from its replacement.
pub fn read<'a>(reader: &mut Reader<'a>, pod: &Pod, around: &Surroundings<'_, 'a>) -> Fact<Option<String>> {
    let Surroundings { replicas, quotas, .. } = around;
    if replicas.running.is_err() {
        return Ok(None);
    }
    if let Some(detachment) = pod.detachment.as_ref().filter(|_| pod.detached) {
        let is_refused =
            replicas.workload.failure.as_ref().filter(|why| why.contains("exceeded quota") && replicas.lacks_pods());
        let by_quota = is_refused.filter(|_| reader.inputs.reached(detachment.at + REFUSAL_WAIT)).cloned();
        return Ok(by_quota.or_else(|| read_unschedulable(reader, pod, around)));
    }
    if let Some(quota) = quotas.read_full_for(reader, pod, around.own_pods)? {
        return Ok(Some(format!("ResourceQuota {} has no room for a second pod", quota.name)));
    }
    let gives_up = around.drain.started.max(reader.inputs.picture.since) + NODES_WAIT;
    let rules: Vec<_> = pod.placement.rules.iter().map(|rule| read_rule(reader, pod, rule, around)).collect();
    match rules.into_iter().find_map(Result::transpose).transpose() {
        Err(unknown) if !unknown.is_pending() || reader.inputs.reached(gives_up) => Ok(None),
        known_or_pending => known_or_pending,
    }
}

fn read_domains<'r, 'a: 'r>(
    reader: &mut Reader<'a>,
    pod: &Pod,
    rule: &'r TopologyRule,
    around: &Surroundings<'_, 'a>,
) -> Fact<Option<Domains<'r>>> {
    // A workload's only pod is worth more than its place.
    if rule.spread.is_some() && around.replicas.workload.replicas == 1 {
        return Ok(None);
    }
    let query = Query::new(Kind::Pod, &pod.id.namespace, Filter::Labelled(rule.selector.without(&names::HASH_LABELS)));
    let counted = reader.watch::<Pod>(query, "the pods that its rules count").current();
    let (nodes, mut counted) = (nodes::read(reader, around.own_pods.iter())?, counted?);
    counted.retain(|other| rule.selector.matches(&other.labels) && !reader.inputs.is_stopping(other));
    Ok(Domains::of(rule, pod, &counted, nodes))
}

fn read_rule<'a>(
    reader: &mut Reader<'a>,
    pod: &Pod,
    rule: &TopologyRule,
    around: &Surroundings<'_, 'a>,
) -> Fact<Option<String>> {
    let (replicas, key) = (around.replicas, &rule.key);
    let Some(domains) = read_domains(reader, pod, rule, around)? else { return Ok(None) };
    // No eviction gets past such a budget, and a pod in the wrong place is better than a drain that never ends.
    let is_pinned = around.budgets.iter().any(|budget| budget.is_pinned && budget.allowed == 0) && replicas.is_whole();
    Ok(match (domains.effect(replicas.unplaced()), &rule.spread) {
        // It waits for its place under `maxSurge`, and by then the counts will differ.
        _ if replicas.has_other_detached(reader.inputs, pod) => None,
        (Effect::Blocks, None) => Some(format!("its anti-affinity on {key} leaves no place for a second pod")),
        (Effect::Blocks, Some(_)) => Some(format!("its spread over {key} leaves no place for a second pod")),
        (Effect::Misplaces, _) if !is_pinned => Some(format!("its spread over {key} would misplace a second pod")),
        (Effect::Misplaces | Effect::None, _) => None,
    })
}

/// The scheduler's reason, if it names a rule that would let the replacement in once the pod has gone.
fn read_unschedulable<'a>(reader: &mut Reader<'a>, pod: &Pod, around: &Surroundings<'_, 'a>) -> Option<String> {
    let why = around.replicas.pods().filter(|other| other.node.is_none()).find_map(|other| other.trouble.as_ref())?;
    let mut named = pod.placement.rules.iter().filter(|rule| match &rule.spread {
        Some(spread) => spread.max_skew.is_some() && why.contains("topology spread"),
        None => why.contains("anti-affinity"),
    });
    let is_in_the_way = named.any(|rule| match read_domains(reader, pod, rule, around) {
        Ok(domains) => domains.is_some_and(|domains| domains.would_open_up()),
        Err(unknown) => !unknown.is_pending(),
    });
    is_in_the_way.then(|| why.clone())
}
