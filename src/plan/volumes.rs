//! Waits for volumes to detach: one that is still attached when the instance ends costs its next node 6 minutes.

use std::time::Duration;

use super::subject::{claim, reason_to_stay};
use super::{Planner, Seen, Wait, WaitKind};
use crate::model::names::sha256;
use crate::model::time::{seconds, spell};
use crate::model::{Attachment, Drain, Event, Filter, Kind, Node, Pod, Query, Reason};

const DETACH_WAIT: Duration = seconds(120);

pub fn await_detach(
    planner: &mut Planner<'_>,
    node: Option<&Node>,
    own_pods: &Seen<'_, Pod>,
    drain: &mut Drain,
    pods_gone: bool,
) {
    let Some(node) = node else { return };
    drain.volumes.extend(node.volumes.iter().cloned());
    let Some(emptied) = drain.pods_gone.filter(|_| pods_gone && !drain.volumes.is_empty()) else { return };

    let (mut kept, mut unknown) = (Vec::new(), None);
    let staying: Vec<&Pod> =
        own_pods.iter().filter(|pod| !pod.finished && reason_to_stay(planner, pod, drain).is_some()).collect();
    for (pod, name) in staying.iter().flat_map(|pod| pod.claims.iter().map(move |claim| (pod, &claim.name))) {
        match claim(planner, &pod.id.namespace, name) {
            Ok(claim) => kept.extend(claim.and_then(|claim| claim.handle.as_deref())),
            Err(wait) => unknown = Some(wait),
        }
    }
    for volume in drain.volumes.clone() {
        let name = volume.rsplit(['^', '/']).next().unwrap_or(&volume);
        if kept.iter().any(|handle| volume.strip_suffix(handle).is_some_and(|rest| rest.ends_with(['^', '/']))) {
            continue;
        }
        let Some(wait) = attachment_wait(planner, node, &volume, name) else {
            drain.volumes.remove(&volume);
            continue;
        };
        if planner.reached(emptied + DETACH_WAIT) {
            let message =
                format!("volume {name} has not detached in {}, and is no longer waited for", spell(DETACH_WAIT));
            planner.report(Some(drain), Event::new(Reason::VolumeStuck, message).on(name));
        } else {
            planner.wait(unknown.clone().unwrap_or(wait));
        }
    }
}

/// The Node stops listing a volume when detaching begins. Its VolumeAttachment goes when that has ended.
fn attachment_wait(planner: &mut Planner<'_>, node: &Node, volume: &str, name: &str) -> Option<Wait> {
    let detaching = Wait::new(WaitKind::Volume, format!("volume {name} is detaching"));
    if node.volumes.contains(volume) {
        return Some(detaching);
    }
    let (driver, handle) = volume.strip_prefix("kubernetes.io/csi/")?.split_once('^')?;
    let attachment = format!("csi-{}", sha256(&format!("{handle}{driver}{}", node.name)));
    match planner
        .look::<Attachment>(Query::new(Kind::Attachment, "", Filter::Named(attachment)), "VolumeAttachments")
        .current()
    {
        Ok(attachments) => (!attachments.is_empty()).then_some(detaching),
        Err(unknown) => Some(unknown),
    }
}
