//! Counts, as each pod stops, what its workload has left, and follows a workload that is short until it is whole again.

use std::time::Duration;

use super::method::{MoveBy, read_exclusive_volume};
use super::replicas::pods_of;
use super::staying::tolerates_cordon;
use super::workload;
use crate::model::time::{Time, seconds};
use crate::model::{Action, BEFORE_DRAIN, Drain, Harm, Pod, PodChange, StoppedPod, WorkloadKind};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::planner::{Planner, Reader};
use crate::plan::response::Response;
use crate::plan::routes::Backend;

/// After this, a workload whose pods have not been read counts as hurt, unless its pod was evacuated.
const COUNT_WAIT: Duration = seconds(2);
/// More than a node has pods. It bounds the saved state.
const MOST_HURT: usize = 250;

/// What became of a workload when one of its pods stopped.
#[derive(Default)]
struct Count {
    /// Its ready pods at that moment, and now.
    ready: Option<(u32, u32)>,
    had: u32,
    /// Why the pod was not evacuated.
    why: Option<String>,
}

/// Brings `drain.hurt` up to date, and returns whether every stopped pod has been counted.
pub fn record_harm(planner: &mut Planner<'_>, drain: &mut Drain) -> bool {
    let (inputs, mut is_counted) = (planner.inputs, true);
    for harm in drain.hurt.iter_mut().filter(|harm| harm.short_since.is_some_and(|since| since < inputs.picture.since))
    {
        (harm.short_since, harm.lost_track) = (None, true);
    }
    for StoppedPod { pod, at, is_counted: was_counted } in inputs.picture.stopped_pods.values() {
        let short = position(drain, pod).filter(|index| drain.hurt[*index].short_since.is_some());
        if *at + BEFORE_DRAIN < drain.started || *was_counted && (short.is_none() || drain.finished.is_some()) {
            continue;
        }
        let counted = count(&mut planner.reader, planner.response, drain, pod, Some(*at));
        match (counted, short.filter(|_| *was_counted)) {
            (Ok(Count { ready: Some((_, ready)), had, .. }), Some(index)) => {
                let harm = &mut drain.hurt[index];
                if ready >= had.min(harm.had) {
                    *harm = Harm { short_since: None, ..harm.clone().until(inputs.now) };
                }
            }
            (_, Some(_)) => {}
            (Err(unknown), None) if unknown.is_pending() && !inputs.reached(*at + COUNT_WAIT) => is_counted = false,
            (counted, None) => {
                let counted = counted.unwrap_or_default();
                let why = why_stopped(planner, pod, counted.why.clone());
                add(drain, pod, *at, &counted, why);
                planner.counted_pods.push(pod.id.uid.clone());
                // The next plan sees whether it is whole again already.
                inputs.wake_at(inputs.now);
            }
        }
    }
    is_counted
}

/// The drain's record, with the ready pods that still run as the instance goes.
pub fn harm_at_deadline<'a>(
    planner: &mut Planner<'a>,
    drain: &Drain,
    left: impl Iterator<Item = &'a Pod>,
) -> Vec<Harm> {
    let (now, mut drain) = (planner.inputs.now, drain.clone());
    for pod in left.filter(|pod| pod.is_running() && pod.ready_since.is_some() && !pod.runs_to_completion) {
        let counted = count(&mut planner.reader, planner.response, &drain, pod, None);
        let counted = counted.unwrap_or_default();
        add(&mut drain, pod, now, &counted, "still on the node at the deadline".to_owned());
    }
    drain.hurt
}

fn position(drain: &Drain, pod: &Pod) -> Option<usize> {
    let name = pod.workload_name();
    drain.hurt.iter().position(|harm| harm.namespace == pod.id.namespace && harm.workload == name)
}

/// With no time at which the pod `stopped`, it goes with the instance, as do the node's other pods.
fn count(reader: &mut Reader<'_>, response: Response, drain: &Drain, pod: &Pod, stopped: Option<Time>) -> Fact<Count> {
    let inputs = reader.inputs;
    let workload = workload::read(reader, drain, pod, Ok(false))?;
    let exclusive = read_exclusive_volume(reader, pod).unwrap_or_default();
    let tolerates = tolerates_cordon(inputs, response, pod);
    let why = match MoveBy::of(&Backend::bare(pod), workload.as_deref(), exclusive, tolerates, drain) {
        MoveBy::Evacuation => None,
        _ if pod.controller.is_some() && !pod.may_be_evacuated() => {
            Some("its pods cannot be replaced first".to_owned())
        }
        MoveBy::Eviction(why) | MoveBy::InTheWay(why) => Some(why),
    };
    let Some(workload) = workload else { return Ok(Count { ready: Some((0, 0)), had: 1, why }) };
    let pods = reader.watch::<Pod>(pods_of(&workload, pod), format_args!("the pods of {workload}")).current()?;
    // The watch is ordered: once it shows this stop, it has shown each pod that turned ready before.
    let is_behind = pods.iter().any(|seen| seen.id == pod.id && seen.is_running() && seen.ready_since.is_some());
    if is_behind && stopped.is_some_and(|at| !inputs.reached(at + COUNT_WAIT)) {
        return Err(Unknown::pending(format_args!("the pods of {workload}")));
    }
    let is_serving = |other: &&Pod| {
        other.id != pod.id
            && other.workload() == pod.workload()
            && other.is_running()
            && other.ready_since.is_some()
            && !inputs.picture.stopped_pods.contains_key(&other.id.uid)
    };
    let (lost, ready): (Vec<&Pod>, Vec<&Pod>) =
        pods.into_iter().filter(is_serving).partition(|other| stopped.is_none() && other.node == pod.node);
    // A pod that was not replaced first has been missing since its endpoint hold began.
    let held = inputs.history(pod).and_then(|history| history.endpoint_hold.began).filter(|_| !pod.detached);
    let lost_at = stopped.map(|stopped| held.unwrap_or(stopped));
    // A time that is still to come is that of a kubelet with a fast clock.
    let came_later =
        |other: &&&Pod| lost_at.zip(other.ready_since).is_some_and(|(lost, since)| lost < since && since <= inputs.now);
    let then = (ready.len() - ready.iter().filter(came_later).count()) as u32;
    let is_uncounted = |other: &&StoppedPod| !other.is_counted && other.at + BEFORE_DRAIN >= drain.started;
    let uncounted = inputs.picture.stopped_pods.values().filter(is_uncounted).map(|other| &*other.pod);
    let stopped_together =
        uncounted.chain(lost).filter(|other| other.id != pod.id && !other.detached && other.family() == pod.family());
    let had = match pod.detachment.as_ref().filter(|_| pod.detached) {
        Some(detachment) => detachment.available_before,
        None => position(drain, pod)
            .map_or(0, |index| drain.hurt[index].had)
            .max(then + 1 + stopped_together.count() as u32),
    };
    // An unknown controller's size is known only from its pods.
    let is_sized = workload.kind != WorkloadKind::Other;
    let had = if is_sized { had.min(workload.replicas) } else { had };
    Ok(Count { ready: Some((then, ready.len() as u32)), had, why })
}

fn why_stopped(planner: &Planner<'_>, pod: &Pod, not_evacuated: Option<String>) -> String {
    let inputs = planner.inputs;
    let deletion = Action::ChangePod(pod.id.clone(), PodChange::Delete { grace: pod.grace });
    let is_ours = inputs.history(pod).is_some_and(|history| history.eviction_tried.is_some());
    match not_evacuated {
        _ if inputs.call(&deletion.key()).is_some() => "deleted at its last moment before the deadline".to_owned(),
        Some(why) => why,
        None if is_ours => "no replacement could start first".to_owned(),
        None => "another drainer evicted it before it was replaced".to_owned(),
    }
}

fn add(drain: &mut Drain, pod: &Pod, stopped: Time, counted: &Count, why: String) {
    let ready = counted.ready.map(|(then, _)| then);
    if ready.map_or(pod.detached, |ready| ready >= counted.had) {
        return;
    }
    match position(drain, pod) {
        Some(index) => {
            let harm = &mut drain.hurt[index];
            if ready.is_some_and(|ready| harm.fewest_ready.is_none_or(|fewest| ready < fewest)) {
                (harm.fewest_ready, harm.why) = (ready, why);
            }
            harm.had = harm.had.max(counted.had);
            harm.short_since.get_or_insert(stopped);
        }
        None if drain.hurt.len() < MOST_HURT => drain.hurt.push(Harm {
            namespace: pod.id.namespace.clone(),
            workload: pod.workload_name(),
            had: counted.had,
            fewest_ready: ready,
            short_millis: 0,
            short_since: Some(stopped),
            lost_track: false,
            why,
        }),
        None => {}
    }
}
