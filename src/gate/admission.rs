//! The way of one review: look the pod and its Node up, get the verdict, and record the request.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, timeout};

use super::lookup::Lookup;
use super::metrics::Metrics;
use super::recorder::Recorder;
use super::review::{Refusal, Review};
use super::verdict::{Answer, Eviction, Pass, SilentAgents, decide};
use crate::k8s::Kubernetes;
use crate::model::names;
use crate::model::time::{Time, millis};

/// Just under the webhook's `timeoutSeconds`.
const TIMEOUT: Duration = millis(2800);

pub struct Admission {
    kubernetes: Kubernetes,
    lookup: Lookup,
    recorder: Arc<Recorder>,
    silent: Mutex<SilentAgents>,
    metrics: Arc<Metrics>,
}

impl Admission {
    pub fn new(kubernetes: Kubernetes, metrics: Arc<Metrics>) -> Self {
        let (lookup, recorder) = (Lookup::new(kubernetes.clone()), Recorder::new(kubernetes.clone(), metrics.clone()));
        Self { kubernetes, lookup, recorder: Arc::new(recorder), silent: Mutex::default(), metrics }
    }

    /// Why the eviction is refused, if it is.
    pub async fn refusal(&self, review: &Review) -> Option<Refusal> {
        if review.is_dry_run() {
            let to_probe = Refusal { message: names::GATE_PROBE_ANSWER.to_owned(), retry_seconds: None };
            return (review.name == names::GATE_PROBE).then_some(to_probe);
        }
        let (began, pod) = (Instant::now(), format!("{}/{}", review.namespace, review.name));
        let answer = timeout(TIMEOUT, self.answer(review)).await.context("Kubernetes did not answer in time");
        let answer = answer.flatten().unwrap_or_else(|error| {
            tracing::warn!(pod, error = format!("{error:#}"), "cannot review an eviction, so it is let through");
            self.metrics.failed("review");
            Answer::Pass(Pass::Fault)
        });
        self.metrics.reviewed(answer, began.elapsed());
        match answer {
            Answer::Hold { until, is_nearly_over } => {
                tracing::debug!(pod, %until, "held an eviction");
                let message = format!(
                    "lastcall is moving this pod, and evicts it once its app can do without it, or lets this eviction \
                     through at {until}; `lastcall status` shows what it waits for"
                );
                return Some(Refusal { message, retry_seconds: is_nearly_over.then_some(1) });
            }
            Answer::Pass(why @ (Pass::AgentSilent | Pass::TimeUp | Pass::NoRoom)) => {
                tracing::warn!(pod, ?why, "stopped holding an eviction");
            }
            Answer::Pass(why) => tracing::debug!(pod, ?why, "let an eviction through"),
        }
        None
    }

    async fn answer(&self, review: &Review) -> Result<Answer> {
        let found = self.lookup.pod_and_node(&review.namespace, &review.name).await?;
        let Some((pod, node)) = found.filter(|(pod, _)| review.pod_uid().is_none_or(|uid| uid == pod.id.uid)) else {
            return Ok(Answer::Pass(Pass::NothingToAdd));
        };
        let is_own = pod.id.namespace == self.kubernetes.namespace()
            && pod.labels.get(names::NAME_LABEL).is_some_and(|name| name == names::GATE);
        let gate_pods = if is_own { Some(self.kubernetes.gate_pods().await?) } else { None };
        let eviction = Eviction {
            pod: &pod,
            node: &node,
            grace_seconds: review.grace_seconds(),
            by_name: review.pod_uid().is_none(),
            gate_pods: gate_pods.as_deref(),
        };
        let verdict = decide(&eviction, &mut self.silent.lock().unwrap_or_else(PoisonError::into_inner), Time::now());
        if let Some(request) = verdict.record {
            let recorded = self.recorder.record(pod.id, request).await;
            // A request that is there already runs out by itself.
            if request.first == request.last {
                recorded.context("cannot record the request")?;
            }
        }
        Ok(verdict.answer)
    }
}
