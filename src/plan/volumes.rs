//! Waits for volumes to detach: one that is still attached when the instance ends costs its next node 6 minutes.

use std::time::Duration;

use super::fact::Unknown;
use super::node::NodeFacts;
use super::planner::{Planner, Reader};
use super::pods::{self, PodsGone};
use super::wait::{Progress, Wait, WaitKind, Waits};
use crate::model::names::sha256;
use crate::model::time::{seconds, spell};
use crate::model::{Attachment, Drain, Event, Filter, Kind, Node, Query, Reason};

const DETACH_WAIT: Duration = seconds(120);

/// The pods have gone, and each of their volumes has detached or has been given up on.
pub struct VolumesDetached {
    has_given_up: bool,
}

impl VolumesDetached {
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }
}

/// The Node stops listing a volume when detaching begins, so each is remembered.
pub fn record(node: &NodeFacts<'_>, drain: &mut Drain) {
    drain.volumes.extend(node.own().iter().flat_map(|node| &node.volumes).cloned());
}

pub fn await_detach(
    planner: &mut Planner<'_>,
    node: &NodeFacts<'_>,
    drain: &mut Drain,
    gone: PodsGone,
) -> Progress<VolumesDetached> {
    let Some(own) = node.own().filter(|_| !drain.volumes.is_empty()) else {
        return Ok(VolumesDetached { has_given_up: false });
    };
    let (in_use, unknown) = handles_in_use(planner, node, drain);
    let (mut waits, mut has_given_up) = (Vec::new(), false);
    for volume in drain.volumes.clone() {
        let name = volume.rsplit(['^', '/']).next().unwrap_or(&volume);
        if in_use.iter().any(|handle| volume.strip_suffix(handle).is_some_and(|rest| rest.ends_with(['^', '/']))) {
            continue;
        }
        match await_attachment_end(&mut planner.reader, own, &volume, name) {
            Ok(()) => _ = drain.volumes.remove(&volume),
            Err(_) if planner.inputs.reached(gone.since() + DETACH_WAIT) => {
                let message =
                    format!("volume {name} has not detached in {}, and is no longer waited for", spell(DETACH_WAIT));
                planner.report(Some(drain), Event::new(Reason::VolumeStuck, message).on(name));
                has_given_up = true;
            }
            Err(wait) => waits.push(unknown.clone().map_or(wait, Wait::from)),
        }
    }
    Waits::until_none(waits).map(|()| VolumesDetached { has_given_up })
}

/// The volumes of the pods that stay, and why there may be more.
fn handles_in_use<'a>(
    planner: &mut Planner<'a>,
    node: &NodeFacts<'_>,
    drain: &Drain,
) -> (Vec<&'a str>, Option<Unknown>) {
    let (mut handles, mut unknown) = (Vec::new(), None);
    let (inputs, response) = (planner.inputs, planner.response);
    for pod in
        node.pods.iter().filter(|pod| !pod.finished && pods::reason_to_stay(inputs, response, drain, pod).is_some())
    {
        for claim in &pod.claims {
            match pods::read_claim(&mut planner.reader, &pod.id.namespace, &claim.name) {
                Ok(claim) => handles.extend(claim.and_then(|claim| claim.handle.as_deref())),
                Err(why) => unknown = Some(why),
            }
        }
    }
    (handles, unknown)
}

/// A volume's VolumeAttachment goes when detaching has ended.
fn await_attachment_end(reader: &mut Reader<'_>, node: &Node, volume: &str, name: &str) -> Result<(), Wait> {
    let detaching = Err(Wait::new(WaitKind::Volume, format!("volume {name} is detaching")));
    if node.volumes.contains(volume) {
        return detaching;
    }
    let Some((driver, handle)) = volume.strip_prefix("kubernetes.io/csi/").and_then(|id| id.split_once('^')) else {
        return Ok(());
    };
    let attachment = Filter::Named(format!("csi-{}", sha256(&format!("{handle}{driver}{}", node.name))));
    let attachments = reader.watch::<Attachment>(Query::new(Kind::Attachment, "", attachment), "VolumeAttachments");
    if attachments.current()?.is_empty() { Ok(()) } else { detaching }
}
