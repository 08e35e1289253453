//! Runs the real gate, under the chart's webhook configuration, rights and admission policy.

use std::time::Instant;

use serde_json::{Value, json};

use crate::control_plane::CHART_VALUES;
use crate::{Agent, ControlPlane, World, eventually, free_port, until};

pub const WEBHOOK: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/lastcall";

/// What an eviction was answered with.
#[derive(Debug, PartialEq)]
pub enum Evicted {
    Yes,
    HeldByGate,
    Refused,
    Gone,
}

impl World {
    /// The chart's webhook configuration, with `port` in place of the Service's.
    pub fn webhook_configuration(port: u16) -> Value {
        let mut objects = ControlPlane::chart(CHART_VALUES).into_iter();
        let mut webhook = objects.find(|object| object["kind"] == "ValidatingWebhookConfiguration").unwrap();
        webhook["webhooks"][0]["clientConfig"]["service"]["port"] = json!(port);
        webhook
    }

    /// Has the API server call a port on loopback, and returns that. This holds for the whole control plane.
    pub async fn install_webhook(&self) -> u16 {
        let port = free_port();
        // An endpoint cannot be on loopback, but an external name can.
        let (metadata, spec) = (
            json!({"name": "lastcall-gate", "namespace": "lastcall"}),
            json!({"type": "ExternalName", "externalName": "localhost"}),
        );
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec});
        self.plane.apply(vec![service, Self::webhook_configuration(port)]);
        port
    }

    pub async fn gate_token(&self) -> String {
        let path = "/api/v1/namespaces/lastcall/serviceaccounts/lastcall-gate/token";
        self.request("POST", path, json!({"spec": {}})).await.unwrap()["status"]["token"].as_str().unwrap().to_owned()
    }

    /// Starts a replica without waiting for it. It is given Kubernetes credentials, and no others.
    pub async fn start_gate(&self, port: u16) -> Agent {
        let mut command = self.bare_command(self.plane.port, &self.gate_token().await, "lastcall");
        command.args(["gate", &format!("--admission-listen=127.0.0.1:{port}")]);
        Agent::spawn(command, "the gate")
    }

    /// Waits until the API server reaches it.
    pub async fn gate(&self, port: u16) -> Agent {
        let gate = self.start_gate(port).await;
        until("the API server reaches the gate", async || self.reaches_gate().await).await;
        gate
    }

    pub async fn reaches_gate(&self) -> bool {
        self.evict_with("lastcall-gate-probe", json!({"dryRun": ["All"]})).await == Evicted::HeldByGate
    }

    /// One try, as another drainer.
    pub async fn evict(&self, pod: &str) -> Evicted {
        self.evict_with(pod, json!({})).await
    }

    /// `pod` is a name in this world's namespace, or `NAMESPACE/NAME`.
    pub async fn evict_with(&self, pod: &str, options: Value) -> Evicted {
        let (namespace, name) = pod.split_once('/').unwrap_or((&self.name, pod));
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options});
        match self.request("POST", &format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), eviction).await {
            Ok(_) => Evicted::Yes,
            Err(kube::Error::Api(status)) if status.code == 404 => Evicted::Gone,
            Err(kube::Error::Api(status)) if status.code == 429 && status.message.contains("lastcall") => {
                Evicted::HeldByGate
            }
            Err(kube::Error::Api(status)) if status.code == 429 => Evicted::Refused,
            Err(error) => panic!("{error}"),
        }
    }

    /// Tries until the pod is evicted or has gone, and returns when that was.
    pub async fn evict_with_retries(&self, pod: &str) -> Instant {
        eventually(&format!("the eviction of {pod} goes through"), async || {
            matches!(self.evict(pod).await, Evicted::Yes | Evicted::Gone).then(Instant::now)
        })
        .await
    }
}
