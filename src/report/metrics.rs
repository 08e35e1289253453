//! Prometheus metrics. Every label's values come from a closed set, but for the names of what the set-up does not cover.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::model::{Action, Event, Outcome, Reason, StopMethod, TargetGroup};
use crate::plan::{Pause, Plan};

pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A metric with one label.
pub type By<M> = Family<[(&'static str, String); 1], M>;

pub fn by(label: &'static str, value: impl Into<String>) -> [(&'static str, String); 1] {
    [(label, value.into())]
}

pub fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, registry);
    text
}

pub struct Metrics {
    registry: Registry,
    events: By<Counter>,
    drains: By<Counter>,
    hurt: By<Gauge>,
    paused: By<Gauge>,
    pods: By<Counter>,
    failures: By<Counter>,
    messages: By<Counter>,
    durations: By<Histogram>,
    waits: By<Gauge>,
    denied: By<Gauge>,
    groups_without_hook: By<Gauge>,
    drain_started: Gauge,
    deadline: Gauge,
    ready: Gauge,
    pub checks_failed: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("lastcall");
        let to = &mut registry;
        // From a quarter of a second to over an hour.
        let durations: By<Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.25, 2.0, 15)));
        Self {
            events: add(
                to,
                "events",
                "What the agent has reported, by the reason of its Kubernetes Event",
                By::default(),
            ),
            drains: add(to, "drains", "Drains that have begun, by their weightiest cause", By::default()),
            hurt: add(to, "drain_apps_hurt", "Apps that the drain has left short of a replica, or down", By::default()),
            paused: add(to, "paused", "Whether the cluster or the node is paused", By::default()),
            pods: add(to, "pods_stopped", "Pods told to stop, by method", By::default()),
            failures: add(to, "call_failures", "Failed calls to IMDS, AWS, Kubernetes or the webhook", By::default()),
            messages: add(to, "queue_messages", "Queue messages and their notices, by outcome", By::default()),
            durations: add(
                to,
                "drain_duration_seconds",
                "Time from the start of a drain to the end of each phase",
                durations,
            ),
            waits: add(to, "drain_waits", "What the drain waits for now, by kind", By::default()),
            denied: add(
                to,
                "load_balancer_denied",
                "Load balancers of this cluster that IAM does not let it leave",
                By::default(),
            ),
            groups_without_hook: add(
                to,
                "auto_scaling_group_without_hook",
                "Auto Scaling groups of this cluster that have no termination hook of lastcall's",
                By::default(),
            ),
            drain_started: add(
                to,
                "drain_start_time_seconds",
                "When the unfinished drain began, or 0",
                Gauge::default(),
            ),
            deadline: add(
                to,
                "drain_deadline_time_seconds",
                "The deadline of the unfinished drain, or 0",
                Gauge::default(),
            ),
            ready: add(
                to,
                "ready",
                "Whether the agent has found its Node and its watches are current",
                Gauge::default(),
            ),
            checks_failed: add(to, "checks_failed", "Start-up checks that still fail", Gauge::default()),
            registry,
        }
    }
}

impl Metrics {
    pub fn failed(&self, operation: &'static str) {
        self.failures.get_or_create(&by("operation", operation)).inc();
    }

    pub fn message(&self, outcome: &'static str) {
        self.messages.get_or_create(&by("outcome", outcome)).inc();
    }

    pub(super) fn succeeded(&self, action: &Action, outcome: &Outcome) {
        let (Action::ChangePod(_, change), Outcome::Done) = (action, outcome) else { return };
        let method = match change.stop_method() {
            Some(StopMethod::Evacuated) => "evacuated",
            Some(StopMethod::Evicted) => "evicted",
            Some(StopMethod::Forced) => "forced",
            None => return,
        };
        self.pods.get_or_create(&by("method", method)).inc();
    }

    pub(super) fn event(&self, event: &Event) {
        self.events.get_or_create(&by("reason", format!("{:?}", event.reason))).inc();
        if let (Reason::DrainStarted, Some(cause)) = (event.reason, event.causes.first()) {
            self.drains.get_or_create(&by("cause", cause.name())).inc();
        }
        let Some(report) = &event.report else { return };
        let phases = [
            ("cordon", report.cordon_seconds),
            ("pods", report.pods_seconds),
            ("balancers", report.balancers_seconds),
            ("total", Some(report.seconds)),
        ];
        for (phase, seconds) in phases {
            seconds.into_iter().for_each(|seconds| self.durations.get_or_create(&by("phase", phase)).observe(seconds));
        }
    }

    pub fn show(&self, plan: &Plan) {
        let drain = plan.saved.drain.as_ref().filter(|drain| drain.finished.is_none());
        self.drain_started.set(drain.map_or(0, |drain| drain.started.unix_seconds()));
        self.deadline.set(drain.and_then(|drain| drain.deadline).map_or(0, |deadline| deadline.unix_seconds()));
        self.ready.set(plan.ready.into());
        let hurt = plan.saved.drain.as_ref().map_or(&[][..], |drain| &drain.hurt);
        for (harm, was_down) in [("short", false), ("down", true)] {
            let count = hurt.iter().filter(|harm| harm.was_down() == was_down).count();
            self.hurt.get_or_create(&by("harm", harm)).set(count as i64);
        }
        for (scope, pause) in [("cluster", Pause::Cluster), ("node", Pause::Node)] {
            self.paused.get_or_create(&by("scope", scope)).set((plan.pause == Some(pause)).into());
        }
        self.waits.clear();
        for wait in &plan.waits {
            self.waits.get_or_create(&by("kind", wait.kind.label())).inc();
        }
    }

    pub fn show_denied(&self, groups: &[TargetGroup]) {
        show_names(&self.denied, groups.iter().map(TargetGroup::name));
    }

    pub fn show_groups_without_hook(&self, groups: &[String]) {
        show_names(&self.groups_without_hook, groups.iter().map(String::as_str));
    }

    pub fn is_ready(&self) -> bool {
        self.ready.get() == 1
    }

    pub fn encode(&self) -> String {
        encode(&self.registry)
    }
}

/// A label is written as it is, and these names may have come from the ConfigMap or from a TargetGroupBinding.
fn show_names<'a>(metric: &By<Gauge>, names: impl Iterator<Item = &'a str>) {
    metric.clear();
    for name in names {
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._".contains(letter), "-");
        metric.get_or_create(&by("name", name)).set(1);
    }
}
