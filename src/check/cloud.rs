//! The AWS side: permissions, the hook, the load balancers and the queue.

use std::collections::BTreeSet;

use super::hooks::judge_hooks;
use super::load_balancer_rights::{self, NO_INSTANCE, no_target};
use super::{Finding, IAM_FIX};
use crate::aws::{Failure, is_load_balancer};
use crate::fleet::load_balancers::{Candidates, Scope, is_named, pass_time};
use crate::model::Policy;
use crate::model::notice::HookName;
use crate::model::notice::INTERRUPTION_WARNING;
use crate::model::time::spell;
use crate::model::{GroupFacts, GroupSummary, Instance, TargetGroup, TargetType, counted};
use crate::services::Services;

/// The check whose message is the cluster's name, as its Auto Scaling group is tagged.
pub(super) const CLUSTER_NAME: &str = "Cluster name";
/// Before any discovery, this many candidates are read to find one that holds the node.
const FIRST_CANDIDATES: usize = 5;
/// Past this, a discovery takes half of a spot notice.
const MANY_CANDIDATES: usize = 300;

/// The results of trying AWS calls, by IAM action.
#[derive(Default)]
struct Permissions {
    allowed: usize,
    denied: Vec<&'static str>,
    /// Denied, though a drain can do without them.
    lacking: Vec<&'static str>,
    other: Option<Failure>,
}

impl Permissions {
    fn record<T>(&mut self, action: &'static str, result: Result<T, Failure>) -> Option<T> {
        match &result {
            Ok(_) => self.allowed += 1,
            Err(failure) if failure.is_denied() => self.denied.push(action),
            Err(failure) => self.other = self.other.take().or(Some(failure.clone())),
        }
        result.ok()
    }

    fn record_optional<T>(&mut self, action: &'static str, result: Result<T, Failure>) -> Option<T> {
        if result.as_ref().is_err_and(Failure::is_denied) {
            self.lacking.push(action);
            return None;
        }
        self.record(action, result)
    }

    /// For a change aimed at nothing: AWS checks the permission before it finds that out.
    fn note_probe<T>(&mut self, action: &'static str, result: Result<T, Failure>) {
        self.record(
            action,
            result.map(drop).or_else(|failure| if failure.is_invalid_request() { Ok(()) } else { Err(failure) }),
        );
    }

    fn findings(mut self) -> Vec<Finding> {
        self.denied.dedup();
        let mut findings = Vec::new();
        if !self.denied.is_empty() {
            findings.push(Finding::failed("IAM", format!("not allowed: {}", self.denied.join(", ")), IAM_FIX));
        }
        if !self.lacking.is_empty() {
            findings.push(Finding::warning("IAM", format!("not allowed: {}", self.lacking.join(", ")), IAM_FIX));
        }
        findings.extend(self.other.map(|failure| match failure.is_throttled() {
            true => Finding::warning(
                "AWS",
                "the account is being throttled, so some checks were not made",
                "run lastcall check again",
            ),
            false => Finding::failed("AWS", failure, "check the credentials, AWS_REGION and the way to AWS"),
        }));
        if findings.is_empty() {
            findings.push(Finding::ok("IAM", format!("{} tried, and allowed", counted(self.allowed, "call"))));
        }
        findings
    }
}

pub async fn check_cloud(services: &Services, instance: &Instance, known: &Candidates) -> Vec<Finding> {
    let Services { aws, policy, .. } = services;
    let (mut permissions, mut findings) = (Permissions::default(), Vec::new());
    let membership =
        permissions.record("autoscaling:DescribeAutoScalingInstances", Box::pin(aws.membership(&instance.id)).await);
    if permissions.other.as_ref().is_some_and(Failure::is_unanswered) {
        return permissions.findings();
    }

    permissions.record_optional("ec2:DescribeInstances", Box::pin(aws.instance_state(&instance.id)).await);

    let mut longest_delay = known.longest_delay();
    let scope = Scope::of(instance, policy);
    let target_groups =
        permissions.record("elasticloadbalancing:DescribeTargetGroups", Box::pin(aws.list_groups(false)).await);
    let classic =
        permissions.record("elasticloadbalancing:DescribeLoadBalancers", Box::pin(aws.list_groups(true)).await);
    if let Some(((mut listed, _), (classic, _))) = target_groups.zip(classic) {
        listed.extend(classic);
        let of_pods =
            listed.iter().find(|listed| listed.holds == TargetType::Addresses && listed.vpc == scope.vpc).cloned();
        listed.retain(|listed| scope.covers(listed));
        // It may be another cluster's, so it is only read.
        if let Some(GroupSummary { group, .. }) =
            of_pods.filter(|_| listed.iter().all(|listed| listed.group.is_classic()))
        {
            permissions.record("elasticloadbalancing:DescribeTargetHealth", Box::pin(aws.members(&group)).await);
        }
        findings.extend(judge_candidates(policy, &listed));
        for is_classic in [false, true] {
            if let Some(listed) = listed.iter().find(|listed| listed.group.is_classic() == is_classic) {
                Box::pin(try_reads(services, &listed.group, &mut permissions)).await;
            }
        }
        let mut ours = load_balancer_rights::of_cluster(services, known).await;
        for GroupSummary { group, .. } in listed.into_iter().take(if known.whole { 0 } else { FIRST_CANDIDATES }) {
            let members = Box::pin(aws.members(&group)).await.unwrap_or_default();
            ours.extend(members.iter().any(|member| member.target.id == instance.id).then_some(group));
        }
        findings.extend(Box::pin(try_writes(services, ours, &mut permissions)).await);
    }

    match membership {
        Some(Some(member)) => {
            let action = "autoscaling:DescribeLoadBalancerTargetGroups or DescribeLoadBalancers";
            for group in
                permissions.record(action, Box::pin(aws.attached(&member.group)).await).iter().flatten().take(5)
            {
                longest_delay = longest_delay.max(Box::pin(aws.delay(group)).await.ok());
            }
            let facts = Box::pin(aws.group_facts(&member.group, false)).await;
            let facts = permissions.record("autoscaling:DescribeAutoScalingGroups", facts).unwrap_or_default();
            findings.extend(facts.clusters().first().map(|name| Finding::ok(CLUSTER_NAME, name)));
            let facts = GroupFacts { name: member.group.clone(), ..facts };
            if let Some(hooks) = permissions
                .record("autoscaling:DescribeLifecycleHooks", Box::pin(aws.termination_hooks(&member.group)).await)
            {
                findings.extend(judge_hooks(policy, &facts, &hooks, longest_delay));
            }
            let sources = Box::pin(aws.traffic_sources(&member.group)).await;
            let sources =
                permissions.record_optional("autoscaling:DescribeTrafficSources", sources).into_iter().flatten();
            findings.extend(sources.filter(|(kind, _)| !is_load_balancer(kind)).map(|(kind, identifier)| {
                let message = format!("lastcall does not leave the {kind} traffic source {identifier}");
                Finding::warning(
                    "Balancers",
                    message,
                    "on spot instances, its requests may fail until its health checks do",
                )
            }));
            let hook = HookName { group: member.group, name: "lastcall-check".into() };
            permissions.note_probe(
                "autoscaling:RecordLifecycleActionHeartbeat",
                Box::pin(aws.heartbeat(&hook, NO_INSTANCE)).await,
            );
            permissions.note_probe(
                "autoscaling:CompleteLifecycleAction",
                Box::pin(aws.complete(&hook, NO_INSTANCE, "CONTINUE")).await,
            );
        }
        Some(None) => findings.push(Finding::skipped("Hook", "the instance is in no Auto Scaling group")),
        None => {}
    }
    findings.extend(longest_delay.filter(|delay| *delay > INTERRUPTION_WARNING).map(|delay| {
        let message = format!("a deregistration delay of {} outlasts a spot notice", spell(delay));
        Finding::warning(
            "Balancers",
            message,
            "on spot instances, set deregistration_delay.timeout_seconds to 90 or less",
        )
    }));
    findings.push(Box::pin(check_queue(services, &mut permissions)).await);
    findings.splice(..0, permissions.findings());
    findings
}

async fn try_reads(services: &Services, group: &TargetGroup, permissions: &mut Permissions) {
    let [members, delay] = match group.is_classic() {
        true => ["elasticloadbalancing:DescribeInstanceHealth", "elasticloadbalancing:DescribeLoadBalancerAttributes"],
        false => ["elasticloadbalancing:DescribeTargetHealth", "elasticloadbalancing:DescribeTargetGroupAttributes"],
    };
    permissions.record(members, services.aws.members(group).await);
    permissions.record(delay, services.aws.delay(group).await);
}

/// Only on this cluster's own, since the policy covers no others.
async fn try_writes(
    services: &Services,
    ours: BTreeSet<TargetGroup>,
    permissions: &mut Permissions,
) -> Option<Finding> {
    for (is_classic, register) in [
        (false, "elasticloadbalancing:RegisterTargets"),
        (true, "elasticloadbalancing:RegisterInstancesWithLoadBalancer"),
    ] {
        if let Some(group) = ours.iter().find(|group| group.is_classic() == is_classic) {
            // The deregistration follows, so nothing is left behind even where the made-up instance is accepted.
            permissions.note_probe(register, services.aws.register(group, &no_target()).await);
        }
    }
    let denied = load_balancer_rights::denied(&services.aws, ours).await;
    permissions.denied.extend(denied.iter().map(|group| match group.is_classic() {
        true => "elasticloadbalancing:DeregisterInstancesFromLoadBalancer",
        false => "elasticloadbalancing:DeregisterTargets",
    }));
    let names: Vec<String> = denied.iter().map(ToString::to_string).collect();
    (!names.is_empty())
        .then(|| Finding::failed("IAM", format!("not allowed to deregister from {}", names.join(", ")), IAM_FIX))
}

/// Receiving is not tried, because it would hide a real notice.
async fn check_queue(services: &Services, permissions: &mut Permissions) -> Finding {
    let (aws, Some(url)) = (&services.aws, &services.policy.queue_url) else {
        return Finding::skipped("Queue", "none is set, so notices come from IMDS alone");
    };
    let limit = match aws.redrive_limit(url).await {
        Ok(limit) => limit,
        Err(failure) => {
            return Finding::failed(
                "Queue",
                failure,
                "check --queue-url, and that sqs:GetQueueAttributes is allowed on it",
            );
        }
    };
    permissions.note_probe("sqs:DeleteMessage", aws.delete(url, "lastcall-check").await);
    permissions
        .note_probe("sqs:ChangeMessageVisibility", aws.hide(url, "lastcall-check", crate::model::VISIBILITY).await);
    match limit {
        Some(limit @ ..5) => Finding::warning(
            "Queue",
            format!("a message is dead-lettered after {}", counted(limit as usize, "receive")),
            "set maxReceiveCount to 5 or more",
        ),
        _ => Finding::ok("Queue", "it exists"),
    }
}

fn judge_candidates(policy: &Policy, candidates: &[GroupSummary]) -> Vec<Finding> {
    let missing =
        policy.target_groups.iter().filter(|name| !candidates.iter().any(|listed| is_named(&listed.group, name)));
    let mut findings: Vec<_> = missing
        .map(|name| Finding::failed("Balancers", format!("there is no load balancer {name}"), "correct --target-group"))
        .collect();
    let message = format!(
        "{} to search, in about {}",
        counted(candidates.len(), "load balancer"),
        spell(pass_time(candidates.len()))
    );
    findings.push(match candidates.len() {
        ..=MANY_CANDIDATES => Finding::ok("Balancers", message),
        _ => Finding::warning("Balancers", message, "name this cluster's target groups with --target-group"),
    });
    findings
}
