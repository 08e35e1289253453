//! Single reads and writes of Nodes, pods and volumes.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::listing::LARGEST_PAGE;
use super::raw::{Nothing, Raw, Storage, core, resource_of};
use super::{Failure, Kubernetes, facts, path};
use crate::model::names;
use crate::model::time::Time;
use crate::model::{
    BindingApi, Claim, Condition, Instance, Kind, Node, NodeChange, Outcome, Pod, PodChange, PodId, TargetGroup,
};

type Written = Raw<Nothing, Nothing>;

impl Kubernetes {
    pub async fn node(&self, name: &str) -> Result<Option<Node>, Failure> {
        Ok(self.get(&core("Node"), "", name).await?.map(facts::node))
    }

    /// What `keep` makes of the Nodes that match a label selector, which may be empty.
    pub async fn nodes<T>(&self, selector: &str, mut keep: impl FnMut(Node) -> Option<T>) -> Result<Vec<T>, Failure> {
        self.list(&core("Node"), "", ListParams::default().labels(selector), |raw| keep(facts::node(raw))).await
    }

    /// By node, the UIDs of the controllers whose pods a drain would move. A pod with none stands for itself.
    pub async fn pod_owners(&self) -> Result<BTreeMap<String, BTreeSet<String>>, Failure> {
        let mut owners = BTreeMap::<String, BTreeSet<String>>::new();
        let add = |raw: Raw| {
            let pod = facts::pod(raw);
            if let (false, Some(node)) = (pod.stays(), pod.node) {
                owners.entry(node).or_default().insert(pod.controller.map_or(pod.id.uid, |owner| owner.uid));
            }
        };
        self.visit(&core("Pod"), "", ListParams::default().fields("status.phase=Running"), add).await?;
        Ok(owners)
    }

    /// The Node that the instance's agent has labelled, from the API server's cache.
    pub async fn labelled_node(&self, instance: &str) -> Result<Option<Node>, Failure> {
        let params = ListParams::default().labels(&format!("{}={instance}", names::INSTANCE_LABEL)).match_any();
        let nodes = self.list(&core("Node"), "", params, |raw| Some(facts::node(raw))).await?;
        Ok(nodes.into_iter().find(|node| node.instance_id() == Some(instance)))
    }

    /// Tries the usual names and the label before it lists every Node.
    pub async fn find_node(&self, instance: &Instance) -> Result<Option<Node>, Failure> {
        let is_ours = |node: &Node| node.instance_id() == Some(&instance.id);
        for name in instance.hostname.iter().chain([&instance.id]) {
            if let Some(node) = self.node(name).await?.filter(is_ours) {
                return Ok(Some(node));
            }
        }
        if let Some(node) = self.labelled_node(&instance.id).await? {
            return Ok(Some(node));
        }
        // Without a cloud provider, Nodes have no provider id.
        let has_our_address = |node: &Node| {
            node.instance.is_none() && instance.addresses.iter().any(|ours| node.addresses.contains(ours))
        };
        Ok(self.nodes("", |node| (is_ours(&node) || has_our_address(&node)).then_some(node)).await?.pop())
    }

    pub async fn update_node(&self, change: &NodeChange) -> Result<Outcome, Failure> {
        let mut patch = json!({"metadata": {
            "resourceVersion": change.version.to_string(),
            "labels": change.labels,
            "annotations": change.annotations,
        }});
        if let Some(cordon) = change.cordon {
            patch["spec"] = json!({"unschedulable": cordon.then_some(true)});
        }
        written(self.patch(&core("Node"), "", &change.name, &patch).await)
    }

    /// Sets or removes one annotation. It needs no guard: other annotations are left as they are.
    /// Asks for a drain, with or without a deadline, or withdraws the request. `None` leaves the deadline as it is.
    pub async fn request_drain(
        &self,
        node: &str,
        is_wanted: bool,
        deadline: Option<Option<Time>>,
    ) -> Result<Outcome, Failure> {
        let mut annotations = json!({names::DRAIN_REQUEST: is_wanted.then_some("true")});
        if let Some(deadline) = deadline {
            annotations[names::DEADLINE] = json!(deadline);
        }
        self.patch_node(node, json!({"annotations": annotations})).await
    }

    pub async fn annotate_node(&self, node: &str, name: &str, value: Option<&str>) -> Result<Outcome, Failure> {
        self.patch_node(node, json!({"annotations": {name: value}})).await
    }

    pub(super) async fn patch_node(&self, node: &str, metadata: Value) -> Result<Outcome, Failure> {
        written(self.patch(&core("Node"), "", node, &json!({"metadata": metadata})).await)
    }

    /// Tries, as a dry run, a change to the Node that the admission policy does not allow an agent.
    pub async fn may_label_freely(&self, node: &str) -> Result<bool, Failure> {
        let patch = Patch::Strategic(json!({"metadata": {"labels": {"lastcall/check": "true"}}}));
        match self
            .send::<IgnoredAny>(path(&core("Node"), "").patch_metadata(node, &PatchParams::default().dry_run(), &patch))
            .await
        {
            Err(Failure { code: 403, .. }) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// The target groups of this account that TargetGroupBindings name.
    pub async fn bound_groups(&self) -> Result<Vec<TargetGroup>, Failure> {
        let mut groups = Vec::new();
        for api in [BindingApi::Controller, BindingApi::AutoMode] {
            let keep = |raw: Raw| facts::bound_group(&raw);
            match self.list(&resource_of(Kind::Binding(api)), "", ListParams::default(), keep).await {
                Err(Failure { code: 404, .. }) => {}
                listed => groups.extend(listed?),
            }
        }
        Ok(groups)
    }

    pub async fn set_condition(&self, node: &str, condition: &Condition, flips: bool) -> Result<Outcome, Failure> {
        let now = Time::now().to_string();
        let mut shown = json!({
            "type": names::CONDITION,
            "status": if condition.drained { "True" } else { "False" },
            "reason": condition.reason,
            "message": condition.message,
            "lastHeartbeatTime": now,
        });
        if flips {
            shown["lastTransitionTime"] = json!(now);
        }
        let patch = Patch::Strategic(json!({"status": {"conditions": [shown]}}));
        written(
            self.send(path(&core("Node"), "").patch_subresource("status", node, &PatchParams::default(), &patch)).await,
        )
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Failure> {
        // In one page: an API server may go to etcd for a second, and scan every pod there.
        let params = ListParams::default().fields(&format!("spec.nodeName={node}")).limit(LARGEST_PAGE as u32);
        self.list(&core("Pod"), "", params, |raw| Some(facts::pod(raw))).await
    }

    pub async fn change_pod(&self, pod: &PodId, change: &PodChange) -> Result<Outcome, Failure> {
        let mut metadata = match change {
            PodChange::Evict { grace, version, .. } => {
                let options = json!({"gracePeriodSeconds": grace.map(|grace| grace.as_secs())});
                return self.evict(pod, options, *version).await;
            }
            PodChange::TryEviction { .. } => return self.evict(pod, json!({"dryRun": ["All"]}), None).await,
            PodChange::SetNotReady { version } => return self.set_not_ready(pod, *version).await,
            PodChange::SetReady { version, since } => {
                return self.set_pod_condition(pod, pod_condition("Ready", true, None, *since), Some(*version)).await;
            }
            PodChange::SetDisruptionTarget => {
                let why = ("DeletionByLastcall", "lastcall: deleting before the node's instance ends");
                let condition = pod_condition("DisruptionTarget", true, Some(why), Time::now());
                return self.set_pod_condition(pod, condition, None).await;
            }
            PodChange::Delete { grace } => {
                return self.delete(pod, grace.as_secs().try_into().unwrap_or(u32::MAX)).await;
            }
            PodChange::EndGrace => return self.delete(pod, 1).await,
            PodChange::Mark(expiry) => json!({"annotations": {names::LEAVING: expiry}}),
            PodChange::Unmark => json!({"annotations": {names::LEAVING: null}}),
            PodChange::ClearRequest => json!({"annotations": {names::EVICTION_REQUEST: null}}),
            PodChange::Detach(detachment) => {
                let (version, kind) = if detachment.from_rollout {
                    ("argoproj.io/v1alpha1", "Rollout")
                } else {
                    ("apps/v1", "Deployment")
                };
                json!({
                    "labels": {detachment.hash_label(): null},
                    "annotations": {detachment.annotation(): json!(detachment).to_string(), names::LEAVING: null},
                    // An owner, but not the controller: a budget fails on a controller that it cannot scale.
                    "ownerReferences": [{"apiVersion": version, "kind": kind, "name": detachment.deployment, "uid": detachment.deployment_uid}],
                })
            }
            // Its mark stays, since the pod may be out of traffic and other nodes must not count on it.
            PodChange::Reattach(detachment) => json!({"labels": {detachment.hash_label(): detachment.hash}}),
            PodChange::ClearDetachment(detachment) => json!({
                "annotations": {detachment.annotation(): null, names::LEAVING: null},
                "ownerReferences": [{"$patch": "delete", "uid": detachment.deployment_uid}],
            }),
        };
        if let PodChange::Detach(detachment) | PodChange::ClearDetachment(detachment) = change
            && detachment.added_safe_to_evict
        {
            metadata["annotations"][names::SAFE_TO_EVICT] =
                json!(matches!(change, PodChange::Detach(_)).then_some("true"));
        }
        // A UID cannot change, so a new pod of the same name refuses the patch.
        metadata["uid"] = json!(pod.uid);
        written(self.patch(&core("Pod"), &pod.namespace, &pod.name, &json!({"metadata": metadata})).await)
    }

    /// With `version`, it applies to that version of the pod only.
    async fn set_pod_condition(&self, pod: &PodId, condition: Value, version: Option<u64>) -> Result<Outcome, Failure> {
        let mut metadata = json!({"uid": pod.uid});
        version.into_iter().for_each(|version| metadata["resourceVersion"] = json!(version.to_string()));
        let patch = Patch::Strategic(json!({"metadata": metadata, "status": {"conditions": [condition]}}));
        let pods = path(&core("Pod"), &pod.namespace);
        written(self.send(pods.patch_subresource("status", &pod.name, &PatchParams::default(), &patch)).await)
    }

    async fn set_not_ready(&self, pod: &PodId, version: u64) -> Result<Outcome, Failure> {
        let why = (names::NOT_READY_REASON, "lastcall: leaving its Services' endpoints before its eviction");
        match self.set_pod_condition(pod, pod_condition("Ready", false, Some(why), Time::now()), Some(version)).await {
            Err(Failure { code: 400 | 403 | 422, message, .. }) => Ok(Outcome::Denied(message)),
            answer => answer,
        }
    }

    async fn evict(&self, pod: &PodId, mut options: Value, version: Option<u64>) -> Result<Outcome, Failure> {
        let params = PostParams { dry_run: options["dryRun"].is_array(), ..PostParams::default() };
        options["preconditions"] =
            json!({"uid": pod.uid, "resourceVersion": version.map(|version| version.to_string())});
        let eviction: Value = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace, "annotations": {names::SKIP_GATE: "true"}},
            "deleteOptions": options,
        });
        let pods = path(&core("Pod"), &pod.namespace);
        match self.send(pods.create_subresource("eviction", &pod.name, &params, eviction.to_string().into())).await {
            Err(failure) if failure.causes.iter().any(|cause| cause == "DisruptionBudget") => Ok(Outcome::Refused),
            // A webhook chooses its own status code, so only the API server's wording shows one.
            Err(failure) if failure.message.starts_with("admission webhook") => Ok(Outcome::Denied(failure.message)),
            Err(Failure { code: 409, .. }) if version.is_some() => Ok(Outcome::Conflict),
            answer => stopped(answer),
        }
    }

    async fn delete(&self, pod: &PodId, grace_seconds: u32) -> Result<Outcome, Failure> {
        let params = DeleteParams::default()
            .grace_period(grace_seconds)
            .preconditions(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        stopped(self.send(path(&core("Pod"), &pod.namespace).delete(&pod.name, &params)).await)
    }

    pub async fn claim(&self, namespace: &str, name: &str) -> Result<Option<Claim>, Failure> {
        let Some(claim) = self.get::<Raw<Storage, Nothing>>(&core("PersistentVolumeClaim"), namespace, name).await?
        else {
            return Ok(None);
        };
        let exclusive = !claim.spec.access_modes.iter().any(|mode| mode.ends_with("Many"));
        let volume = match claim.spec.volume_name.as_str() {
            "" => None,
            name => self.get::<Raw<Storage, Nothing>>(&core("PersistentVolume"), "", name).await?,
        };
        let handle = volume.and_then(|volume| match (volume.spec.csi, volume.spec.aws_elastic_block_store) {
            (Some(csi), _) => Some(csi.volume_handle),
            // An in-tree volume's id may be `aws://<zone>/<id>`, and it is attached by its bare id.
            (None, in_tree) => in_tree?.volume_handle.rsplit('/').next().map(str::to_owned),
        });
        Ok(Some(Claim { exclusive, handle }))
    }
}

/// `why` is its reason and its message.
fn pod_condition(kind: &str, holds: bool, why: Option<(&str, &str)>, since: Time) -> Value {
    let (status, (reason, message)) = (if holds { "True" } else { "False" }, why.unzip());
    json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": since.to_string()})
}

fn written(answer: Result<Written, Failure>) -> Result<Outcome, Failure> {
    match answer {
        Ok(object) => Ok(Outcome::Written(object.version())),
        Err(Failure { code: 404, .. }) => Ok(Outcome::Gone),
        Err(Failure { code: 409, .. }) => Ok(Outcome::Conflict),
        Err(failure) => Err(failure),
    }
}

fn stopped(answer: Result<IgnoredAny, Failure>) -> Result<Outcome, Failure> {
    match answer {
        Ok(_) => Ok(Outcome::Done),
        Err(Failure { code: 404, .. }) => Ok(Outcome::Gone),
        // The name now belongs to another pod. Any other conflict is worth another try.
        Err(failure) if failure.code == 409 && failure.message.contains("UID") => Ok(Outcome::Gone),
        Err(failure) => Err(failure),
    }
}
