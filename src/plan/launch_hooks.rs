//! When to complete the launch hooks of an instance whose Node is Ready.

use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Instance, Membership};

/// Auto Scaling's state may be this far behind IMDS.
pub const STATE_LAG: Duration = seconds(60);
/// A hook's longest heartbeat timeout. lastcall sends no heartbeat, so a launch hook has ended by then.
pub const LONGEST_LAUNCH: Duration = seconds(2 * 3600);

#[derive(Debug, PartialEq)]
pub enum Launch<'a> {
    /// The hooks of that Auto Scaling group hold the instance.
    Waiting(&'a str),
    /// They may yet.
    Coming,
    Over,
}

/// `asking_for` is the time since the Node was seen Ready, or since IMDS showed a return to service.
pub fn launch_stage(membership: Option<&Membership>, is_new: bool, asking_for: Duration) -> Launch<'_> {
    let may_lag = asking_for < STATE_LAG;
    match membership.map(|member| (member.state.trim_start_matches("Warmed:"), member.group.as_str())) {
        Some(("Pending:Wait", group)) => Launch::Waiting(group),
        Some(("Pending", _)) => Launch::Coming,
        Some(("Running" | "Stopped" | "Hibernated" | "Standby" | "RootVolumeReplaced", _)) if may_lag => Launch::Coming,
        Some((state, _)) if state.starts_with("ReplacingRootVolume") => Launch::Coming,
        None if is_new && may_lag => Launch::Coming,
        _ => Launch::Over,
    }
}

/// Whether it has started so lately that its first launch may be under way.
pub fn is_new(instance: &Instance, now: Time) -> bool {
    instance.started.is_none_or(|started| now < started + LONGEST_LAUNCH)
}
