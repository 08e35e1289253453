//! The gate's Prometheus metrics.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::verdict::Answer;
use crate::report::metrics::{By, add, by, encode};

pub struct Metrics {
    registry: Registry,
    reviews: By<Counter>,
    durations: Histogram,
    failures: By<Counter>,
    pub reached: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("lastcall_gate");
        let (to, buckets) = (&mut registry, [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.5, 2.0]);
        Self {
            reviews: add(to, "reviews", "Evictions that were held, or else why they were let through", By::default()),
            durations: add(to, "review_duration_seconds", "Time to answer a review", Histogram::new(buckets)),
            failures: add(
                to,
                "call_failures",
                "Failed reviews, writes, probes and rounds of registration",
                By::default(),
            ),
            reached: add(to, "reached", "Whether the API server reached the gate when last asked to", Gauge::default()),
            registry,
        }
    }
}

impl Metrics {
    pub fn reviewed(&self, answer: Answer, took: Duration) {
        let outcome = match answer {
            Answer::Hold { .. } => "Held".to_owned(),
            Answer::Pass(why) => format!("{why:?}"),
        };
        self.reviews.get_or_create(&by("outcome", outcome)).inc();
        self.durations.observe(took.as_secs_f64());
    }

    pub fn failed(&self, operation: &'static str) {
        self.failures.get_or_create(&by("operation", operation)).inc();
    }

    pub fn encode(&self) -> String {
        encode(&self.registry)
    }
}
