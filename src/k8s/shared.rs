//! The ConfigMaps and Leases that the fleet shares.

use std::collections::BTreeMap;

use std::time::Duration;

use kube::api::ListParams;
use kube::core::ApiResource;

use serde_json::{Value, json};
use tokio::sync::watch;

use super::listing::Change;
use super::raw::{Lease, Nothing, Raw, core, resource};
use super::{Failure, Kubernetes};
use crate::model::names::{SHARED, SHARED_FOR_CONSUL};
use crate::model::time::{Time, seconds};

/// A ConfigMap and a Lease of one name.
#[derive(Clone, Copy)]
pub struct Shared {
    name: &'static str,
    /// A holder that has not renewed for this long is taken to be dead.
    pub lease: Duration,
}

pub const DISCOVERY: Shared = Shared { name: SHARED, lease: seconds(8) };
pub const CONSUL: Shared = Shared { name: SHARED_FOR_CONSUL, lease: seconds(20) };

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

fn lease_kind() -> ApiResource {
    resource("coordination.k8s.io", "v1", "Lease")
}

impl Kubernetes {
    /// The same client, whose ConfigMap and Lease are `shared` rather than the discovery's.
    pub fn sharing(&self, shared: Shared) -> Self {
        Self { shared, ..self.clone() }
    }

    /// Keeps `names` current until the watch fails: each Node seen, and whether it still exists.
    pub async fn follow_node_names(&self, names: &watch::Sender<Option<BTreeMap<String, bool>>>) -> Failure {
        let (kind, mut listed) = (core("Node"), BTreeMap::new());
        let listing = self.visit(&kind, "", ListParams::default(), |node: Bare| _ = listed.insert(node.name(), true));
        let position = match listing.await {
            Ok(position) => position,
            Err(failure) => return failure,
        };
        names.send_replace(Some(listed));
        let record = |change: Change<Nothing, Nothing>| {
            let (Change::Set(node) | Change::Deleted(node)) = &change;
            let exists = matches!(change, Change::Set(_));
            names.send_modify(|names| names.iter_mut().for_each(|names| _ = names.insert(node.name(), exists)));
        };
        self.follow(position, record).await
    }

    pub async fn config_map(&self) -> Result<SharedConfigMap, Failure> {
        Ok(self
            .get::<Bare>(&core("ConfigMap"), self.namespace(), self.shared.name)
            .await?
            .map(SharedConfigMap::from)
            .unwrap_or_default())
    }

    /// Sets entries, or removes those that are `null`. With `version`, it fails with 409 if the ConfigMap has changed.
    pub async fn post(&self, entries: Value, version: Option<u64>) -> Result<(), Failure> {
        let kind = core("ConfigMap");
        let patch =
            json!({"metadata": {"resourceVersion": version.map(|version| version.to_string())}, "data": entries});
        let patch = if version.is_some() { patch } else { json!({"data": entries}) };
        if version != Some(0) {
            match self.patch::<Nothing>(&kind, self.namespace(), self.shared.name, &patch).await {
                Err(Failure { code: 404, .. }) => {}
                answer => return answer.map(drop),
            }
        }
        let mut data = entries;
        data.as_object_mut().into_iter().for_each(|entries| entries.retain(|_, value| !value.is_null()));
        match self
            .create::<Nothing>(&kind, self.namespace(), &json!({"metadata": {"name": self.shared.name}, "data": data}))
            .await
        {
            Err(Failure { code: 409, .. }) if version.is_none() => {
                self.patch::<Nothing>(&kind, self.namespace(), self.shared.name, &patch).await.map(drop)
            }
            answer => answer.map(drop),
        }
    }

    /// Keeps `ConfigMap` current until the watch fails.
    pub async fn follow_config_map(&self, config_map: &watch::Sender<SharedConfigMap>) -> Failure {
        let kind = core("ConfigMap");
        let params = ListParams::default().fields(&format!("metadata.name={}", self.shared.name));
        let show = |change: Change<Nothing, Nothing>| {
            config_map.send_replace(if let Change::Set(raw) = change {
                raw.into()
            } else {
                SharedConfigMap::default()
            });
        };
        match self.visit(&kind, self.namespace(), params, |raw| show(Change::Set(raw))).await {
            Ok(position) => self.follow(position, show).await,
            Err(failure) => failure,
        }
    }

    /// Takes the Lease if it is free, and returns its version if it was.
    pub async fn take_lease(&self, holder: &str) -> Result<Option<u64>, Failure> {
        let Some(lease) = self.get::<Raw<Lease, Nothing>>(&lease_kind(), self.namespace(), self.shared.name).await?
        else {
            let lease =
                json!({"metadata": {"name": self.shared.name}, "spec": lease_spec(Some(holder), self.shared.lease)});
            return unless_conflict(self.create(&lease_kind(), self.namespace(), &lease).await);
        };
        let is_held = lease.spec.holder_identity.as_deref().is_some_and(|other| !other.is_empty() && other != holder)
            && lease.spec.renew_time.is_some_and(|renewed| Time::now() < renewed + self.shared.lease);
        if is_held { Ok(None) } else { self.pass_lease(lease.version(), Some(holder)).await }
    }

    /// Renews the Lease, or frees it. Returns its new version, or `None` if someone else has taken it.
    pub async fn pass_lease(&self, version: u64, holder: Option<&str>) -> Result<Option<u64>, Failure> {
        let patch = json!({"metadata": {"resourceVersion": version.to_string()}, "spec": lease_spec(holder, self.shared.lease)});
        unless_conflict(self.patch(&lease_kind(), self.namespace(), self.shared.name, &patch).await)
    }
}

fn lease_spec(holder: Option<&str>, duration: Duration) -> Value {
    json!({"holderIdentity": holder, "leaseDurationSeconds": duration.as_secs(), "renewTime": format!("{:.6}", Time::now().timestamp())})
}

fn unless_conflict(answer: Result<Bare, Failure>) -> Result<Option<u64>, Failure> {
    match answer {
        Err(Failure { code: 404 | 409, .. }) => Ok(None),
        answer => answer.map(|lease| Some(lease.version())),
    }
}
