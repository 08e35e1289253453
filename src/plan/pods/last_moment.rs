//! The moments that a deadline sets for a pod.

use std::time::Duration;

use crate::model::Pod;
use crate::model::time::{Time, seconds};
use crate::plan::response::Deadline;

/// What is left of the time before the deadline when a pod's grace period has run.
const MARGIN: Duration = seconds(5);
const MARGIN_WITH_VOLUME: Duration = seconds(35);
/// A grace period is not cut below this.
const SHORTEST_GRACE: Duration = seconds(5);

/// When a pod that is still running is deleted.
pub fn last_moment(pod: &Pod, deadline: Deadline) -> Time {
    let margin = if pod.has_volume() { MARGIN_WITH_VOLUME } else { MARGIN };
    deadline.at - margin - pod.grace.min(deadline.half_of_notice())
}

/// When a pod with a volume has to have stopped, for that to detach in time. A notice of a few seconds is too short for
/// any volume, so it cuts nothing.
pub fn stop_by(pod: &Pod, deadline: Deadline) -> Option<Time> {
    let half = deadline.half_of_notice();
    (pod.has_volume() && half >= SHORTEST_GRACE).then(|| deadline.at - MARGIN_WITH_VOLUME.min(half))
}

/// Whether a grace period that ends then is too long.
pub fn overruns(grace_ends: Time, stop_by: Time) -> bool {
    grace_ends > stop_by + MARGIN
}

/// The shorter grace period for a pod that is told to stop now, if its own is too long.
pub fn cut_grace(pod: &Pod, stop_by: Option<Time>, now: Time) -> Option<Duration> {
    let stop_by = stop_by.filter(|stop_by| overruns(now + pod.grace, *stop_by))?;
    Some(seconds(stop_by.since(now).as_secs()).max(SHORTEST_GRACE).min(pod.grace)).filter(|grace| !grace.is_zero())
}
