//! The notices that IMDS, the queue, the host and the Node show now.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::notice::metadata::Topic;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::seconds;
use crate::model::{Node, Pod, Saved};
use crate::plan::inputs::Inputs;

/// The Node's watch and the pods' watch may report one drainer's cordon and eviction in either order.
const WATCH_LAG: Duration = seconds(2);

/// By key.
pub type Offered = BTreeMap<String, Notice>;

pub fn offered(inputs: Inputs<'_>, saved: &Saved, node: Option<&Node>) -> Offered {
    let picture = inputs.picture;
    // The queue says each thing once. What other agents relay counts here only once it has been confirmed and saved.
    let from_queue =
        saved.notices.iter().filter(|(_, heard)| heard.notice.source == Source::Queue && !heard.unconfirmed);
    let from_queue = from_queue.map(|(key, heard)| (key.clone(), heard.notice.clone()));
    let direct = picture.metadata.values().flatten().chain(picture.heard.values()).cloned();
    let on_node = node.into_iter().flat_map(|node| causes_on_node(inputs, saved, node));
    let deadline = |cause: Cause| node.filter(|_| cause == Cause::Requested).and_then(|node| node.requested_deadline);
    let on_node =
        on_node.map(|cause| Notice { deadline: deadline(cause), ..Notice::new(cause, Source::Node, inputs.now) });
    let all = on_node.chain(direct);
    from_queue.chain(all.map(|notice| (notice.key(), notice))).collect()
}

fn causes_on_node(inputs: Inputs<'_>, saved: &Saved, node: &Node) -> impl Iterator<Item = Cause> + use<> {
    let Inputs { picture, policy, .. } = inputs;
    let evicted_by_another =
        picture.cordoned_since.zip(picture.foreign_eviction).is_some_and(|(cordoned, (seen, happened))| {
            seen + WATCH_LAG >= cordoned && saved.called_off.is_none_or(|ended| happened > ended)
        });
    let cordoned_by_another = node.cordoned && !node.saved.as_ref().is_some_and(|stored| stored.cordoned);
    let assisting = saved.notices.contains_key(Cause::OtherDrainer.name());
    let is_asked = node.cordoned && inputs.pods_on(&node.name).any(|pod| inputs.request(pod).is_some());
    // A drainer that has emptied the node has no more to ask, and the node is still on its way out.
    let is_left = |pod: &Pod| pod.is_running() && !pod.stays() && (pod.tolerates.is_empty() || pod.request.is_some());
    let goes_on = match saved.drain.as_ref().and_then(|drain| drain.requests) {
        Some(requests) => {
            node.cordoned && !(inputs.reached(requests.lapses()) && inputs.pods_on(&node.name).any(is_left))
        }
        None => cordoned_by_another,
    };
    let other_drainer =
        is_asked || assisting && goes_on || cordoned_by_another && evicted_by_another && saved.drain.is_none();
    [
        (Cause::Requested, node.drain_requested && !node.has_inherited_request(&picture.instance.id)),
        (Cause::Autoscaler, policy.assist && node.autoscaler_taint.is_some()),
        (Cause::OtherDrainer, policy.assist && other_drainer),
    ]
    .into_iter()
    .filter_map(|(cause, present)| present.then_some(cause))
}

/// Whether a notice that its source no longer shows has been taken back. A termination cannot be.
pub fn can_withdraw(inputs: Inputs<'_>, node: Option<&Node>, notice: &Notice) -> bool {
    match (notice.source, notice.cause) {
        (Source::Node, _) => node.is_some(),
        (Source::Host, _) => true,
        (Source::Imds, Cause::Maintenance) => inputs.picture.metadata.contains_key(&Topic::Maintenance),
        (Source::Imds, Cause::WarmPool) => inputs.picture.metadata.contains_key(&Topic::Lifecycle),
        _ => false,
    }
}
