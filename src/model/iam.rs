//! The IAM policy of one cluster's agents.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Tags, TargetGroup};

/// Of a managed policy, in characters other than white space.
const LARGEST_POLICY: usize = 6144;

const READS: &[&str] = &[
    "autoscaling:DescribeAutoScalingGroups",
    "autoscaling:DescribeAutoScalingInstances",
    "autoscaling:DescribeLifecycleHooks",
    "autoscaling:DescribeLoadBalancers",
    "autoscaling:DescribeLoadBalancerTargetGroups",
    "autoscaling:DescribeTrafficSources",
    "elasticloadbalancing:DescribeInstanceHealth",
    "elasticloadbalancing:DescribeLoadBalancerAttributes",
    "elasticloadbalancing:DescribeLoadBalancers",
    "elasticloadbalancing:DescribeTargetGroupAttributes",
    "elasticloadbalancing:DescribeTargetGroups",
    "elasticloadbalancing:DescribeTargetHealth",
];
/// AWS documents that its load balancer calls need these of their caller. The agent itself makes only `DescribeInstances`.
pub const EC2_READS: &[&str] = &[
    "ec2:DescribeAccountAttributes",
    "ec2:DescribeClassicLinkInstances",
    "ec2:DescribeInstances",
    "ec2:DescribeInternetGateways",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSubnets",
    "ec2:DescribeVpcClassicLink",
    "ec2:DescribeVpcs",
];
const HOOK_WRITES: &[&str] = &["autoscaling:CompleteLifecycleAction", "autoscaling:RecordLifecycleActionHeartbeat"];
const TARGET_WRITES: &[&str] = &[
    "elasticloadbalancing:DeregisterInstancesFromLoadBalancer",
    "elasticloadbalancing:DeregisterTargets",
    "elasticloadbalancing:RegisterInstancesWithLoadBalancer",
    "elasticloadbalancing:RegisterTargets",
];
const QUEUE_CALLS: &[&str] =
    &["sqs:ChangeMessageVisibility", "sqs:DeleteMessage", "sqs:GetQueueAttributes", "sqs:ReceiveMessage"];

#[derive(Default)]
pub struct IamPolicy {
    pub cluster: String,
    pub partition: String,
    /// Its name.
    pub queue: Option<String>,
    /// The customer-managed KMS key that encrypts the queue: an id, an alias, or the ARN of either.
    pub queue_key: Option<String>,
    /// Those of an earlier policy for a queue that is not known now.
    pub kept_statements: Vec<Value>,
    /// Those that no tag of the cluster covers.
    pub auto_scaling_groups: BTreeSet<String>,
    pub load_balancers: BTreeSet<TargetGroup>,
}

impl IamPolicy {
    /// The tags that EKS, kops, the cloud provider and the AWS Load Balancer Controller put on what they make, each with
    /// whether it goes on Auto Scaling groups and whether on load balancers.
    fn cluster_tags(&self) -> [(String, &str, bool, bool); 5] {
        let cluster = self.cluster.as_str();
        [
            (format!("kubernetes.io/cluster/{cluster}"), "owned", true, true),
            ("KubernetesCluster".into(), cluster, true, true),
            ("eks:cluster-name".into(), cluster, true, false),
            ("eks:eks-cluster-name".into(), cluster, false, true),
            ("elbv2.k8s.aws/cluster".into(), cluster, false, true),
        ]
    }

    pub fn covers_load_balancer(&self, tags: &Tags) -> bool {
        let mut ours = self.cluster_tags().into_iter().filter(|(.., on_load_balancers)| *on_load_balancers);
        ours.any(|(key, value, ..)| tags.get(&key).is_some_and(|found| found == value))
    }

    pub fn document(&self) -> Value {
        let allow =
            |actions: Vec<&str>, resource: Value| json!({"Effect": "Allow", "Action": actions, "Resource": resource});
        let partition = &self.partition;
        let mut statements = vec![allow([READS, EC2_READS].concat(), json!("*"))];
        for (key, value, on_groups, on_load_balancers) in self.cluster_tags() {
            let kinds = [(on_groups, HOOK_WRITES), (on_load_balancers, TARGET_WRITES)];
            let actions = kinds.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, actions)| actions).copied();
            let mut statement = allow(actions.collect(), json!("*"));
            statement["Condition"] = json!({"StringEquals": {format!("aws:ResourceTag/{key}"): value}});
            statements.push(statement);
        }
        let groups = self.auto_scaling_groups.iter();
        let groups = groups.map(|name| {
            format!("arn:{partition}:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/{}", literal(name))
        });
        let load_balancers = self.load_balancers.iter().map(|group| match group.is_classic() {
            true => format!("arn:{partition}:elasticloadbalancing:*:*:loadbalancer/{}", literal(&group.0)),
            false => literal(&group.0),
        });
        let queue = self.queue.iter().map(|name| format!("arn:{partition}:sqs:*:*:{}", literal(name)));
        let named: [(&[&str], Vec<String>); 3] = [
            (HOOK_WRITES, groups.collect()),
            (TARGET_WRITES, load_balancers.collect()),
            (QUEUE_CALLS, queue.collect()),
        ];
        let named = named.into_iter().filter(|(_, arns)| !arns.is_empty());
        statements.extend(named.map(|(actions, arns)| allow(actions.to_vec(), json!(arns))));
        statements.extend(self.queue_key.as_deref().map(|key| match key.find("alias/") {
            // A policy cannot name an alias as the resource of a cryptographic call.
            Some(start) => {
                let mut statement = allow(vec!["kms:Decrypt"], json!("*"));
                let aliases = json!({"kms:ResourceAliases": &key[start..]});
                statement["Condition"] = json!({"ForAnyValue:StringEquals": aliases});
                statement
            }
            None if key.starts_with("arn:") => allow(vec!["kms:Decrypt"], json!([literal(key)])),
            None => allow(vec!["kms:Decrypt"], json!([format!("arn:{partition}:kms:*:*:key/{}", literal(key))])),
        }));
        statements.extend(self.kept_statements.iter().cloned());
        json!({"Version": "2012-10-17", "Statement": statements})
    }

    /// Agents that have not published their settings may still read the queue that an earlier run was given.
    pub fn keep_queue_of(&mut self, earlier: &Value) {
        let is_for_queue =
            |statement: &&Value| [json!(QUEUE_CALLS), json!(["kms:Decrypt"])].contains(&statement["Action"]);
        let statements = earlier["Statement"].as_array().into_iter().flatten().filter(|_| self.queue.is_none());
        self.kept_statements = statements.filter(is_for_queue).cloned().collect();
    }

    pub fn size_problem(&self) -> Option<String> {
        (self.document().to_string().len() > LARGEST_POLICY).then(|| {
            format!(
                "the policy is over IAM's limit of {LARGEST_POLICY} characters; tag the {} Auto Scaling groups and {} load \
                 balancers that lastcall iam-policy names with kubernetes.io/cluster/{}=owned",
                self.auto_scaling_groups.len(),
                self.load_balancers.len(),
                self.cluster
            )
        })
    }
}

/// So that a name cannot act as a wildcard or a variable.
fn literal(name: &str) -> String {
    name.chars().map(|letter| if "*?$".contains(letter) { format!("${{{letter}}}") } else { letter.into() }).collect()
}
