//! `lastcall iam-policy`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::print;
use crate::aws::Aws;
use crate::config::Config;
use crate::fleet::load_balancers::{Scope, pass_time};
use crate::k8s::Access;
use crate::model::Mistake;
use crate::model::iam::{IamPolicy, LARGEST_POLICY};
use crate::model::time::spell;
use crate::model::{TargetGroup, counted};
use crate::services::candidates;

pub async fn run(config: Config, access: &Access, cluster: &str, partition: Option<String>) -> Result<bool> {
    let cluster = cluster.trim().to_owned();
    if cluster.is_empty() || !cluster.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        return Err(Mistake(format!("--cluster: \"{}\" is not a cluster's name", cluster.escape_debug())).into());
    }
    let kubernetes = super::connect_to_agents(access, false).await?;
    let nodes = kubernetes.nodes("", |node| Some((node.as_instance()?, node.region))).await?;
    ensure!(!nodes.is_empty(), "no Node names an EC2 instance in its provider id");
    let aws = Aws::connect(nodes.iter().find_map(|(_, region)| region.clone())).await;
    let queue = config.policy.queue_url.as_ref().and_then(|url| url.rsplit('/').next()).map(str::to_owned);
    let partition = partition.as_deref().unwrap_or(aws.partition()).to_ascii_lowercase();
    let mut policy = IamPolicy { cluster, partition, queue, ..IamPolicy::default() };

    let instances: Vec<String> = nodes.iter().map(|(instance, _)| instance.id.clone()).collect();
    for group in aws.groups_of(&instances).await? {
        if !aws.group_facts(&group, false).await?.clusters.contains(&policy.cluster) {
            policy.auto_scaling_groups.insert(group);
        }
    }
    let scope = Scope { vpc: candidates(&kubernetes).await.scope.vpc, named: config.policy.target_groups };
    let members = nodes.into_iter().flat_map(|(instance, _)| instance.addresses).chain(instances).collect();
    let mut ours = groups_holding(&aws, &scope, &members).await?;
    ours.extend(kubernetes.bound_groups().await?);
    for group in ours {
        sleep(pass_time(1)).await;
        if aws.tags(&group).await?.is_some_and(|tags| !policy.covers_load_balancer(&tags)) {
            policy.load_balancers.insert(group);
        }
    }

    let document = policy.document();
    print::json(&document);
    let fits = document.to_string().len() <= LARGEST_POLICY;
    if !fits {
        print::progress(format!(
            "this is over IAM's limit of {LARGEST_POLICY} characters; tag the groups that it names with \
             kubernetes.io/cluster/{}=owned, or split it",
            policy.cluster
        ));
    }
    Ok(fits)
}

async fn groups_holding(aws: &Aws, scope: &Scope, members: &BTreeSet<String>) -> Result<BTreeSet<TargetGroup>> {
    let mut listed = [aws.list_groups(false).await?.0, aws.list_groups(true).await?.0].concat();
    listed.retain(|listed| scope.covers(listed));
    print::progress(format!(
        "searching {}, in about {}...",
        counted(listed.len(), "load balancer"),
        spell(pass_time(listed.len()))
    ));
    let mut holding = BTreeSet::new();
    for listed in listed {
        let (targets, ()) = tokio::join!(aws.members(&listed.group), sleep(pass_time(1)));
        holding.extend(targets?.iter().any(|target| members.contains(&target.target.id)).then_some(listed.group));
    }
    Ok(holding)
}
