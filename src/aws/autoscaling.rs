//! Auto Scaling: the instance's state, its group's hooks, and their lifecycle actions.

use std::collections::BTreeSet;

use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance, LifecycleState, RetentionAction};

use super::{Aws, Failure, retry_throttled};
use crate::model::notice::HookName;
use crate::model::time::signed_seconds;
use crate::model::{GroupFacts, Hook, Hooks, Membership, Outcome, TargetGroup};

pub(super) const LAUNCHING: &str = "autoscaling:EC2_INSTANCE_LAUNCHING";
pub(super) const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";

impl Aws {
    pub async fn membership(&self, instance: &str) -> Result<Option<Membership>, Failure> {
        let answer = self.autoscaling.describe_auto_scaling_instances().instance_ids(instance).send().await?;
        let details =
            answer.auto_scaling_instances.into_iter().flatten().find(|details| details.instance_id() == Some(instance));
        Ok(details.map(|details| Membership {
            group: details.auto_scaling_group_name.unwrap_or_default(),
            state: details.lifecycle_state.unwrap_or_default(),
        }))
    }

    pub async fn hooks(&self, group: &str) -> Result<Hooks, Failure> {
        let answer = self.autoscaling.describe_lifecycle_hooks().auto_scaling_group_name(group).send().await?;
        let mut hooks = Hooks::default();
        for hook in answer.lifecycle_hooks.into_iter().flatten() {
            let heartbeat = signed_seconds(hook.heartbeat_timeout.unwrap_or(3600).max(1));
            let list = match hook.lifecycle_transition() {
                Some(LAUNCHING) => &mut hooks.launch,
                Some(TERMINATING) => &mut hooks.termination,
                _ => continue,
            };
            list.push(Hook {
                abandons: hook.default_result() != Some("CONTINUE"),
                global_timeout: hook.global_timeout.map_or(heartbeat * 100, signed_seconds),
                heartbeat,
                name: hook.lifecycle_hook_name.unwrap_or_default(),
                target_arn: hook.notification_target_arn,
            });
        }
        Ok(hooks)
    }

    pub async fn termination_hooks(&self, group: &str) -> Result<Vec<Hook>, Failure> {
        Ok(self.hooks(group).await?.termination)
    }

    /// The group's own load balancers. The quota of 50 of each kind fits in one page.
    pub async fn attached(&self, group: &str) -> Result<Vec<TargetGroup>, Failure> {
        let target_groups =
            self.autoscaling.describe_load_balancer_target_groups().auto_scaling_group_name(group).max_records(100);
        let classic = self.autoscaling.describe_load_balancers().auto_scaling_group_name(group).max_records(100);
        let (target_groups, classic, sources) =
            tokio::join!(target_groups.send(), classic.send(), self.traffic_sources(group));
        // The IAM policy of version 1 does not allow this call.
        let sources = sources.or_else(|failure| if failure.is_denied() { Ok(Vec::new()) } else { Err(failure) })?;
        let sources = sources.into_iter().filter(|(kind, _)| is_load_balancer(kind)).map(|(_, identifier)| identifier);
        let arns = target_groups?
            .load_balancer_target_groups
            .into_iter()
            .flatten()
            .filter_map(|state| state.load_balancer_target_group_arn);
        let names = classic?.load_balancers.into_iter().flatten().filter_map(|state| state.load_balancer_name);
        Ok(BTreeSet::from_iter(arns.chain(names).chain(sources)).into_iter().map(TargetGroup).collect())
    }

    /// Each with its type first, such as `elbv2` or `vpc-lattice`.
    pub async fn traffic_sources(&self, group: &str) -> Result<Vec<(String, String)>, Failure> {
        let mut pages =
            self.autoscaling.describe_traffic_sources().auto_scaling_group_name(group).into_paginator().send();
        let mut sources = Vec::new();
        while let Some(page) = pages.try_next().await? {
            sources.extend(
                page.traffic_sources.into_iter().flatten().filter_map(|source| source.r#type.zip(source.identifier)),
            );
        }
        Ok(sources)
    }

    pub async fn group_facts(&self, group: &str, with_instances: bool) -> Result<GroupFacts, Failure> {
        let call = self.autoscaling.describe_auto_scaling_groups().auto_scaling_group_names(group);
        let answer = call.include_instances(with_instances).send().await?;
        Ok(answer.auto_scaling_groups.into_iter().flatten().next().map(group_facts).unwrap_or_default())
    }

    /// Every group of the account in this region.
    pub async fn all_groups(&self) -> Result<Vec<GroupFacts>, Failure> {
        let (mut groups, mut token) = (Vec::new(), None);
        loop {
            let call = self.autoscaling.describe_auto_scaling_groups().max_records(100).set_next_token(token);
            let page = retry_throttled(|| async { Ok(call.clone().send().await?) }).await?;
            groups.extend(page.auto_scaling_groups.into_iter().flatten().map(group_facts));
            token = page.next_token.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(groups);
            }
        }
    }

    pub async fn heartbeat(&self, hook: &HookName, instance: &str) -> Result<Outcome, Failure> {
        let call = self.autoscaling.record_lifecycle_action_heartbeat().auto_scaling_group_name(&hook.group);
        acted(call.lifecycle_hook_name(&hook.name).instance_id(instance).send().await.map(drop).map_err(Failure::from))
    }

    pub async fn complete(&self, hook: &HookName, instance: &str, result: &str) -> Result<Outcome, Failure> {
        let call = self
            .autoscaling
            .complete_lifecycle_action()
            .auto_scaling_group_name(&hook.group)
            .lifecycle_action_result(result);
        acted(call.lifecycle_hook_name(&hook.name).instance_id(instance).send().await.map(drop).map_err(Failure::from))
    }
}

fn group_facts(group: AutoScalingGroup) -> GroupFacts {
    let triggers = group.instance_lifecycle_policy().and_then(|policy| policy.retention_triggers());
    let is_in_service = |instance: &Instance| instance.lifecycle_state == Some(LifecycleState::InService);
    let attached = group.target_group_arns().iter().chain(group.load_balancer_names());
    GroupFacts {
        retains: triggers.and_then(|triggers| triggers.terminate_hook_abandon()) == Some(&RetentionAction::Retain),
        instances: group.instances().iter().filter_map(|instance| instance.instance_id.clone()).collect(),
        has_instance_in_service: group.instances().iter().any(is_in_service),
        attached: attached.cloned().map(TargetGroup).collect(),
        has_warm_pool: group.warm_pool_configuration.is_some(),
        name: group.auto_scaling_group_name.unwrap_or_default(),
        tags: group
            .tags
            .into_iter()
            .flatten()
            .filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default())))
            .collect(),
    }
}

/// Whether a traffic source of this type is one that lastcall leaves.
pub fn is_load_balancer(kind: &str) -> bool {
    matches!(kind, "elb" | "elbv2")
}

fn acted(answer: Result<(), Failure>) -> Result<Outcome, Failure> {
    match answer {
        Ok(()) => Ok(Outcome::Done),
        Err(failure) if failure.message.contains("No active Lifecycle Action") => Ok(Outcome::Gone),
        Err(failure) => Err(failure),
    }
}
