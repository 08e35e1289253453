//! `lastcall iam-policy`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tokio::time::sleep;

use super::print;
use crate::aws::{Aws, retry_throttled};
use crate::config::Config;
use crate::fleet::load_balancers::{Scope, pass_time};
use crate::inventory::Nodes;
use crate::k8s::{Access, Kubernetes};
use crate::model::coverage::ClusterGroup;
use crate::model::iam::IamPolicy;
use crate::model::time::spell;
use crate::model::{Mistake, Policy, TargetGroup, counted};
use crate::services::candidates;

/// AWS lets this many reads through at once, before its steady rate applies.
const BURST: usize = 20;

pub async fn run(config: Config, access: &Access, cluster: &str, partition: Option<String>) -> Result<bool> {
    let cluster = cluster_name(cluster)?;
    let kubernetes = super::connect_to_agents(access, false).await?;
    let nodes = Nodes::read(&kubernetes).await?;
    ensure!(nodes.all.iter().any(|node| node.instance.is_some()), "no Node names an EC2 instance in its provider id");
    let aws = Aws::connect_in(nodes.region()).await;
    let partition = partition.as_deref().unwrap_or(aws.partition()).to_ascii_lowercase();
    let groups = nodes.with_groups(&aws).await?.of_cluster(&[cluster.clone()].into(), &nodes.placement);
    let mut iam = IamPolicy { cluster, partition, ..IamPolicy::default() };
    fit(&mut iam, &kubernetes, &aws, &config.policy, &nodes, &groups).await?;
    print::json(&iam.document());
    Ok(iam.size_problem().inspect(|problem| print::progress(problem)).is_none())
}

/// It goes into names, commands and the policy's conditions.
pub fn cluster_name(text: &str) -> Result<String, Mistake> {
    let name = text.trim();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    match is_plain && name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        true => Ok(name.to_owned()),
        false => Err(Mistake(format!("--cluster: \"{}\" is not a cluster's name", name.escape_debug()))),
    }
}

/// Adds the queue, and whatever of the cluster's no tag covers.
pub async fn fit(
    iam: &mut IamPolicy,
    kubernetes: &Kubernetes,
    aws: &Aws,
    policy: &Policy,
    nodes: &Nodes,
    groups: &[ClusterGroup],
) -> Result<()> {
    if let Some(url) = &policy.queue_url {
        iam.queue = url.rsplit('/').next().map(str::to_owned);
        iam.queue_key = retry_throttled(|| aws.queue_key(url)).await?;
    }
    let untagged = groups.iter().map(|group| &group.facts).filter(|facts| !facts.clusters().contains(&*iam.cluster));
    iam.auto_scaling_groups = untagged.map(|facts| facts.name.clone()).collect();

    let scope = Scope { vpc: candidates(kubernetes).await.scope.vpc, named: policy.target_groups.clone() };
    let instances = nodes.all.iter().flat_map(|node| &node.instance);
    let members = instances.flat_map(|instance| instance.addresses.iter().chain([&instance.id])).collect();
    let mut ours = groups_holding(aws, &scope, &members).await?;
    ours.extend(kubernetes.bound_groups().await?);
    ours.extend(groups.iter().filter(|group| group.no_agent.is_none()).flat_map(|group| group.facts.attached.clone()));
    for (index, group) in ours.into_iter().enumerate() {
        if paced(index, retry_throttled(|| aws.tags(&group)))
            .await?
            .is_some_and(|tags| !iam.covers_load_balancer(&tags))
        {
            iam.load_balancers.insert(group);
        }
    }
    Ok(())
}

async fn paced<T>(index: usize, read: impl Future<Output = T>) -> T {
    tokio::join!(read, sleep(pass_time(usize::from(index >= BURST)))).0
}

async fn groups_holding(aws: &Aws, scope: &Scope, members: &BTreeSet<&String>) -> Result<BTreeSet<TargetGroup>> {
    let list = |is_classic: bool| retry_throttled(move || aws.list_groups(is_classic));
    let mut listed = [list(false).await?.0, list(true).await?.0].concat();
    listed.retain(|listed| scope.covers(listed));
    if listed.len() > BURST {
        let (count, time) = (counted(listed.len(), "load balancer"), spell(pass_time(listed.len())));
        print::progress(format!("searching {count}, in about {time}..."));
    }
    let mut holding = BTreeSet::new();
    for (index, listed) in listed.into_iter().enumerate() {
        let targets = paced(index, retry_throttled(|| aws.members(&listed.group))).await?;
        holding.extend(targets.iter().any(|target| members.contains(&target.target.id)).then_some(listed.group));
    }
    Ok(holding)
}
