//! Writes requests to pods, after the review has been answered where that is safe.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::metrics::Metrics;
use crate::k8s::{Failure, Kubernetes};
use crate::model::time::seconds;
use crate::model::{EvictionRequest, PodId};

/// Few, so that the writes do not crowd out the reads that reviews wait for.
const PARALLEL_WRITES: usize = 4;
const LONGEST_QUEUE: usize = 500;
/// An eviction whose request is never recorded would be held for ever. So for this long after a failure, a review waits
/// for its write, and lets the eviction through if that fails too.
const CAUTION: Duration = seconds(10 * 60);

pub struct Recorder {
    kubernetes: Kubernetes,
    metrics: Arc<Metrics>,
    queue: Arc<Semaphore>,
    writes: Semaphore,
    last_failure: Mutex<Option<Instant>>,
}

impl Recorder {
    pub fn new(kubernetes: Kubernetes, metrics: Arc<Metrics>) -> Self {
        let (queue, writes) = (Arc::new(Semaphore::new(LONGEST_QUEUE)), Semaphore::new(PARALLEL_WRITES));
        Self { kubernetes, metrics, queue, writes, last_failure: Mutex::default() }
    }

    pub async fn record(self: &Arc<Self>, pod: PodId, request: EvictionRequest) -> Result<(), Failure> {
        let last_failure = *self.last_failure.lock().unwrap_or_else(PoisonError::into_inner);
        let is_sound = last_failure.is_none_or(|at| at.elapsed() > CAUTION);
        let Some(place) = self.queue.clone().try_acquire_owned().ok().filter(|_| is_sound) else {
            return self.write(&pod, request).await;
        };
        let recorder = self.clone();
        tokio::spawn(async move {
            let _permits = (place, recorder.writes.acquire().await);
            if let Err(error) = Box::pin(recorder.write(&pod, request)).await {
                tracing::warn!(%pod, %error, "cannot record the request for an eviction");
            }
        });
        Ok(())
    }

    async fn write(&self, pod: &PodId, request: EvictionRequest) -> Result<(), Failure> {
        self.kubernetes.record_request(pod, request).await.inspect_err(|_| {
            self.metrics.failed("record_request");
            *self.last_failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        })
    }
}
