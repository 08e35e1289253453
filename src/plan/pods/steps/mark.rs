//! The mark `lastcall/leaving`, by which nodes agree without a lock on which of a workload's pods go. Not a step, but shared by several.
//!
//! A pod is marked before it goes, and goes only once its workload's watch shows that mark. The watch is ordered, so by
//! then it has shown every earlier mark, and those pods count as gone.

use std::time::Duration;

use crate::model::time::seconds;
use crate::model::{Pod, PodChange};
use crate::plan::inputs::Inputs;
use crate::plan::pods::counts::Counts;
use crate::plan::pods::leaving_pod::Phase;
use crate::plan::pods::replicas::Replicas;
use crate::plan::pods::step::{Halt, Subject};
use crate::plan::wait::Wait;

/// A dead agent's mark holds up other nodes for this long.
const LIFETIME: Duration = seconds(45);
/// A mark with less to live is renewed before it is relied on: a call may take 10 s.
const RESERVE: Duration = seconds(15);
/// By then a mark's owner has let its pod go on, or has taken the mark off.
const SETTLING: Duration = seconds(5);

/// Halts the pod until it has a mark that will last. `pod` is from the watch that the other pods were counted in.
pub fn hold(inputs: Inputs<'_>, pod: &Pod, has_unseen_write: bool) -> Result<(), Halt> {
    if pod.mark.is_some_and(|expiry| !inputs.reached(expiry - RESERVE)) {
        return Ok(());
    }
    let is_paused = || inputs.history(pod).is_some_and(|history| !inputs.reached(history.paused_until));
    if pod.mark.is_none() && (has_unseen_write || is_paused()) {
        return Err(Halt::Busy);
    }
    Err(Halt::Change(PodChange::Mark(inputs.now + LIFETIME)))
}

/// Halts a pod that has too few of its workload's other pods staying.
pub fn halt_for_too_few(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, counts: &Counts<'_>, wait: Wait) -> Halt {
    let available = replicas.available().filter(|pod| !counts.going_first.contains(pod.id.uid.as_str()));
    halt_among(subject, available, subject.leaving.others_needed(subject.inputs), wait)
}

/// Halts a pod that has fewer than `needed` of the `available` pods staying.
///
/// A pod that is already out of traffic passed this check before any newer marks were made. Their owners count it as
/// gone, and will take those marks off. So it stays out while only such marks are in its way.
pub fn halt_among<'p>(
    subject: &Subject<'_, '_>,
    available: impl Iterator<Item = &'p Pod>,
    needed: u32,
    wait: Wait,
) -> Halt {
    let (inputs, leaving, pod) = (subject.inputs, subject.leaving, subject.leaving.latest());
    if pod.live_mark(inputs.now).is_none() || leaving.phase != Phase::OutOfTraffic {
        return Halt::Wait(wait);
    }
    let may_stay = |other: &&Pod| {
        other.id != pod.id
            && other.live_mark(inputs.now).is_none_or(|expiry| !inputs.reached(expiry - LIFETIME + SETTLING))
    };
    let may_be_enough = available.filter(may_stay).count() >= needed as usize;
    if may_be_enough { Halt::Hold(wait) } else { Halt::Wait(wait) }
}
