//! Finds what replicates a pod: a built-in workload, an Argo Rollout, or some other controller.

use std::borrow::Cow;

use crate::model::{Drain, Filter, Kind, Pod, Query, Workload, WorkloadKind, names};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::planner::Reader;

/// `None` for a pod that has no replicas to keep. Under a PodDisruptionBudget, an unknown controller's are left to that.
pub fn read<'a>(
    reader: &mut Reader<'a>,
    drain: &Drain,
    pod: &Pod,
    has_budget: Fact<bool>,
) -> Fact<Option<Cow<'a, Workload>>> {
    let built_in = pod.workload().map(|(kind, name)| read_named(reader, pod, kind, &name)).transpose();
    let rollout = pod.rollout().map(|name| read_named(reader, pod, WorkloadKind::Rollout, name));
    Ok(match (built_in?.flatten(), rollout) {
        (_, Some(Err(pending @ Unknown::Pending { .. }))) => return Err(pending),
        // Its steps set each ReplicaSet's size, so replicas are counted within that.
        (Some(set), Some(Ok(Some(rollout)))) => Some(Cow::Owned(Workload {
            replicas: set.replicas,
            selector: set.selector.without(&names::HASH_LABELS),
            failure: set.failure.clone(),
            deleting: set.deleting || rollout.deleting,
            ..rollout.clone()
        })),
        (Some(workload), _) => Some(Cow::Borrowed(workload)),
        (None, _) => read_other(reader, drain, pod, has_budget)?.map(Cow::Owned),
    })
}

fn read_named<'a>(reader: &mut Reader<'a>, pod: &Pod, kind: WorkloadKind, name: &str) -> Fact<Option<&'a Workload>> {
    let query = Query::new(Kind::Workload(kind), &pod.id.namespace, Filter::Named(name.to_owned()));
    let named = reader.watch::<Workload>(query, format_args!("{kind:?} {name}")).listed()?;
    Ok(named.into_iter().find(|workload| workload.selector.matches(&pod.labels)))
}

/// Such a controller's replica count is taken to be its pods when the drain began.
fn read_other(reader: &mut Reader<'_>, drain: &Drain, pod: &Pod, has_budget: Fact<bool>) -> Fact<Option<Workload>> {
    let Some(owner) = pod.controller.as_ref().filter(|_| !pod.runs_to_completion) else { return Ok(None) };
    if has_budget? {
        return Ok(None);
    }
    let pods = reader.watch::<Pod>(Query::owned_by(&owner.uid, pod), format_args!("the pods of {owner}")).listed()?;
    let running = || pods.iter().filter(|pod| pod.is_running()).count() as u32;
    Ok(Some(Workload {
        kind: WorkloadKind::Other,
        name: owner.to_string(),
        uid: owner.uid.clone(),
        replicas: drain.owners.get(&owner.uid).copied().unwrap_or_else(running),
        ..Workload::default()
    }))
}
