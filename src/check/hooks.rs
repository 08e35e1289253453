//! Whether an Auto Scaling group waits for a drain.

use std::time::Duration;

use super::{Finding, Level, name_some};
use crate::model::coverage::{ClusterGroup, NoAgent};
use crate::model::time::spell;
use crate::model::{GroupFacts, Hook, Hooks, Policy, counted};

const CHECK: &str = "Hook";
const ALL: &str = "Hooks";

/// For all of a cluster's groups. Those that are in order are only counted. `level` is that of a group with only
/// another's hook.
pub fn judge_groups(policy: &Policy, groups: &[(ClusterGroup, Hooks)], level: Level) -> Vec<Finding> {
    let (mut findings, mut skipped, mut sound) = (Vec::new(), Vec::new(), 0);
    for (ClusterGroup { facts, no_agent, .. }, hooks) in groups {
        match (no_agent, policy.own_hook(&hooks.termination)) {
            (Some(why @ (NoAgent::NotSelected | NoAgent::Bastion)), Some(hook)) => findings.push(Finding::warning(
                CHECK,
                format!("each scale-in of {} waits out the hook {}, since {why}", facts.name, hook.name),
                "run the agent there, or delete the hook",
            )),
            (Some(why), _) => skipped.push(format!("{} ({why})", facts.name)),
            (None, ours) => {
                let before = findings.len();
                let least = if ours.is_none() { level } else { Level::Warning };
                let judged = judge_hooks(policy, facts, &hooks.termination, None).into_iter();
                let faults = judged.filter(|finding| finding.level > Level::Ok);
                findings.extend(faults.map(|finding| Finding { level: finding.level.max(least), ..finding }));
                findings.extend(hooks.launch.iter().filter_map(|hook| judge_launch_hook(policy, &facts.name, hook)));
                sound += usize::from(findings.len() == before);
            }
        }
    }
    if sound > 0 {
        findings.push(Finding::ok(ALL, format!("{} will wait for a drain", counted(sound, "Auto Scaling group"))));
    }
    if !skipped.is_empty() {
        findings.push(Finding::skipped(ALL, name_some(&skipped)).naming(skipped));
    }
    if groups.is_empty() {
        let message = "no Auto Scaling group in this AWS account holds one of the Nodes";
        findings.push(Finding::warning(ALL, message, "unless Karpenter starts them all, check your AWS credentials"));
    }
    findings
}

/// Another tool may complete any other, but none reads our queue.
fn judge_launch_hook(policy: &Policy, group: &str, hook: &Hook) -> Option<Finding> {
    let message =
        format!("the launch hook {} of {group} sends to lastcall's queue, and nothing completes it", hook.name);
    (policy.is_sent_to_our_queue(hook) && !policy.launch_hook_pattern.matches(&hook.name))
        .then(|| Finding::failed(CHECK, message, "set --launch-hook to its name, or delete it"))
}

pub fn judge_hooks(
    policy: &Policy,
    group: &GroupFacts,
    hooks: &[Hook],
    longest_delay: Option<Duration>,
) -> Vec<Finding> {
    let GroupFacts { name: group, retains, .. } = group;
    let create = format!(
        "run lastcall setup, or aws autoscaling put-lifecycle-hook --auto-scaling-group-name '{}' --lifecycle-hook-name lastcall \
         --lifecycle-transition autoscaling:EC2_INSTANCE_TERMINATING --heartbeat-timeout 300 --default-result CONTINUE",
        group.replace('\'', r"'\''")
    );
    if hooks.is_empty() {
        let message =
            format!("Auto Scaling group {group} has no termination hook, so scale-in does not wait for a drain");
        return vec![Finding::failed(CHECK, message, create)];
    }
    if policy.own_hook(hooks).is_none() {
        let names = hooks.iter().map(|hook| hook.name.as_str()).collect::<Vec<_>>().join(", ");
        let message =
            format!("Auto Scaling group {group} has only another's hook ({names}), which may end before the drain");
        return vec![Finding::warning(CHECK, message, create)];
    }
    let judge = |Hook { name, global_timeout, abandons, .. }: &Hook| {
        let allows = policy.drain_timeout.map_or(*global_timeout, |timeout| timeout.min(*global_timeout));
        match longest_delay {
            Some(delay) if delay >= allows => Finding::failed(
                CHECK,
                format!("{name} allows a drain {}, but a load balancer needs {}", spell(allows), spell(delay)),
                "raise --drain-timeout or the hook's heartbeat timeout, or shorten the deregistration delay",
            ),
            _ if *retains && !abandons => Finding::warning(
                CHECK,
                format!("{name} continues on a timeout, so {group} does not retain an instance whose agent has failed"),
                "set its default result to ABANDON",
            ),
            _ if *abandons && !retains => Finding::warning(
                CHECK,
                format!("{name} abandons on a timeout, which cuts off other hooks of {group}"),
                "set its default result to CONTINUE",
            ),
            _ => Finding::ok(CHECK, format!("{name} on {group} allows a drain {}", spell(allows))),
        }
    };
    hooks.iter().filter(|hook| policy.owns(hook)).map(judge).collect()
}
