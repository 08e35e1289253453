//! What `lastcall setup` makes in AWS: its names, its present state, and the changes to it.

use std::fmt;

use serde_json::{Value, json};

use super::Tags;
use super::names::{SETUP_HOOK_PREFIX, sha256};

/// A rule's name may have 64 characters.
const LONGEST_SLUG: usize = 40;
/// The id of the queue among a rule's targets.
pub const TARGET_ID: &str = "lastcall";

/// Those of one cluster's resources.
#[derive(Clone, Debug)]
pub struct ResourceNames {
    pub cluster: String,
    pub partition: String,
    pub region: String,
    pub account: String,
}

impl ResourceNames {
    /// The names of hooks and queues may hold no dot. The hash keeps `a.b` apart from `a-b`.
    fn slug(&self) -> String {
        let plain = self.cluster.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_', "-");
        match plain == self.cluster && plain.len() <= LONGEST_SLUG {
            true => plain,
            false => format!("{plain:.31}-{:.8}", sha256(&self.cluster)),
        }
    }

    /// A hook takes no tags, so only its name shows who made it.
    pub fn hook(&self, transition: Transition) -> String {
        let prefix = if transition == Transition::Launch { "lastcall-launch-setup-" } else { SETUP_HOOK_PREFIX };
        format!("{prefix}{}", self.slug())
    }

    pub fn queue(&self) -> String {
        format!("lastcall-{}", self.slug())
    }

    pub fn queue_arn(&self) -> String {
        format!("arn:{}:sqs:{}:{}:{}", self.partition, self.region, self.account, self.queue())
    }

    pub fn rule(&self, kind: &str) -> String {
        format!("lastcall-{}-{kind}", self.slug())
    }

    pub fn rule_arn(&self, rule: &str) -> String {
        format!("arn:{}:events:{}:{}:rule/{rule}", self.partition, self.region, self.account)
    }

    /// IAM has no regions, and two regions may each have a cluster of this name.
    pub fn policy(&self) -> String {
        format!("lastcall-{}-{}", self.slug(), self.region)
    }

    pub fn policy_arn(&self) -> String {
        format!("arn:{}:iam::{}:policy/{}", self.partition, self.account, self.policy())
    }

    pub fn tags(&self) -> Tags {
        [("lastcall/cluster".into(), self.cluster.clone()), ("lastcall/managed-by".into(), "setup".into())].into()
    }

    pub fn owns(&self, tags: &Tags) -> bool {
        self.tags().iter().all(|(key, value)| tags.get(key) == Some(value))
    }
}

/// The pattern of each EventBridge rule that feeds the queue.
pub fn event_patterns() -> [(&'static str, Value); 4] {
    let interruptions = [
        "EC2 Spot Instance Interruption Warning",
        "EC2 Capacity Reservation Instance Interruption Warning",
        "EC2 Instance Rebalance Recommendation",
    ];
    let (state, maintenance) = (
        json!({"state": ["stopping", "shutting-down"]}),
        json!({"service": ["EC2"], "eventTypeCategory": ["scheduledChange"]}),
    );
    [
        (
            "termination",
            json!({"source": ["aws.autoscaling"], "detail-type": ["EC2 Instance-terminate Lifecycle Action"]}),
        ),
        ("interruption", json!({"source": ["aws.ec2"], "detail-type": interruptions})),
        (
            "state",
            json!({"source": ["aws.ec2"], "detail-type": ["EC2 Instance State-change Notification"], "detail": state}),
        ),
        ("maintenance", json!({"source": ["aws.health"], "detail-type": ["AWS Health Event"], "detail": maintenance})),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Termination,
    Launch,
}

#[derive(Clone, Debug, Default)]
pub struct ExistingQueue {
    pub url: String,
    pub tags: Tags,
    pub policy: Value,
}

#[derive(Clone, Debug, Default)]
pub struct ExistingRule {
    pub tags: Tags,
    pub pattern: Value,
    pub is_enabled: bool,
    /// Each id with its ARN.
    pub targets: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct ExistingPolicy {
    pub tags: Tags,
    pub document: Value,
    /// Those that are not in force, oldest first.
    pub old_versions: Vec<String>,
    /// Each is a `Role`, `User` or `Group`, with its name.
    pub holders: Vec<(&'static str, String)>,
}

/// One call that changes the account.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    PutHook { group: String, name: String, transition: Transition, timeout_seconds: i32, result: &'static str },
    DeleteHook { group: String, name: String },
    CreateQueue { name: String, policy: Value },
    SetQueuePolicy { url: String, policy: Value },
    DeleteQueue { url: String },
    PutRule { name: String, pattern: Value },
    PutTarget { rule: String, queue_arn: String },
    RemoveTarget { rule: String, id: String },
    DeleteRule { name: String },
    CreatePolicy { name: String, document: Value },
    AddPolicyVersion { arn: String, document: Value },
    DeletePolicyVersion { arn: String, version: String },
    DetachPolicy { arn: String, kind: &'static str, holder: String },
    DeletePolicy { arn: String },
}

impl Change {
    /// As IAM names it.
    pub fn action(&self) -> String {
        match self {
            Self::PutHook { .. } => "autoscaling:PutLifecycleHook",
            Self::DeleteHook { .. } => "autoscaling:DeleteLifecycleHook",
            Self::CreateQueue { .. } => "sqs:CreateQueue",
            Self::SetQueuePolicy { .. } => "sqs:SetQueueAttributes",
            Self::DeleteQueue { .. } => "sqs:DeleteQueue",
            Self::PutRule { .. } => "events:PutRule",
            Self::PutTarget { .. } => "events:PutTargets",
            Self::RemoveTarget { .. } => "events:RemoveTargets",
            Self::DeleteRule { .. } => "events:DeleteRule",
            Self::CreatePolicy { .. } => "iam:CreatePolicy",
            Self::AddPolicyVersion { .. } => "iam:CreatePolicyVersion",
            Self::DeletePolicyVersion { .. } => "iam:DeletePolicyVersion",
            Self::DetachPolicy { kind, .. } => return format!("iam:Detach{kind}Policy"),
            Self::DeletePolicy { .. } => "iam:DeletePolicy",
        }
        .to_owned()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let last = |address: &str| address.rsplit('/').next().unwrap_or_default().to_owned();
        formatter.write_str(&match self {
            Self::PutHook { group, name, transition, .. } => {
                format!("add the {} hook {name} to {group}", format!("{transition:?}").to_lowercase())
            }
            Self::DeleteHook { group, name } => format!("delete the hook {name} from {group}"),
            Self::CreateQueue { name, .. } => format!("create the queue {name}"),
            Self::SetQueuePolicy { url, .. } => format!("let only its rules send to the queue {}", last(url)),
            Self::DeleteQueue { url } => format!("delete the queue {}", last(url)),
            Self::PutRule { name, .. } => format!("set the EventBridge rule {name}"),
            Self::PutTarget { rule, .. } => format!("send the events of {rule} to the queue"),
            Self::RemoveTarget { rule, id } => format!("remove the target {id} from {rule}"),
            Self::DeleteRule { name } => format!("delete the EventBridge rule {name}"),
            Self::CreatePolicy { name, .. } => format!("create the IAM policy {name}"),
            Self::AddPolicyVersion { arn, .. } => format!("update the IAM policy {}", last(arn)),
            Self::DeletePolicyVersion { arn, version } => format!("delete version {version} of {}", last(arn)),
            Self::DetachPolicy { arn, kind, holder } => {
                format!("detach {} from the {} {holder}", last(arn), kind.to_lowercase())
            }
            Self::DeletePolicy { arn } => format!("delete the IAM policy {}", last(arn)),
        })
    }
}
