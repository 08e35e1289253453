//! Target groups and classic load balancers, behind one set of calls.

use std::time::Duration;

use aws_sdk_elasticloadbalancing::types::{Instance, InstanceState, LoadBalancerDescription};
use aws_sdk_elasticloadbalancingv2::types::{TargetDescription, TargetHealthDescription};

use super::{Aws, Failure};
use crate::model::Tags;
use crate::model::time::{seconds, signed_seconds};
use crate::model::{GroupSummary, Health, Target, TargetGroup, TargetHealth, TargetType};

const LARGEST_PAGE: i32 = 400;
const DELETED: &[&str] = &["TargetGroupNotFound", "LoadBalancerNotFound"];

impl Aws {
    /// Every target group, or every classic load balancer, and how many calls that took.
    pub async fn list_groups(&self, classic: bool) -> Result<(Vec<GroupSummary>, u32), Failure> {
        let (mut listed, mut calls) = (Vec::new(), 0);
        if classic {
            let mut pages = self.classic.describe_load_balancers().page_size(LARGEST_PAGE).into_paginator().send();
            while let Some(page) = pages.try_next().await? {
                listed.extend(page.load_balancer_descriptions.into_iter().flatten().filter_map(describe_classic));
                calls += 1;
            }
        } else {
            let mut pages = self.target_groups.describe_target_groups().page_size(LARGEST_PAGE).into_paginator().send();
            while let Some(page) = pages.try_next().await? {
                listed.extend(page.target_groups.into_iter().flatten().filter_map(describe));
                calls += 1;
            }
        }
        Ok((listed, calls))
    }

    pub async fn target_group(&self, group: &TargetGroup) -> Result<Option<GroupSummary>, Failure> {
        match self.target_groups.describe_target_groups().target_group_arns(&group.0).send().await {
            Ok(answer) => Ok(answer.target_groups.into_iter().flatten().find_map(describe)),
            Err(error) => Failure::from(error).means(DELETED, None),
        }
    }

    /// No target is named in the call: AWS would assume the group's own port for it.
    pub async fn members(&self, group: &TargetGroup) -> Result<Vec<TargetHealth>, Failure> {
        let members = if group.is_classic() {
            let answer = self.classic.describe_instance_health().load_balancer_name(&group.0).send().await;
            answer
                .map(|all| all.instance_states.into_iter().flatten().filter_map(classic_member).collect())
                .map_err(Failure::from)
        } else {
            let answer = self.target_groups.describe_target_health().target_group_arn(&group.0).send().await;
            answer.map(|all| members(all.target_health_descriptions.unwrap_or_default())).map_err(Failure::from)
        };
        members.or_else(|failure| failure.means(DELETED, Vec::new()))
    }

    pub async fn delay(&self, group: &TargetGroup) -> Result<Duration, Failure> {
        let delay = if group.is_classic() {
            let answer = self.classic.describe_load_balancer_attributes().load_balancer_name(&group.0).send().await;
            answer.map_err(Failure::from).map(|answer| {
                let draining = answer.load_balancer_attributes.and_then(|attributes| attributes.connection_draining);
                signed_seconds(
                    draining.filter(|draining| draining.enabled).map_or(0, |draining| draining.timeout.unwrap_or(300)),
                )
            })
        } else {
            let answer = self.target_groups.describe_target_group_attributes().target_group_arn(&group.0).send().await;
            answer.map_err(Failure::from).map(|answer| {
                let delay = answer
                    .attributes()
                    .iter()
                    .find(|attribute| attribute.key() == Some("deregistration_delay.timeout_seconds"));
                seconds(delay.and_then(|delay| delay.value()?.parse().ok()).unwrap_or(300))
            })
        };
        delay.or_else(|failure| failure.means(DELETED, Duration::ZERO))
    }

    /// `None` for one that has been deleted.
    pub async fn tags(&self, group: &TargetGroup) -> Result<Option<Tags>, Failure> {
        let tags = if group.is_classic() {
            let answer = self.classic.describe_tags().load_balancer_names(&group.0).send().await;
            answer.map_err(Failure::from).map(|answer| {
                let tags = answer.tag_descriptions.into_iter().flatten().flat_map(|of| of.tags).flatten();
                tags.filter_map(|tag| Some((tag.key, tag.value?))).collect()
            })
        } else {
            let answer = self.target_groups.describe_tags().resource_arns(&group.0).send().await;
            answer.map_err(Failure::from).map(|answer| {
                let tags = answer.tag_descriptions.into_iter().flatten().flat_map(|of| of.tags).flatten();
                tags.filter_map(|tag| tag.key.zip(tag.value)).collect()
            })
        };
        tags.map(Some).or_else(|failure| failure.means(DELETED, None))
    }

    pub async fn deregister(&self, group: &TargetGroup, targets: &[Target]) -> Result<(), Failure> {
        let answer = if group.is_classic() {
            let call = self.classic.deregister_instances_from_load_balancer().load_balancer_name(&group.0);
            call.set_instances(instances(targets)).send().await.map(drop).map_err(Failure::from)
        } else {
            let call = self.target_groups.deregister_targets().target_group_arn(&group.0);
            call.set_targets(descriptions(targets)).send().await.map(drop).map_err(Failure::from)
        };
        answer.or_else(|failure| failure.means(DELETED, ()))
    }

    pub async fn register(&self, group: &TargetGroup, targets: &[Target]) -> Result<(), Failure> {
        let answer = if group.is_classic() {
            let call = self.classic.register_instances_with_load_balancer().load_balancer_name(&group.0);
            call.set_instances(instances(targets)).send().await.map(drop).map_err(Failure::from)
        } else {
            let call = self.target_groups.register_targets().target_group_arn(&group.0);
            call.set_targets(descriptions(targets)).send().await.map(drop).map_err(Failure::from)
        };
        answer.or_else(|failure| failure.means(DELETED, ()))
    }
}

fn describe(group: aws_sdk_elasticloadbalancingv2::types::TargetGroup) -> Option<GroupSummary> {
    let holds = match group.target_type().map(|kind| kind.as_str()) {
        None | Some("instance") => TargetType::Instances,
        Some("ip") => TargetType::Addresses,
        Some(_) => TargetType::Other,
    };
    let network = group.protocol().is_some_and(|protocol| !protocol.as_str().starts_with("HTTP"));
    Some(GroupSummary { group: TargetGroup(group.target_group_arn?), vpc: group.vpc_id, holds, network })
}

fn describe_classic(balancer: LoadBalancerDescription) -> Option<GroupSummary> {
    Some(GroupSummary {
        group: TargetGroup(balancer.load_balancer_name?),
        vpc: balancer.vpc_id,
        holds: TargetType::Instances,
        network: false,
    })
}

fn members(descriptions: Vec<TargetHealthDescription>) -> Vec<TargetHealth> {
    fn state(description: &TargetHealthDescription) -> Option<(&str, &str)> {
        let health = description.target_health()?;
        Some((health.state()?.as_str(), health.reason().map_or("", |reason| reason.as_str())))
    }
    // "Not in use" is said of every target of a group with no load balancer, but also of one in a zone that gets no traffic.
    let is_idle = descriptions.iter().filter_map(state).all(|(state, _)| matches!(state, "unused" | "draining"));
    // A load balancer with no healthy target sends to all the unhealthy ones.
    let fails_open = !descriptions.iter().filter_map(state).any(|(state, _)| state == "healthy");
    let member = |description: &TargetHealthDescription| {
        let health = match state(description)? {
            ("unused", "Target.NotRegistered") => return None,
            ("draining", _) => Health::Draining,
            ("healthy", _) | ("unavailable", "Target.HealthCheckDisabled") => Health::Serving,
            ("unused", "Target.NotInUse") if is_idle => Health::Serving,
            ("unhealthy", _) if fails_open => Health::Serving,
            _ => Health::Unready,
        };
        let TargetDescription { id, port, availability_zone: zone, quic_server_id: quic, .. } =
            description.target.clone()?;
        Some(TargetHealth { target: Target { id: id?, port, zone, quic }, health })
    };
    descriptions.iter().filter_map(member).collect()
}

/// A classic load balancer's state does not show draining; only its description does.
fn classic_member(state: InstanceState) -> Option<TargetHealth> {
    let description = state.description().unwrap_or_default();
    let health = match state.state()? {
        _ if description.contains("not currently registered") => return None,
        _ if description.contains("deregistration currently in progress") => Health::Draining,
        "InService" => Health::Serving,
        _ => Health::Unready,
    };
    Some(TargetHealth { target: Target { id: state.instance_id?, ..Target::default() }, health })
}

fn instances(targets: &[Target]) -> Option<Vec<Instance>> {
    Some(targets.iter().map(|target| Instance::builder().instance_id(&target.id).build()).collect())
}

fn descriptions(targets: &[Target]) -> Option<Vec<TargetDescription>> {
    let describe = |target: &Target| {
        // A zone may be given only for an address.
        let zone = target.zone.clone().filter(|_| !target.is_instance());
        TargetDescription::builder()
            .id(&target.id)
            .set_port(target.port)
            .set_availability_zone(zone)
            .set_quic_server_id(target.quic.clone())
            .build()
    };
    Some(targets.iter().map(describe).collect())
}

#[cfg(test)]
mod tests {
    use aws_sdk_elasticloadbalancingv2::types::TargetHealth;

    use super::*;

    fn healths(states: &[(&str, &str)]) -> Vec<Health> {
        let describe = |(state, reason): &(&str, &str)| {
            let health = TargetHealth::builder().state((*state).into()).reason((*reason).into()).build();
            TargetHealthDescription::builder()
                .target(TargetDescription::builder().id("i-0a").build())
                .target_health(health)
                .build()
        };
        members(states.iter().map(describe).collect()).into_iter().map(|member| member.health).collect()
    }

    #[test]
    fn a_target_serves_only_if_its_balancer_would_send_to_it() {
        let unused = ("unused", "Target.NotInUse");
        assert_eq!(healths(&[("healthy", ""), unused]), [Health::Serving, Health::Unready]);
        assert_eq!(healths(&[unused, ("unused", "Target.NotRegistered")]), [Health::Serving]);
        assert_eq!(healths(&[("healthy", ""), ("unhealthy", "")]), [Health::Serving, Health::Unready]);
        assert_eq!(healths(&[("unhealthy", ""), ("initial", "")]), [Health::Serving, Health::Unready]);
        assert_eq!(healths(&[("unavailable", "Elb.InternalError"), ("unhealthy.draining", "")]), [Health::Unready; 2]);
    }
}
