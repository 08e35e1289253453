//! Stand-in kubelets, which also record what happens to every pod.
//!
//! A bound pod becomes ready after its start time, and a terminating one is removed after its stop time.
//! Both times, and a few ways to misbehave, are annotations of the pod. A pod that someone else has set not ready is set
//! ready again on a 10 s tick.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::{millis, seconds};

const SYNC_MS: u64 = 10_000;

pub const START: &str = "sandbox/start-ms";
pub const STOP: &str = "sandbox/stop-ms";
pub const RUN: &str = "sandbox/run-ms";
/// The reason for which the container waits, such as `CrashLoopBackOff`.
pub const BROKEN: &str = "sandbox/broken";
/// It is ready only once no other pod of its app is serving.
pub const LEASE: &str = "sandbox/lease";
/// It outlives its grace period.
pub const STUCK: &str = "sandbox/stuck";

#[derive(Clone, Debug, Default)]
pub struct PodRecord {
    pub name: String,
    pub app: String,
    pub node: Option<String>,
    pub address: Option<String>,
    pub containers_ready: bool,
    pub ready: bool,
    /// As it was when it was told to stop.
    pub not_ready_since: Option<Instant>,
    pub times_set_not_ready: u32,
    pub created: Option<Instant>,
    pub first_ready: Option<Instant>,
    pub released: Option<Instant>,
    pub finished: Option<Instant>,
    pub told_to_stop: Option<Instant>,
    pub grace: Option<i64>,
    /// Through the Eviction API, rather than deleted.
    pub evicted: bool,
    /// It had the condition `DisruptionTarget` as it was told to stop.
    pub disrupted: bool,
    /// It had a controller as it was told to stop.
    pub owned: bool,
    /// A later deletion may shorten `grace`.
    pub last_grace: Option<i64>,
    pub gone: Option<Instant>,
    pub gates: Vec<String>,
}

impl PodRecord {
    pub fn is_running(&self) -> bool {
        self.told_to_stop.is_none() && self.gone.is_none() && self.finished.is_none()
    }

    pub fn is_serving(&self) -> bool {
        self.ready && self.is_running()
    }
}

/// An app's fewest serving pods, and its most running ones, since it was first whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extremes {
    pub fewest_ready: usize,
    pub most_running: usize,
}

#[derive(Default)]
pub struct Records {
    /// By UID.
    pub pods: BTreeMap<String, PodRecord>,
    pub extremes: BTreeMap<String, Extremes>,
    /// For some apps, a name under which they are also counted together.
    pub teams: BTreeMap<String, String>,
}

impl Records {
    pub fn count(&self, app: &str) -> Extremes {
        let pods = || {
            self.pods.values().filter(|pod| pod.app == app || self.teams.get(&pod.app).is_some_and(|team| team == app))
        };
        Extremes {
            fewest_ready: pods().filter(|pod| pod.is_serving()).count(),
            most_running: pods().filter(|pod| pod.is_running()).count(),
        }
    }

    /// Returns the record as it was before.
    fn update(&mut self, pod: &Pod, is_gone: bool) -> PodRecord {
        let record = self.pods.entry(pod.uid().unwrap()).or_default();
        let before = record.clone();
        let (spec, status) = (pod.spec.as_ref().unwrap(), pod.status.as_ref().unwrap());
        let stamp = |moment: &mut Option<Instant>, has_come: bool| *moment = moment.or(has_come.then(Instant::now));
        record.name = pod.name_any();
        record.app = pod.labels().get("app").cloned().unwrap_or_default();
        record.node.clone_from(&spec.node_name);
        record.address.clone_from(&status.pod_ip);
        record.gates = spec.readiness_gates.iter().flatten().map(|gate| gate.condition_type.clone()).collect();
        (record.ready, record.containers_ready) = (holds(pod, "Ready"), holds(pod, "ContainersReady"));
        let mut conditions = status.conditions.iter().flatten();
        record.evicted |= conditions.any(|condition| condition.reason.as_deref() == Some("EvictionByEvictionAPI"));
        if record.told_to_stop.is_none() {
            record.times_set_not_ready += u32::from(before.ready && !record.ready && record.containers_ready);
            record.not_ready_since = (!record.ready).then(|| before.not_ready_since.unwrap_or_else(Instant::now));
            record.disrupted = holds(pod, "DisruptionTarget");
            record.owned = pod.owner_references().iter().any(|owner| owner.controller == Some(true));
        }
        record.last_grace = pod.metadata.deletion_grace_period_seconds;
        record.grace = record.grace.or(pod.metadata.deletion_grace_period_seconds);
        stamp(&mut record.created, true);
        stamp(&mut record.first_ready, record.ready);
        stamp(&mut record.released, pod.annotations().contains_key("lastcall/released"));
        stamp(&mut record.finished, status.phase.as_deref() == Some("Succeeded"));
        stamp(&mut record.told_to_stop, pod.metadata.deletion_timestamp.is_some());
        stamp(&mut record.gone, is_gone);

        let app = record.app.clone();
        for app in self.teams.get(&app).cloned().into_iter().chain([app]) {
            let Some(so_far) = self.extremes.get(&app).copied() else { continue };
            let now = self.count(&app);
            let extremes = Extremes {
                fewest_ready: so_far.fewest_ready.min(now.fewest_ready),
                most_running: so_far.most_running.max(now.most_running),
            };
            self.extremes.insert(app, extremes);
        }
        before
    }
}

fn holds(pod: &Pod, kind: &str) -> bool {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.into_iter().any(|condition| condition.type_ == kind && condition.status == "True")
}

fn time(pod: &Pod, annotation: &str) -> Option<Duration> {
    pod.annotations().get(annotation).map(|text| millis(text.parse().unwrap()))
}

pub fn condition(kind: &str, holds: bool) -> Value {
    json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())})
}

pub async fn run(client: Client, selector: String, records: Arc<Mutex<Records>>) {
    let pods: Api<Pod> = Api::all(client.clone());
    let mut events = watcher(pods, watcher::Config::default().labels(&selector)).default_backoff().boxed();
    while let Some(event) = events.next().await {
        let (pod, is_gone) = match event {
            Ok(watcher::Event::Apply(pod) | watcher::Event::InitApply(pod)) => (pod, false),
            Ok(watcher::Event::Delete(pod)) => (pod, true),
            _ => continue,
        };
        let before = records.lock().unwrap().update(&pod, is_gone);
        if !is_gone && pod.spec.as_ref().unwrap().node_name.is_some() {
            tokio::spawn(tend(
                Api::namespaced(client.clone(), &pod.namespace().unwrap()),
                pod,
                before,
                records.clone(),
            ));
        }
    }
}

async fn tend(pods: Api<Pod>, pod: Pod, before: PodRecord, records: Arc<Mutex<Records>>) {
    let name = pod.name_any();
    let report = async |status: Value| {
        let patch = json!({"metadata": {"uid": pod.uid()}, "status": status});
        pods.patch_status(&name, &PatchParams::default(), &Patch::Strategic(patch)).await.is_ok()
    };
    let gates_are_open = pod
        .spec
        .iter()
        .flat_map(|spec| spec.readiness_gates.iter().flatten())
        .all(|gate| holds(&pod, &gate.condition_type));
    if let Some(grace) = pod.metadata.deletion_grace_period_seconds {
        if before.last_grace.is_none_or(|before| grace < before) && !pod.annotations().contains_key(STUCK) {
            tokio::time::sleep(time(&pod, STOP).unwrap_or_default().min(seconds(grace.unsigned_abs()))).await;
            let params = DeleteParams::default()
                .grace_period(0)
                .preconditions(Preconditions { uid: pod.uid(), resource_version: None });
            let _ = pods.delete(&name, &params).await;
        }
    } else if let Some(reason) = pod.annotations().get(BROKEN) {
        if before.node.is_none() || holds(&pod, "Ready") {
            let container = json!({"name": "app", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": {"reason": reason}}});
            report(json!({"conditions": [condition("Ready", false), condition("ContainersReady", false)], "containerStatuses": [container]})).await;
        }
    } else if before.node.is_none() {
        static ADDRESSES: AtomicU32 = AtomicU32::new(0x0a80_0001);
        if pod.spec.as_ref().unwrap().init_containers.is_some() {
            let init = json!({"name": "init", "image": "app", "imageID": "", "ready": false, "restartCount": 0, "state": {"running": {}}});
            report(json!({"initContainerStatuses": [init]})).await;
        }
        tokio::time::sleep(time(&pod, START).unwrap_or_default()).await;
        let is_lease_held = || {
            let records = records.lock().unwrap();
            records.pods[&pod.uid().unwrap()].is_running() && records.count(&pod.labels()["app"]).fewest_ready > 0
        };
        while pod.annotations().contains_key(LEASE) && is_lease_held() {
            tokio::time::sleep(millis(100)).await;
        }
        let address = std::net::Ipv4Addr::from(ADDRESSES.fetch_add(1, Ordering::Relaxed)).to_string();
        let conditions = [condition("Ready", gates_are_open), condition("ContainersReady", true)];
        report(json!({"phase": "Running", "podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}))
            .await;
        if let Some(run) = time(&pod, RUN) {
            tokio::time::sleep(run).await;
            report(json!({"phase": "Succeeded", "conditions": [condition("Ready", false), condition("ContainersReady", false)]})).await;
        }
    } else if holds(&pod, "ContainersReady") && gates_are_open && !holds(&pod, "Ready") {
        // A kubelet writes at once when its own view changes, as when a gate opens, and otherwise on its tick.
        let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        if conditions.any(|condition| condition.type_ == "Ready" && condition.reason.is_some()) {
            let into_tick = jiff::Timestamp::now().as_millisecond().unsigned_abs() % SYNC_MS;
            tokio::time::sleep(millis(SYNC_MS - into_tick)).await;
        }
        let mut ready = condition("Ready", true);
        (ready["reason"], ready["message"]) = (Value::Null, Value::Null);
        let is_running = records.lock().unwrap().pods[&pod.uid().unwrap()].is_running();
        if is_running {
            report(json!({"conditions": [ready]})).await;
        }
    }
}
