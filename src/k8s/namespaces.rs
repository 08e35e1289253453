//! Where the cluster's agents are.

use std::collections::BTreeSet;

use kube::api::ListParams;

use super::Kubernetes;
use super::raw::{Nothing, Raw, core, resource};
use crate::model::names::{NAME_LABEL, SHARED};

impl Kubernetes {
    /// The namespaces that have the DaemonSet, or the ConfigMap that agents under systemd make too. A listing that is
    /// refused adds none.
    pub async fn agent_namespaces(&self) -> BTreeSet<String> {
        let (daemon_set, config_map) = (resource("apps", "v1", "DaemonSet"), core("ConfigMap"));
        let find = async |kind, params: ListParams| {
            let mut found = BTreeSet::new();
            let add = |raw: Raw<Nothing, Nothing>| found.extend(raw.metadata.namespace);
            drop(self.visit_metadata(kind, params.match_any(), add).await);
            found
        };
        let (installed, used) = tokio::join!(
            find(&daemon_set, ListParams::default().labels(&format!("{NAME_LABEL}=lastcall"))),
            find(&config_map, ListParams::default().fields(&format!("metadata.name={SHARED}")))
        );
        &installed | &used
    }
}
