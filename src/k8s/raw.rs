//! Kubernetes objects with only the fields that lastcall reads. A pod's environment and its managed
//! fields are most of its size, and are skipped without being built.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time as KubeTime};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{ApiResource, DynamicResourceScope, GroupVersionKind};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::model::time::Time;
use crate::model::{BindingApi, Kind, Labels, Taint, WorkloadKind};

/// By the name of each resource.
pub type Quantities = BTreeMap<String, String>;

pub fn resource(group: &str, version: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

pub fn core(kind: &str) -> ApiResource {
    resource("", "v1", kind)
}

pub fn resource_of(kind: Kind) -> ApiResource {
    match kind {
        Kind::Node => core("Node"),
        Kind::Pod => core("Pod"),
        Kind::Service => core("Service"),
        Kind::Workload(WorkloadKind::ReplicationController) => core("ReplicationController"),
        Kind::Workload(WorkloadKind::Rollout) => resource("argoproj.io", "v1alpha1", "Rollout"),
        Kind::Workload(kind) => resource("apps", "v1", &format!("{kind:?}")),
        Kind::Budget => resource("policy", "v1", "PodDisruptionBudget"),
        Kind::Endpoints => resource("discovery.k8s.io", "v1", "EndpointSlice"),
        Kind::Binding(BindingApi::Controller) => resource("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding"),
        Kind::Binding(BindingApi::AutoMode) => resource("eks.amazonaws.com", "v1", "TargetGroupBinding"),
        Kind::Pause => core("ConfigMap"),
        Kind::Attachment => resource("storage.k8s.io", "v1", "VolumeAttachment"),
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, bound = "S: Deserialize<'de> + Default, U: Deserialize<'de> + Default")]
pub struct Raw<S = Spec, U = Status> {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: S,
    pub status: U,
    pub endpoints: Option<Vec<Endpoint>>,
    pub data: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct List<T> {
    pub metadata: ListMeta,
    pub items: Option<Vec<T>>,
}

/// The version is required, so that a proxy's own JSON cannot pass for an empty list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListMeta {
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub continue_: Option<String>,
    pub remaining_item_count: Option<u32>,
}

impl<S, U> Raw<S, U> {
    pub fn name(&self) -> String {
        self.metadata.name.clone().unwrap_or_default()
    }

    pub fn uid(&self) -> String {
        self.metadata.uid.clone().unwrap_or_default()
    }

    /// Versions of one kind of object are increasing integers.
    pub fn version(&self) -> u64 {
        self.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or_default()
    }
}

impl<S, U> kube::Resource for Raw<S, U> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(of: &ApiResource) -> Cow<'_, str> {
        of.kind.as_str().into()
    }

    fn group(of: &ApiResource) -> Cow<'_, str> {
        of.group.as_str().into()
    }

    fn version(of: &ApiResource) -> Cow<'_, str> {
        of.version.as_str().into()
    }

    fn plural(of: &ApiResource) -> Cow<'_, str> {
        of.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
        creation_timestamp: Option<KubeTime>,
        deletion_timestamp: Option<KubeTime>,
    }
    let slim = Slim::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: slim.name,
        namespace: slim.namespace,
        uid: slim.uid,
        resource_version: slim.resource_version,
        labels: slim.labels,
        annotations: slim.annotations.map(|mut all| {
            all.remove("kubectl.kubernetes.io/last-applied-configuration");
            all
        }),
        owner_references: slim.owner_references,
        creation_timestamp: slim.creation_timestamp,
        deletion_timestamp: slim.deletion_timestamp,
        ..ObjectMeta::default()
    })
}

macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$meta])* pub $field: $type,)* }
    )*};
}

fields! {
    /// The specs of all the kinds that are watched. They share no field name with different shapes.
    Spec {
        // Pod
        node_name: Option<String>,
        priority: i32,
        priority_class_name: String,
        restart_policy: String,
        node_selector: Labels,
        affinity: Option<Box<Affinity>>,
        topology_spread_constraints: Vec<TopologySpreadConstraint>,
        termination_grace_period_seconds: Option<i64>,
        host_network: bool,
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        volumes: Vec<Volume>,
        tolerations: Vec<Taint>,
        // Node
        #[serde(rename = "providerID")]
        provider_id: String,
        unschedulable: bool,
        taints: Vec<Taint>,
        // Workloads, budgets and Services
        replicas: Option<u32>,
        selector: Value,
        strategy: Strategy,
        min_ready_seconds: u32,
        external_traffic_policy: String,
        external_name: String,
        publish_not_ready_addresses: bool,
        ports: Vec<Port>,
        // TargetGroupBinding
        target_type: String,
        #[serde(rename = "targetGroupARN")]
        target_group_arn: String,
        service_ref: Named,
        iam_role_arn_to_assume: String,
    }
    Status {
        conditions: Option<Vec<Condition>>,
        phase: String,
        #[serde(rename = "podIPs")]
        pod_ips: Vec<Address>,
        container_statuses: Vec<ContainerStatus>,
        init_container_statuses: Vec<ContainerStatus>,
        addresses: Vec<Address>,
        volumes_attached: Vec<Named>,
        node_info: NodeInfo,
        disruptions_allowed: i32,
        desired_healthy: i32,
        expected_pods: i32,
    }
    Condition {
        #[serde(rename = "type")]
        kind: String,
        status: String,
        reason: String,
        message: String,
        last_transition_time: Option<Time>,
    }
    Container { ports: Vec<Port>, lifecycle: Lifecycle, resources: Requirements, restart_policy: String, }
    Requirements { requests: Quantities, limits: Quantities, }
    Lifecycle { pre_stop: Handler, }
    Handler { sleep: Option<Sleep>, exec: Exec, }
    Sleep { seconds: i64, }
    Exec { command: Vec<String>, }
    Port { host_port: Option<i32>, node_port: Option<i32>, }
    Volume {
        name: String,
        persistent_volume_claim: Option<Named>,
        ephemeral: Option<IgnoredAny>,
        aws_elastic_block_store: Option<IgnoredAny>,
    }
    Strategy { rolling_update: Option<RollingUpdate>, canary: Option<RollingUpdate>, }
    /// A Deployment's, or the canary strategy of a Rollout.
    RollingUpdate {
        max_surge: Option<IntOrString>,
        max_unavailable: Option<IntOrString>,
        traffic_routing: Option<IgnoredAny>,
    }
    Named { #[serde(alias = "claimName")] name: String, }
    Address { #[serde(alias = "ip")] address: String, }
    NodeInfo { #[serde(rename = "bootID")] boot_id: String, kubelet_version: String, }
    ContainerStatus { state: ContainerState, }
    ContainerState { waiting: Option<Condition>, running: Option<IgnoredAny>, terminated: Option<IgnoredAny>, }
    Endpoint { conditions: EndpointConditions, node_name: String, target_ref: Reference, }
    EndpointConditions { ready: Option<bool>, }
    Reference { uid: String, }
    /// The spec of a PersistentVolumeClaim or a PersistentVolume.
    Storage {
        access_modes: Vec<String>,
        volume_name: String,
        csi: Option<Handle>,
        aws_elastic_block_store: Option<Handle>,
    }
    Handle { #[serde(alias = "volumeID")] volume_handle: String, }
    Lease { holder_identity: Option<String>, }
    Nothing {}
}

impl Status {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().flatten().find(|condition| condition.kind == kind)
    }

    pub fn true_condition(&self, kind: &str) -> Option<&Condition> {
        self.condition(kind).filter(|condition| condition.status == "True")
    }
}
