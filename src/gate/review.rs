//! An AdmissionReview of an eviction, and the answer to it.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::names;

#[derive(Deserialize)]
struct Envelope {
    request: Review,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    uid: String,
    pub namespace: String,
    pub name: String,
    sub_resource: String,
    #[serde(default)]
    dry_run: bool,
    object: EvictionBody,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EvictionBody {
    delete_options: Option<DeleteOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeleteOptions {
    dry_run: Vec<String>,
    grace_period_seconds: Option<i64>,
    preconditions: Option<Preconditions>,
}

#[derive(Deserialize)]
struct Preconditions {
    uid: Option<String>,
}

pub struct Refusal {
    pub message: String,
    /// Without it, the drainer tries again at its own pace.
    pub retry_seconds: Option<u32>,
}

impl Review {
    pub fn read(body: &[u8]) -> Result<Self, String> {
        let Envelope { request } =
            serde_json::from_slice(body).map_err(|error| format!("{:.200}", error.to_string()))?;
        // They become parts of a URL.
        match names::is_valid(&request.namespace) && names::is_valid(&request.name) {
            true if request.sub_resource == "eviction" => Ok(request),
            true => Err("its subResource is not eviction".to_owned()),
            false => Err("its namespace or its name is not a Kubernetes name".to_owned()),
        }
    }

    /// kubectl asks for a dry run in the Eviction itself, which the review's own field does not show.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run || self.object.delete_options.as_ref().is_some_and(|options| !options.dry_run.is_empty())
    }

    /// The API server takes a negative grace period for one second.
    pub fn grace_seconds(&self) -> Option<u64> {
        Some(self.object.delete_options.as_ref()?.grace_period_seconds?.try_into().unwrap_or(1))
    }

    /// The UID that the pod must have, if the drainer names one.
    pub fn pod_uid(&self) -> Option<&str> {
        self.object.delete_options.as_ref()?.preconditions.as_ref()?.uid.as_deref()
    }

    /// A refusal has the code of a closed PodDisruptionBudget, which every drainer tries again after.
    pub fn answer(&self, refusal: Option<Refusal>) -> Value {
        let mut response = json!({"uid": self.uid, "allowed": refusal.is_none()});
        if let Some(Refusal { message, retry_seconds }) = refusal {
            let details = json!({"retryAfterSeconds": retry_seconds});
            response["status"] =
                json!({"code": 429, "reason": "TooManyRequests", "message": message, "details": details});
        }
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
    }
}
