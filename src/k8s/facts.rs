//! Turns Kubernetes objects into the planner's facts.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use super::raw::{Container, Raw};
use super::{scheduling, selectors};
use crate::model::names;
use crate::model::notice::message::is_instance_id;
use crate::model::pre_stop::leading_sleep;
use crate::model::time::{Time, seconds, signed_seconds};
use crate::model::{
    Amount, AnnotationReader, Attachment, Binding, Budget, ClusterPause, Condition, Detachment, Endpoints,
    EvictionRequest, Kind, Node, Object, Owner, Pod, PodAnnotations, PodId, SAVED_VERSION, Saved, Service,
    StableFields, Taint, TargetGroup, VolumeClaim, Workload, WorkloadKind, parse_switch,
};

/// In bytes. Another node wrote it, and a copy goes into the saved state, which shares 256 KiB with all other annotations.
const LARGEST_RELAYED: usize = 2560;
const POOL_LABELS: [&str; 5] = [
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "kops.k8s.io/instancegroup",
    "karpenter.sh/nodepool",
    "node.kubernetes.io/instance-type",
];

pub fn object(kind: Kind, raw: Raw) -> Object {
    match kind {
        Kind::Node => node(raw).into(),
        Kind::Pod => pod(raw).into(),
        Kind::Workload(kind) => workload(kind, raw).into(),
        Kind::Budget => budget(&raw).into(),
        Kind::Service => service(&raw).into(),
        Kind::Endpoints => endpoints(raw).into(),
        Kind::Binding(_) => binding(raw).into(),
        Kind::Attachment => Attachment.into(),
        Kind::Pause => ClusterPause.into(),
    }
}

fn from_json<T: for<'de> Deserialize<'de>>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|_| "not what lastcall writes".to_owned())
}

pub fn node(raw: Raw) -> Node {
    let (name, uid, version) = (raw.name(), raw.uid(), raw.version());
    let (labels, annotations) = (raw.metadata.labels.unwrap_or_default(), raw.metadata.annotations.unwrap_or_default());
    let mut reader = AnnotationReader { annotations: &annotations, mistakes: Vec::new() };
    let saved = reader.read(names::SAVED_STATE, |text| match from_json::<StableFields>(text)? {
        lasting if lasting.version == SAVED_VERSION => from_json(text),
        later => Ok(Saved::from(later)),
    });
    let relayed = annotations.iter().filter(|(name, _)| name.starts_with(names::RELAYED_PREFIX));
    let provider = raw.spec.provider_id;
    Node {
        name,
        uid,
        version,
        // A provider id that is not EC2's names some other machine, and is kept so that it never matches.
        instance: (!provider.is_empty())
            .then(|| provider.rsplit('/').next().filter(|id| is_instance_id(id)).unwrap_or(&provider).to_owned()),
        region: labels.get("topology.kubernetes.io/region").cloned(),
        pool: POOL_LABELS.iter().find_map(|label| labels.get(*label).cloned()).unwrap_or_default(),
        zone: labels.get(names::ZONE_LABEL).cloned(),
        cluster: labels.get("alpha.eksctl.io/cluster-name").cloned(),
        is_of_kops: labels.contains_key("kops.k8s.io/instancegroup"),
        agent: labels.get(names::INSTANCE_LABEL).cloned(),
        is_ready: raw.status.true_condition("Ready").is_some(),
        not_ready_since: raw
            .status
            .condition("Ready")
            .filter(|ready| ready.status != "True")
            .and_then(|ready| ready.last_transition_time),
        has_load_balancer_request: labels.contains_key(names::LOAD_BALANCER_REQUEST),
        cordoned: raw.spec.unschedulable,
        excluded: labels.get(names::EXCLUSION_LABEL).is_some_and(|value| value != "false"),
        included: labels.get(names::EXCLUSION_LABEL).is_some_and(|value| value == "false"),
        autoscaler_taint: names::AUTOSCALER_TAINTS
            .into_iter()
            .find(|key| raw.spec.taints.iter().any(|taint| taint.key == *key)),
        drain_requested: reader.read(names::DRAIN_REQUEST, parse_switch).unwrap_or(false),
        requested_deadline: reader
            .read(names::DEADLINE, |text| Time::parse(text).ok_or("not a time such as 2027-01-08T12:00:00Z".into())),
        paused: labels.get(names::PAUSED).is_some_and(|value| parse_switch(value) != Ok(false)),
        paused_since: annotations.get(names::PAUSED).and_then(|text| Time::parse(text)),
        relayed: relayed
            .map(|(name, value)| {
                (name.clone(), (value.len() <= LARGEST_RELAYED).then(|| from_json(value).ok()).flatten())
            })
            .collect(),
        saved,
        condition: raw.status.condition(names::CONDITION).map(|shown| Condition {
            drained: shown.status == "True",
            reason: shown.reason.clone(),
            message: shown.message.clone(),
        }),
        addresses: raw
            .status
            .addresses
            .into_iter()
            .map(|entry| entry.address)
            .filter(|address| address.parse::<std::net::IpAddr>().is_ok())
            .collect(),
        boot: raw.status.node_info.boot_id,
        volumes: raw.status.volumes_attached.into_iter().map(|volume| volume.name).collect(),
        mistakes: reader.mistakes,
    }
}

pub fn pod(raw: Raw) -> Pod {
    let id = PodId { namespace: raw.metadata.namespace.clone().unwrap_or_default(), name: raw.name(), uid: raw.uid() };
    let (version, trouble) = (raw.version(), trouble(&raw));
    let Raw { metadata, spec, status, .. } = raw;
    let (mut labels, annotations) = (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
    let stored = |name: &str| from_json::<Detachment>(annotations.get(name)?).ok();
    let of_rollout = || Some(Detachment { from_rollout: true, ..stored(names::DETACHED_FROM_ROLLOUT)? });
    let detachment = stored(names::DETACHED).or_else(of_rollout).map(Box::new);
    let detached = detachment.as_ref().is_some_and(|detachment| !labels.contains_key(detachment.hash_label()));
    if let Some(detachment) = &detachment {
        labels.entry(detachment.hash_label().to_owned()).or_insert_with(|| detachment.hash.clone());
    }
    let containers = || spec.containers.iter().chain(&spec.init_containers);
    let declares_ports = spec.containers.iter().any(|container| !container.ports.is_empty());
    let may_serve = |container: &&Container| !declares_ports || !container.ports.is_empty();
    let claims = spec.volumes.iter().filter_map(|volume| match &volume.persistent_volume_claim {
        Some(claim) => Some(VolumeClaim { name: claim.name.clone(), shared: true }),
        None => volume.ephemeral.map(|_| VolumeClaim { name: format!("{}-{}", id.name, volume.name), shared: false }),
    });
    let taints = [names::CORDON_TAINT].into_iter().chain(names::AUTOSCALER_TAINTS);
    let controller = metadata.owner_references.into_iter().flatten().find(|owner| owner.controller == Some(true));
    let eviction = status.true_condition("DisruptionTarget").filter(|target| target.reason == "EvictionByEvictionAPI");
    let is_set_not_ready = status
        .condition("Ready")
        .is_some_and(|ready| ready.status == "False" && ready.reason == names::NOT_READY_REASON);
    let ready = status.true_condition(if is_set_not_ready { "ContainersReady" } else { "Ready" });
    let grace = signed_seconds(spec.termination_grace_period_seconds.unwrap_or(30));
    Pod {
        version,
        placement: scheduling::placement(&spec, &id.namespace, &labels),
        usage: scheduling::usage(&spec),
        labels: Arc::new(labels),
        controller: controller.map(|owner| Owner { kind: owner.kind, name: owner.name, uid: owner.uid }),
        is_static: annotations.contains_key("kubernetes.io/config.mirror"),
        created: metadata.creation_timestamp.map(|created| Time::of_api_server(created.0)).unwrap_or_default(),
        scheduled: status.true_condition("PodScheduled").and_then(|scheduled| scheduled.last_transition_time),
        ready_since: ready.map(|ready| ready.last_transition_time.unwrap_or_default()),
        is_set_not_ready,
        pending: status.phase == "Pending",
        has_begun_init: status
            .init_container_statuses
            .iter()
            .any(|init| init.state.running.or(init.state.terminated).is_some()),
        runs_to_completion: matches!(spec.restart_policy.as_str(), "Never" | "OnFailure"),
        finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
        terminating: metadata.deletion_timestamp.map(|deleted| Time::of_api_server(deleted.0)),
        evicted: eviction.and_then(|eviction| eviction.last_transition_time).map(Time::of_api_server),
        grace,
        priority: spec.priority,
        tolerates: taints.filter(|key| spec.tolerations.iter().any(|toleration| tolerates(toleration, key))).collect(),
        claims: claims.collect(),
        has_inline_disk: spec.volumes.iter().any(|volume| volume.aws_elastic_block_store.is_some()),
        host_network: spec.host_network,
        declares_ports,
        host_ports: containers().flat_map(|container| &container.ports).filter_map(|port| port.host_port).collect(),
        pre_stop_sleep: spec
            .containers
            .iter()
            .filter(may_serve)
            .map(pre_stop_sleep)
            .min()
            .unwrap_or_default()
            .min(grace),
        has_safe_to_evict: annotations.contains_key(names::SAFE_TO_EVICT),
        addresses: status.pod_ips.into_iter().map(|entry| entry.address).collect(),
        trouble,
        detachment,
        detached,
        mark: annotations.get(names::LEAVING).and_then(|text| Time::parse(text)),
        request: annotations.get(names::EVICTION_REQUEST).and_then(|text| from_json(text).ok()).map(request_of_gate),
        annotations: PodAnnotations::read(&annotations),
        node: spec.node_name,
        id,
    }
}

/// The gate goes by the API server's clock.
fn request_of_gate(request: EvictionRequest) -> EvictionRequest {
    EvictionRequest { first: Time::of_api_server(request.first), last: Time::of_api_server(request.last), ..request }
}

fn pre_stop_sleep(container: &Container) -> Duration {
    let hook = &container.lifecycle.pre_stop;
    let native = hook.sleep.as_ref().map(|sleep| signed_seconds(sleep.seconds));
    native.or_else(|| leading_sleep(&hook.exec.command)).unwrap_or_default()
}

pub fn tolerates(toleration: &Taint, key: &str) -> bool {
    matches!(toleration.effect.as_str(), "" | "NoSchedule")
        && (toleration.key == key || toleration.key.is_empty() && toleration.operator == "Exists")
}

fn trouble(raw: &Raw) -> Option<String> {
    let unscheduled = raw.status.condition("PodScheduled").filter(|scheduled| scheduled.status == "False");
    let containers = raw.status.init_container_statuses.iter().chain(&raw.status.container_statuses);
    let waiting = containers.filter_map(|container| container.state.waiting.as_ref());
    let cause = unscheduled
        .into_iter()
        .chain(waiting)
        .find(|cause| !matches!(cause.reason.as_str(), "ContainerCreating" | "PodInitializing"))?;
    // The scheduler's remarks on preemption only repeat the cause.
    let message =
        cause.message.split(" preemption:").next().unwrap_or_default().replace(" no new claims to deallocate,", "");
    Some(format!("{} {message:.400}", cause.reason).trim().to_owned())
}

fn amount(value: &IntOrString) -> Option<Amount> {
    match value {
        IntOrString::Int(count) => u32::try_from(*count).ok().map(Amount::Count),
        IntOrString::String(share) => share.parse().ok(),
    }
}

fn workload(kind: WorkloadKind, raw: Raw) -> Workload {
    let rolling = raw.spec.strategy.rolling_update.as_ref().or(raw.spec.strategy.canary.as_ref());
    // Argo has Kubernetes' defaults, but does not write them into the object.
    let or_default = |value: &Option<IntOrString>| value.as_ref().map_or(Some(Amount::Percent(25)), amount);
    Workload {
        kind,
        name: raw.name(),
        uid: raw.uid(),
        replicas: raw.spec.replicas.unwrap_or(1),
        selector: selectors::read(&raw.spec.selector).unwrap_or_default(),
        max_surge: rolling.and_then(|rolling| or_default(&rolling.max_surge)),
        max_unavailable: rolling.and_then(|rolling| or_default(&rolling.max_unavailable)),
        has_traffic_routing: rolling.is_some_and(|rolling| rolling.traffic_routing.is_some()),
        min_ready: seconds(raw.spec.min_ready_seconds.into()),
        deleting: raw.metadata.deletion_timestamp.is_some(),
        failure: raw.status.true_condition("ReplicaFailure").map(|failure| format!("{:.400}", failure.message)),
    }
}

pub fn budget(raw: &Raw) -> Budget {
    let allowed = raw.status.disruptions_allowed.try_into().unwrap_or(0);
    Budget {
        name: raw.name(),
        uid: raw.uid(),
        version: raw.version(),
        selector: selectors::read(&raw.spec.selector),
        allowed,
        desired_healthy: raw.status.desired_healthy.try_into().unwrap_or(0),
        is_pinned: (1..=raw.status.desired_healthy).contains(&raw.status.expected_pods),
    }
}

fn service(raw: &Raw) -> Service {
    let node_ports = raw.spec.ports.iter().filter_map(|port| port.node_port);
    Service {
        name: raw.name(),
        // Unlike a budget's, an empty selector here selects nothing.
        selector: selectors::read(&raw.spec.selector)
            .filter(|selector| !selector.0.is_empty() && raw.spec.external_name.is_empty()),
        local_ports: node_ports.filter(|_| raw.spec.external_traffic_policy == "Local").collect(),
        publishes_not_ready: raw.spec.publish_not_ready_addresses,
    }
}

fn endpoints(raw: Raw) -> Endpoints {
    let (ready, not_ready): (Vec<_>, Vec<_>) =
        raw.endpoints.into_iter().flatten().partition(|endpoint| endpoint.conditions.ready != Some(false));
    Endpoints {
        ready: ready.into_iter().map(|endpoint| (endpoint.target_ref.uid, endpoint.node_name)).collect(),
        not_ready: not_ready.into_iter().map(|endpoint| endpoint.target_ref.uid).collect(),
    }
}

/// A group in another account cannot be reached with our credentials.
pub fn bound_group(binding: &Raw) -> Option<TargetGroup> {
    let arn = &binding.spec.target_group_arn;
    (binding.spec.iam_role_arn_to_assume.is_empty() && arn.starts_with("arn:")).then(|| TargetGroup(arn.clone()))
}

fn binding(raw: Raw) -> Binding {
    Binding { group: bound_group(&raw).filter(|_| raw.spec.target_type == "ip"), service: raw.spec.service_ref.name }
}
