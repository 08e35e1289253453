//! Whether a pod is replaced before it stops.

use crate::model::time::Time;
use crate::model::{Action, Amount, Claim, Drain, Outcome, Pod, Workload, WorkloadKind, names};
use crate::plan::fact::Fact;
use crate::plan::planner::Reader;
use crate::plan::routes::Backend;

pub const SURGE_IS_OFF: &str = "lastcall/surge is false";

#[derive(Clone, PartialEq)]
pub enum MoveBy {
    /// Its replacement starts first.
    Evacuation,
    /// It is evicted first, for this reason.
    Eviction(String),
    /// It is evicted first, because its replacement could not come beside it, for this reason.
    InTheWay(String),
}

impl MoveBy {
    pub fn of(
        backend: &Backend<'_>,
        workload: Option<&Workload>,
        has_exclusive_volume: bool,
        tolerates_cordon: bool,
        drain: &Drain,
    ) -> Self {
        let pod = backend.pod;
        let Some(workload) =
            workload.filter(|workload| matches!(workload.kind, WorkloadKind::Deployment | WorkloadKind::Rollout))
        else {
            return Self::Eviction(match (workload, &pod.controller) {
                (Some(workload), _) => workload.to_string(),
                (None, Some(owner)) => owner.to_string(),
                (None, None) => "no controller, so nothing replaces it".to_owned(),
            });
        };
        let mut selectors = backend.services.iter().flat_map(|service| &service.selector);
        let always = [
            (drain.fallen_back.contains(&workload.uid), "no replacement came in time"),
            (workload.deleting || workload.replicas == 0, "its Deployment is being removed"),
        ];
        let until_detached = [
            (pod.annotations.surge == Some(false), SURGE_IS_OFF),
            (workload.has_traffic_routing, "its Rollout has trafficRouting"),
            (workload.max_surge.is_none() && workload.kind == WorkloadKind::Rollout, "its Rollout is blue-green"),
            (workload.max_surge.is_none(), "its strategy is Recreate"),
            (max_surge(pod, workload) == 0, "its maxSurge is 0"),
            (has_exclusive_volume, "its volume cannot attach twice"),
            (tolerates_cordon, "it tolerates the cordon"),
            (
                selectors.any(|selector| names::HASH_LABELS.iter().any(|hash| selector.uses(hash))),
                "a Service selects it by its hash",
            ),
            (pod.ready_since.is_none(), "it is not ready"),
        ];
        let mut obstacles = always.into_iter().chain(until_detached.into_iter().filter(|_| !pod.detached));
        obstacles.find(|(applies, _)| *applies).map_or(Self::Evacuation, |(_, why)| Self::Eviction(why.to_owned()))
    }
}

pub fn max_surge(pod: &Pod, workload: &Workload) -> u32 {
    pod.annotations.max_surge.or(workload.max_surge).unwrap_or(Amount::Count(0)).of(workload.replicas)
}

/// Whether a Deployment's or a Rollout's pod has a volume that its replacement could not attach beside it.
pub fn read_exclusive_volume(reader: &mut Reader<'_>, pod: &Pod) -> Fact<bool> {
    let shared = pod.claims.iter().filter(|claim| claim.shared && pod.may_be_evacuated());
    let claims: Vec<_> = shared.map(|claim| read_claim(reader, &pod.id.namespace, &claim.name)).collect();
    claims
        .into_iter()
        .try_fold(pod.has_inline_disk, |any, claim| Ok(claim?.is_some_and(|claim| claim.exclusive) || any))
}

/// `None` for a claim that does not exist.
pub fn read_claim<'a>(reader: &mut Reader<'a>, namespace: &str, name: &str) -> Fact<Option<&'a Claim>> {
    let action = Action::ReadClaim { namespace: namespace.to_owned(), name: name.to_owned() };
    let answer = reader.read(action, Time::default(), format_args!("the volume claim {name}"))?;
    Ok(if let Outcome::Claim(claim) = &answer.outcome { Some(claim) } else { None })
}
