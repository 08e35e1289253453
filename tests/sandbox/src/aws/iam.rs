//! Evaluates an identity's policy: `Allow` statements with actions, resources and `StringEquals` on resource tags.

use std::collections::BTreeMap;

use serde_json::Value;

use super::query::Form;
use super::{ACCOUNT, Account, REGION};

/// What a call acts on.
#[derive(Default)]
pub struct Resource {
    pub arn: String,
    pub tags: BTreeMap<String, String>,
}

impl Account {
    /// `Describe` calls support no resource but `*`.
    pub(super) fn resource_of(&self, action: &str, form: &Form) -> Resource {
        let name = form.get("LoadBalancerName").or(form.get("TargetGroupArn").and_then(|arn| arn.split('/').nth(1)));
        match (form.get("AutoScalingGroupName"), name.and_then(|name| self.balancers.get(name))) {
            _ if action.starts_with("Describe") => Resource::default(),
            (Some(group), _) => Resource {
                arn: format!(
                    "arn:aws:autoscaling:{REGION}:{ACCOUNT}:autoScalingGroup:1b1b1b1b:autoScalingGroupName/{group}"
                ),
                tags: self.groups.get(group).map(|group| group.tags.clone()).unwrap_or_default(),
            },
            (None, Some(balancer)) if form.get("TargetGroupArn").is_some() => {
                Resource { arn: balancer.arn(), tags: balancer.tags.clone() }
            }
            (None, Some(balancer)) => Resource {
                arn: format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT}:loadbalancer/{}", balancer.name),
                tags: balancer.tags.clone(),
            },
            (None, None) => Resource::default(),
        }
    }
}

pub fn allows(policy: &Value, action: &str, resource: &Resource) -> bool {
    let names = |patterns: &Value, name: &str| {
        let patterns = patterns.as_array().map_or(std::slice::from_ref(patterns), Vec::as_slice);
        patterns.iter().any(|pattern| wildmatch::WildMatch::new(pattern.as_str().unwrap()).matches(name))
    };
    policy["Statement"].as_array().unwrap().iter().any(|statement| {
        let mut conditions = statement["Condition"]["StringEquals"].as_object().into_iter().flatten();
        let holds = |(key, value): (&String, &Value)| {
            resource.tags.get(key.strip_prefix("aws:ResourceTag/").unwrap()).is_some_and(|tag| value == tag)
        };
        names(&statement["Action"], action) && names(&statement["Resource"], &resource.arn) && conditions.all(holds)
    })
}
