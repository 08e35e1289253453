//! What Consul's catalog is known to hold for the node's pods.

use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{CallKey, Pod, ServiceInstance};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::inputs::Inputs;
use crate::plan::routes::backend::registered_by;
use crate::plan::wait::{Wait, WaitKind};

/// After this much slowness the drain no longer waits for Consul. With one last timeout, that is under 15 s.
const LONGEST_DELAY: Duration = seconds(10);
/// In a row. With their pauses these take about 3 s, which outlasts the election of a Consul leader.
const MOST_FAILURES: u32 = 5;
pub const CATALOG: &str = "Consul's catalog";

pub fn instances(inputs: Inputs<'_>) -> impl Iterator<Item = &ServiceInstance> {
    inputs.picture.consul.listing.iter().flat_map(|listing| &listing.entries)
}

pub fn instances_of<'a>(inputs: Inputs<'a>, pod: &Pod) -> impl Iterator<Item = &'a ServiceInstance> {
    instances(inputs).filter(|instance| instance.is_of(pod))
}

pub fn is_critical(inputs: Inputs<'_>, pod: &Pod) -> bool {
    instances_of(inputs, pod).any(|instance| inputs.picture.consul.critical.contains_key(&instance.id))
}

/// Why the drain does not wait for Consul, if it does not.
pub fn trouble(inputs: Inputs<'_>) -> Option<String> {
    let calls = [CallKey::CONSUL_CATALOG, CallKey::CONSUL_HEALTH];
    let error = calls.iter().find_map(|key| inputs.lasting_error(key, MOST_FAILURES)).cloned();
    error.or_else(|| (inputs.picture.consul.delay > LONGEST_DELAY).then(|| "Consul answers too slowly".to_owned()))
}

/// `--consul-buffer`, if Consul is in use and in order.
pub fn buffer(inputs: Inputs<'_>) -> Option<Duration> {
    inputs.policy.consul_buffer.filter(|_| trouble(inputs).is_none())
}

pub fn await_listing(inputs: Inputs<'_>) -> Fact<()> {
    match buffer(inputs).is_some() && inputs.picture.consul.listing.is_none() {
        true => Err(Unknown::pending(CATALOG)),
        false => Ok(()),
    }
}

/// When to list again, for a pod that is newer than the listing.
pub fn listing_due(inputs: Inputs<'_>, pod: &Pod) -> Option<Time> {
    let (consul, registered) = (&inputs.picture.consul, registered_by(pod, inputs.now));
    let is_missed =
        consul.listing.is_some() && consul.listed < registered && instances_of(inputs, pod).next().is_none();
    buffer(inputs).filter(|_| is_missed).map(|_| registered)
}

/// Waits until the pod's instances are critical, and their watchers have had time to notice.
pub fn await_quiet(inputs: Inputs<'_>, pod: &Pod) -> Result<(), Wait> {
    let Some(buffer) = buffer(inputs) else { return Ok(()) };
    await_listing(inputs)?;
    if listing_due(inputs, pod).is_some() {
        return Err(Unknown::pending(CATALOG).into());
    }
    let critical = &inputs.picture.consul.critical;
    match instances_of(inputs, pod).map(|instance| critical.get(&instance.id)).collect::<Option<Vec<_>>>() {
        Some(since) if since.iter().max().is_none_or(|latest| inputs.reached(**latest + buffer)) => Ok(()),
        _ => Err(Wait::new(WaitKind::Consul, "critical in Consul until its watchers have caught up")),
    }
}
