//! Facts about one workload's pods across the cluster.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Detachment, Drain, Filter, Kind, Pod, Query, Saved, Workload, WorkloadKind};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::planner::Reader;
use crate::plan::routes::{self, Backend, Scope};

/// A detached pod on another node keeps its place under `maxSurge` for this long after its agent last renewed it.
pub const PLACE_LIFETIME: Duration = seconds(45);

pub struct Replicas<'a> {
    pub workload: Cow<'a, Workload>,
    /// Its running pods, on every node.
    pub running: Fact<Vec<&'a Pod>>,
    /// The UIDs of all of its pods, also those that are stopping.
    seen: BTreeSet<&'a str>,
    /// The UIDs of those that are ready, and healthy on every route.
    available: BTreeSet<&'a str>,
    /// How many hold a place under `maxSurge`.
    pub surging: u32,
    /// One of our writes is not yet in `running`, so the counts are not to be added to.
    pub has_unseen_write: bool,
}

impl<'a> Replicas<'a> {
    /// `backend` is one of the workload's pods on this node.
    pub fn read(
        reader: &mut Reader<'a>,
        saved: &Saved,
        workload: Cow<'a, Workload>,
        deadline: Option<Time>,
        backend: &Backend<'a>,
    ) -> Self {
        let (inputs, own) = (reader.inputs, backend.pod);
        let mut running =
            reader.watch::<Pod>(pods_of(&workload, own), format_args!("the pods of {workload}")).current();
        let has_unseen_write = running.iter().flatten().any(|pod| inputs.is_changing(pod));
        // A selector may also match a canary's pods, a worker's or a Job's.
        let family = own.workload();
        running.iter_mut().for_each(|pods| pods.retain(|pod| pod.workload() == family));
        let seen = running.iter().flatten().map(|pod| pod.id.uid.as_str()).collect();
        running.iter_mut().for_each(|pods| pods.retain(|pod| !inputs.is_stopping(pod)));

        // A route's last reading may be older than our own change.
        let is_out = |pod: &Pod| pod.node == own.node && routes::is_out(inputs, saved, pod, Scope::Pod);
        let is_ready = |pod: &Pod| {
            pod.ready_since
                .is_some_and(|since| workload.min_ready.is_zero() || inputs.reached(since + workload.min_ready))
        };
        let ready = running
            .iter()
            .flatten()
            .copied()
            .filter(|pod| is_ready(pod) && pod.shows_ready() && !is_out(pod))
            .collect();
        let healthy = routes::read_healthy(reader, backend, ready);
        let available = healthy.iter().flatten().map(|pod| pod.id.uid.as_str()).collect();
        let running = healthy.and(running);

        // A marked pod that only waits for its traffic to end frees its place. On another node that is a guess.
        let lingers = |pod: &Pod| is_out(pod) || pod.node != own.node && !backend.groups_to_leave.is_empty();
        // A drain with no deadline keeps no place from one that has a deadline, and a dead agent keeps none for long.
        let keeps_place = |pod: &Pod, detachment: &Detachment| {
            pod.node == own.node
                || is_renewed(inputs, detachment) && (detachment.deadline.is_some() || deadline.is_none())
        };
        let is_surging = |pod: &&&Pod| match &pod.detachment {
            Some(detachment) if pod.detached => {
                let only_waits_for_traffic = detachment.held || is_marked(inputs, pod) && lingers(pod);
                keeps_place(pod, detachment) && (!only_waits_for_traffic || pod.placement.has_spread())
            }
            Some(_) => false,
            None => is_marked(inputs, pod),
        };
        let surging = running.iter().flatten().filter(is_surging).count() as u32;
        Self { workload, running, seen, available, surging, has_unseen_write }
    }

    pub fn pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.running.iter().flatten().copied()
    }

    pub fn has_seen(&self, uid: &str) -> bool {
        self.seen.contains(uid)
    }

    /// Whether its controller has fewer pods than it should, as when a quota refuses them.
    pub fn lacks_pods(&self) -> bool {
        self.running.is_ok()
            && (self.pods().filter(|pod| pod.controller.is_some()).count() as u32) < self.workload.replicas
    }

    /// How many of its replicas are yet to be created or scheduled.
    pub fn unplaced(&self) -> u32 {
        self.workload
            .replicas
            .saturating_sub(self.pods().filter(|pod| !pod.detached && pod.node.is_some()).count() as u32)
    }

    /// Whether another node's drain may have to count its pods too.
    pub fn is_on_other_nodes(&self, own: &Pod) -> bool {
        self.pods().any(|pod| pod.node.is_some() && pod.node != own.node)
    }

    pub fn is_whole(&self) -> bool {
        self.available_count() >= self.workload.replicas
    }

    /// Whether a new pod has had a node for `--surge-timeout`, and is not available.
    pub fn has_unready_successor(&self, inputs: Inputs<'_>, since: Time) -> bool {
        // Creation times are whole seconds.
        let is_new = |pod: &&Pod| pod.node.is_some() && !pod.detached && pod.created + seconds(2) >= since;
        // The time that it waited for room says nothing about whether it can get ready.
        let has_had_time = |pod: &Pod| pod.scheduled.is_none_or(|at| inputs.reached(at + inputs.policy.surge_timeout));
        self.pods().filter(is_new).any(|pod| !self.is_available(pod) && has_had_time(pod))
    }

    /// Whether another pod is detached, and its agent is still at work on it.
    pub fn has_other_detached(&self, inputs: Inputs<'_>, own: &Pod) -> bool {
        let is_live =
            |pod: &Pod| pod.detachment.as_ref().is_some_and(|it| pod.node == own.node || is_renewed(inputs, it));
        self.pods().any(|pod| pod.id != own.id && pod.detached && is_live(pod))
    }

    pub fn is_available(&self, pod: &Pod) -> bool {
        self.available.contains(pod.id.uid.as_str())
    }

    pub fn available(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods().filter(|pod| self.is_available(pod))
    }

    pub fn available_count(&self) -> u32 {
        self.available.len() as u32
    }

    /// The pod as the workload's watch shows it.
    pub fn find(&self, pod: &Pod) -> Option<&'a Pod> {
        self.pods().find(|replica| replica.id == pod.id)
    }

    /// When the workload last came a step nearer to being off the node of `own`, one of its pods.
    pub fn last_progress(&self, inputs: Inputs<'_>, own: &Pod, drain: &Drain) -> Time {
        let detached =
            self.pods().filter(|pod| pod.node == own.node).filter_map(|pod| Some(pod.detachment.as_ref()?.at));
        // Creation times, because a crash-looping pod becomes ready again and again.
        let arrived = self.available().map(|pod| pod.created);
        let family = own.family();
        let is_ours = |(namespace, name): &(String, String)| family == Some((namespace, name.into()));
        let histories =
            inputs.picture.history.values().filter(|history| history.workload.as_ref().is_some_and(is_ours));
        let stopped = histories.filter_map(|history| history.stopped);
        detached
            .chain(arrived)
            .chain(stopped)
            .chain(drain.resumed)
            .fold(drain.closed.unwrap_or(drain.started), Time::max)
    }

    /// Why no new pod is serving, as far as Kubernetes says.
    pub fn trouble(&self) -> Option<String> {
        let newest = self.pods().filter(|pod| pod.ready_since.is_none()).max_by_key(|pod| pod.created);
        let of_pod = newest.and_then(|pod| Some(format!("{}: {}", pod.id.name, pod.trouble.as_ref()?)));
        self.workload.failure.clone().or(of_pod)
    }

    /// How long a new pod is likely to take to be available, going by how long `pod` took.
    pub fn start_up(&self, inputs: Inputs<'_>, pod: &Pod) -> Duration {
        pod.start_up(inputs.policy) + self.workload.min_ready
    }
}

/// `own` is one of them.
pub fn pods_of(workload: &Workload, own: &Pod) -> Query {
    match workload.kind {
        WorkloadKind::Other => Query::owned_by(&workload.uid, own),
        _ => Query::new(Kind::Pod, &own.id.namespace, Filter::Labelled(workload.selector.clone())),
    }
}

/// Whether the pod has a mark as leaving that has not expired.
pub fn is_marked(inputs: Inputs<'_>, pod: &Pod) -> bool {
    pod.mark.is_some_and(|expiry| !inputs.reached(expiry))
}

fn is_renewed(inputs: Inputs<'_>, detachment: &Detachment) -> bool {
    !inputs.reached(detachment.renewed.unwrap_or(detachment.at) + PLACE_LIFETIME)
}
