//! The ConfigMaps, Leases and requests that the fleet shares.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::ListParams;
use serde_json::{Value, json};

use super::listing::Change;
use super::raw::{Lease, Nothing, Raw, core, resource};
use super::{Failure, Kubernetes};
use crate::model::names::LOAD_BALANCER_REQUEST;
use crate::model::time::Time;
use crate::model::{LeaseCall, LeaseOutcome, Office};

type Bare = Raw<Nothing, Nothing>;

#[derive(Clone, Debug, Default)]
pub struct SharedConfigMap {
    /// 0 if the ConfigMap does not exist.
    pub version: u64,
    pub entries: BTreeMap<String, String>,
}

impl From<Bare> for SharedConfigMap {
    fn from(raw: Bare) -> Self {
        Self { version: raw.version(), entries: raw.data }
    }
}

impl Kubernetes {
    /// Reports the Nodes' names, and then each that comes or goes with whether it exists, until the watch fails.
    pub async fn follow_node_names(
        &self,
        listed: impl FnOnce(BTreeSet<String>),
        changed: impl Fn(String, bool),
    ) -> Failure {
        let (kind, mut names) = (core("Node"), BTreeSet::new());
        let position =
            match self.visit_metadata(&kind, ListParams::default(), |node| _ = names.insert(node.name())).await {
                Ok(position) => position,
                Err(failure) => return failure,
            };
        listed(names.clone());
        let report = |change: Change<Nothing, Nothing>| match change {
            Change::Set(node) if names.insert(node.name()) => changed(node.name(), true),
            Change::Deleted(node) if names.remove(&node.name()) => changed(node.name(), false),
            _ => {}
        };
        self.follow(position, report).await
    }

    /// Reports the load balancer request of each Node that has one, and then each change, until the watch fails.
    pub async fn follow_requests(
        &self,
        listed: impl FnOnce(&BTreeMap<String, String>),
        changed: impl Fn(String, Option<&String>),
    ) -> Failure {
        let request = |node: Bare| Some((node.name(), node.metadata.annotations?.remove(LOAD_BALANCER_REQUEST)?));
        // From the API server's cache, or a selector would make it read every Node from etcd.
        let selector = format!("{LOAD_BALANCER_REQUEST}={}", self.namespace());
        let (kind, params) = (core("Node"), ListParams::default().labels(&selector).match_any());
        let mut requests = BTreeMap::new();
        let position = match self.visit_metadata(&kind, params, |node| requests.extend(request(node))).await {
            Ok(position) => position,
            Err(failure) => return failure,
        };
        listed(&requests);
        let report = |change: Change<Nothing, Nothing>| {
            let (name, now) = match change {
                Change::Set(node) => (node.name(), request(node)),
                Change::Deleted(node) => (node.name(), None),
            };
            let before = requests.remove(&name);
            requests.extend(now);
            if before.as_ref() != requests.get(&name) {
                changed(name.clone(), requests.get(&name));
            }
        };
        self.follow(position, report).await
    }

    /// The label is there for the leader's watch to select by. Each namespace that has agents has its own leader.
    pub async fn post_request(&self, node: &str, request: Option<String>) -> Result<(), Failure> {
        let labels = json!({LOAD_BALANCER_REQUEST: request.as_ref().map(|_| self.namespace())});
        let patch = json!({"metadata": {"labels": labels, "annotations": {LOAD_BALANCER_REQUEST: request}}});
        match self.patch::<Nothing>(&core("Node"), "", node, &patch).await {
            Err(Failure { code: 404, .. }) if request.is_none() => Ok(()),
            answer => answer.map(drop),
        }
    }

    pub async fn config_map(&self, name: &str) -> Result<SharedConfigMap, Failure> {
        let found = self.get::<Bare>(&core("ConfigMap"), self.namespace(), name).await?;
        Ok(found.map(SharedConfigMap::from).unwrap_or_default())
    }

    /// Sets entries, or removes those that are `null`. With `version`, it fails with 409 if the ConfigMap has changed.
    pub async fn post(&self, name: &str, entries: Value, version: Option<u64>) -> Result<(), Failure> {
        let kind = core("ConfigMap");
        let patch =
            json!({"metadata": {"resourceVersion": version.map(|version| version.to_string())}, "data": entries});
        let patch = if version.is_some() { patch } else { json!({"data": entries}) };
        if version != Some(0) {
            match self.patch::<Nothing>(&kind, self.namespace(), name, &patch).await {
                Err(Failure { code: 404, .. }) => {}
                answer => return answer.map(drop),
            }
        }
        let mut data = entries;
        data.as_object_mut().into_iter().for_each(|entries| entries.retain(|_, value| !value.is_null()));
        match self.create::<Nothing>(&kind, self.namespace(), &json!({"metadata": {"name": name}, "data": data})).await
        {
            Err(Failure { code: 409, .. }) if version.is_none() => {
                self.patch::<Nothing>(&kind, self.namespace(), name, &patch).await.map(drop)
            }
            answer => answer.map(drop),
        }
    }

    /// Reports the ConfigMap's entries, and again at each change, until the watch fails.
    pub async fn follow_config_map(&self, name: &str, report: impl Fn(&BTreeMap<String, String>)) -> Failure {
        let (kind, params) = (core("ConfigMap"), ListParams::default().fields(&format!("metadata.name={name}")));
        let mut entries = BTreeMap::new();
        let position = match self.visit(&kind, self.namespace(), params, |raw: Bare| entries = raw.data).await {
            Ok(position) => position,
            Err(failure) => return failure,
        };
        report(&std::mem::take(&mut entries));
        let changed = |change: Change<Nothing, Nothing>| match change {
            Change::Set(raw) => report(&raw.data),
            Change::Deleted(_) => report(&BTreeMap::new()),
        };
        self.follow(position, changed).await
    }

    pub async fn call_lease(&self, office: Office, call: LeaseCall) -> LeaseOutcome {
        let (kind, namespace) = (resource("coordination.k8s.io", "v1", "Lease"), self.namespace());
        let LeaseCall::Write { version, holder } = call else {
            return match self.get::<Raw<Lease, Nothing>>(&kind, namespace, office.name).await {
                Ok(None) => LeaseOutcome::Absent,
                Ok(Some(lease)) => LeaseOutcome::Read {
                    version: lease.version(),
                    holder: lease.spec.holder_identity.filter(|holder| !holder.is_empty()),
                },
                Err(failure) => LeaseOutcome::Failed(failure.to_string()),
            };
        };
        let renewed = format!("{:.6}", Time::now().timestamp());
        let lease = json!({
            "metadata": {"name": office.name, "resourceVersion": version.map(|version| version.to_string())},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": office.duration.as_secs(), "renewTime": renewed},
        });
        let written: Result<Bare, Failure> = match version {
            Some(_) => self.patch(&kind, namespace, office.name, &lease).await,
            None => self.create(&kind, namespace, &lease).await,
        };
        match written {
            Ok(lease) => LeaseOutcome::Written(lease.version()),
            Err(Failure { code: 409, .. }) => LeaseOutcome::Conflict,
            Err(Failure { code: 404, .. }) if version.is_some() => LeaseOutcome::Conflict,
            Err(failure) => LeaseOutcome::Failed(failure.to_string()),
        }
    }
}
