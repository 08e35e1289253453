//! Facts about one workload's pods across the cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Drain, Filter, Kind, Pod, Query, Saved, Workload};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::planner::Reader;
use crate::plan::routes::{self, Backend, Presence};

pub struct Replicas<'a> {
    pub workload: &'a Workload,
    /// Its running pods, on every node.
    pub running: Fact<Vec<&'a Pod>>,
    /// The UIDs of those that are ready, and healthy on every route.
    available: BTreeSet<&'a str>,
    /// How many hold a place under `maxSurge`.
    pub surging: u32,
    /// One of our writes is not yet in `running`, so the counts are not to be added to.
    pub has_unseen_write: bool,
}

impl<'a> Replicas<'a> {
    /// `backend` is one of the workload's pods on this node.
    pub fn read(reader: &mut Reader<'a>, saved: &Saved, workload: &'a Workload, backend: &Backend<'a>) -> Self {
        let (inputs, own) = (reader.inputs, backend.pod);
        let query = Query::new(Kind::Pod, &own.id.namespace, Filter::Labelled(workload.selector.clone()));
        let mut running = reader.watch::<Pod>(query, format_args!("the pods of {workload}")).current();
        let has_unseen_write = running.iter().flatten().any(|pod| inputs.is_changing(pod));
        // A selector may also match a canary's pods, a worker's or a Job's.
        running
            .iter_mut()
            .for_each(|pods| pods.retain(|pod| pod.workload() == own.workload() && !inputs.is_stopping(pod)));

        // A route's last reading may be older than our own change.
        let is_out = |pod: &Pod| pod.node == own.node && routes::presence(inputs, saved, pod) == Presence::Out;
        let is_ready = |pod: &Pod| {
            pod.ready_since
                .is_some_and(|since| workload.min_ready.is_zero() || inputs.reached(since + workload.min_ready))
        };
        let ready = running.iter().flatten().copied().filter(|pod| is_ready(pod) && !is_out(pod)).collect();
        let healthy = routes::read_healthy(reader, backend, ready);
        let available = healthy.iter().flatten().map(|pod| pod.id.uid.as_str()).collect();
        let running = healthy.and(running);

        // A marked pod that only waits for its traffic to end frees its place. On another node that is a guess.
        let lingers =
            |pod: &Pod| is_out(pod) || pod.node != own.node && !backend.target_groups.is_empty() && !pod.has_pre_stop;
        let is_surging = |pod: &&&Pod| match &pod.detachment {
            Some(detachment) => pod.detached && !detachment.held && !(is_marked(inputs, pod) && lingers(pod)),
            None => is_marked(inputs, pod),
        };
        let surging = running.iter().flatten().filter(is_surging).count() as u32;
        Self { workload, running, available, surging, has_unseen_write }
    }

    pub fn pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.running.iter().flatten().copied()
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
        let is_ours =
            |(namespace, name): &(String, String)| *name == self.workload.name && *namespace == own.id.namespace;
        let histories =
            inputs.picture.history.values().filter(|history| history.workload.as_ref().is_some_and(is_ours));
        let stopped = histories.filter_map(|history| history.stopped);
        detached.chain(arrived).chain(stopped).fold(drain.closed.unwrap_or(drain.started), Time::max)
    }

    /// Why no new pod is serving, as far as Kubernetes says.
    pub fn trouble(&self) -> Option<String> {
        let newest = self.pods().filter(|pod| pod.ready_since.is_none()).max_by_key(|pod| pod.created);
        let of_pod = newest.and_then(|pod| Some(format!("{}: {}", pod.id.name, pod.trouble.as_ref()?)));
        self.workload.failure.clone().or(of_pod)
    }

    /// How long a new pod is likely to take to be available, going by how long `pod` took.
    pub fn start_up(&self, inputs: Inputs<'_>, pod: &Pod) -> Duration {
        let took = pod.ready_since.map_or(Duration::ZERO, |ready| ready.since(pod.created));
        took.max(seconds(1)).min(inputs.policy.surge_timeout) + self.workload.min_ready
    }
}

/// Whether the pod has a mark as leaving that has not expired.
pub fn is_marked(inputs: Inputs<'_>, pod: &Pod) -> bool {
    pod.mark.is_some_and(|expiry| !inputs.reached(expiry))
}
