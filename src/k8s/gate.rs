//! The gate's reads and writes, and the probe that shows whether the API server reaches it.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::api::{ListParams, PostParams};
use kube::core::ApiResource;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::raw::{Nothing, Raw, core, resource};
use super::{Failure, Kubernetes, facts, path};
use crate::model::{EvictionRequest, Pod, PodId, names};

/// The gate's Secret.
pub struct Secret {
    /// `None` while there is no such Secret.
    pub version: Option<String>,
    pub entries: BTreeMap<String, String>,
}

/// The parts of the ValidatingWebhookConfiguration that the gate owns.
pub struct WebhookConfiguration {
    pub uid: String,
    version: String,
    webhook: String,
    pub trust: Trust,
}

/// What the API server and the gate know each other by.
#[derive(Clone, PartialEq)]
pub struct Trust {
    pub ca_bundle: String,
    pub path: String,
}

fn webhook_configurations() -> ApiResource {
    resource("admissionregistration.k8s.io", "v1", "ValidatingWebhookConfiguration")
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn decode(value: &Value) -> String {
    String::from_utf8_lossy(&ByteString::deserialize(value).unwrap_or_default().0).into_owned()
}

impl Kubernetes {
    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>, Failure> {
        Ok(self.get(&core("Pod"), namespace, name).await?.map(facts::pod))
    }

    /// From the API server's cache, which has an index by node.
    pub async fn cached_pods_on(&self, node: &str) -> Result<Vec<Pod>, Failure> {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
        self.list(&core("Pod"), "", params, |raw| Some(facts::pod(raw))).await
    }

    pub async fn gate_pods(&self) -> Result<Vec<Pod>, Failure> {
        let params = ListParams::default().labels(&format!("{}={}", names::NAME_LABEL, names::GATE));
        self.list(&core("Pod"), self.namespace(), params, |raw| Some(facts::pod(raw))).await
    }

    pub async fn record_request(&self, pod: &PodId, request: EvictionRequest) -> Result<(), Failure> {
        let annotations = json!({names::EVICTION_REQUEST: json!(request).to_string()});
        let patch = json!({"metadata": {"uid": pod.uid, "annotations": annotations}});
        match self.patch::<IgnoredAny>(&core("Pod"), &pod.namespace, &pod.name, &patch).await {
            Ok(_) | Err(Failure { code: 404, .. }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// The namespace of the gate's Service, if there is one.
    pub async fn gate_namespace(&self) -> Result<Option<String>, Failure> {
        let params = ListParams::default().fields(&format!("metadata.name={}", names::GATE));
        let namespace = |service: Raw<Nothing, Nothing>| service.metadata.namespace;
        Ok(self.list(&core("Service"), "", params, namespace).await?.pop())
    }

    /// Whether the API server reaches the gate. Only the gate refuses the dry-run eviction of this pod, which does not exist.
    pub async fn probe_gate(&self, namespace: &str) -> Result<bool, Failure> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": names::GATE_PROBE},
        });
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let (pods, body) = (path(&core("Pod"), namespace), eviction.to_string().into());
        match self.send(pods.create_subresource("eviction", names::GATE_PROBE, &dry_run, body)).await {
            Err(failure) if failure.message.contains(names::GATE_PROBE_ANSWER) => Ok(true),
            Ok(IgnoredAny) | Err(Failure { code: 404, .. }) => Ok(false),
            Err(failure) => Err(failure),
        }
    }

    pub async fn gate_secret(&self) -> Result<Secret, Failure> {
        let secret: Value = self.get(&core("Secret"), self.namespace(), names::GATE).await?.unwrap_or_default();
        let entries = secret["data"].as_object().into_iter().flatten();
        Ok(Secret {
            version: secret["metadata"]["resourceVersion"].as_str().map(str::to_owned),
            entries: entries.map(|(name, value)| (name.clone(), decode(value))).collect(),
        })
    }

    /// Fails with 409 if another replica has written it since it was read. It goes when its `owner` is deleted.
    pub async fn write_gate_secret(&self, secret: &Secret, owner: &WebhookConfiguration) -> Result<(), Failure> {
        let ApiResource { api_version, kind, .. } = webhook_configurations();
        let owners = [json!({"apiVersion": api_version, "kind": kind, "name": names::WEBHOOK, "uid": owner.uid})];
        let object = json!({
            "metadata": {"name": names::GATE, "resourceVersion": secret.version, "ownerReferences": owners},
            "stringData": secret.entries,
        });
        match secret.version {
            Some(_) => self.patch::<IgnoredAny>(&core("Secret"), self.namespace(), names::GATE, &object).await,
            None => self.create(&core("Secret"), self.namespace(), &object).await,
        }
        .map(drop)
    }

    pub async fn webhook_configuration(&self) -> Result<Option<WebhookConfiguration>, Failure> {
        let found: Option<Value> = self.get(&webhook_configurations(), "", names::WEBHOOK).await?;
        Ok(found.map(|found| {
            let (metadata, webhook) = (&found["metadata"], &found["webhooks"][0]);
            let client = &webhook["clientConfig"];
            WebhookConfiguration {
                uid: text(&metadata["uid"]),
                version: text(&metadata["resourceVersion"]),
                webhook: text(&webhook["name"]),
                trust: Trust { ca_bundle: decode(&client["caBundle"]), path: text(&client["service"]["path"]) },
            }
        }))
    }

    /// Fails with 409 if the configuration has changed since it was read.
    pub async fn set_trust(&self, configuration: &WebhookConfiguration, trust: &Trust) -> Result<(), Failure> {
        let client = json!({"caBundle": ByteString(trust.ca_bundle.clone().into()), "service": {"path": trust.path}});
        let patch = json!({
            "metadata": {"resourceVersion": configuration.version},
            "webhooks": [{"name": configuration.webhook, "clientConfig": client}],
        });
        self.patch::<IgnoredAny>(&webhook_configurations(), "", names::WEBHOOK, &patch).await.map(drop)
    }
}
