//! `lastcall check`.

mod whole_cluster;

use anyhow::Result;
use serde_json::json;

use self::whole_cluster::{Cluster, check_apps};
use super::print;
use crate::aws::imds::Imds;
use crate::check::cluster::check_cluster;
use crate::check::rights::check_rights;
use crate::check::{
    Finding, HOP_LIMIT_HINT, Level, check_clocks, check_cloud, check_confinement, check_consul, check_gate, check_pause,
};
use crate::config::Config;
use crate::config::cli::{Format, Settings};
use crate::k8s::{Access, Kubernetes};
use crate::model::{Instance, Node, counted};

pub async fn run(config: Config, settings: &Settings, access: &Access, remote: bool, format: Format) -> Result<bool> {
    let findings = gather(&config, settings, access, remote).await?;
    let count = |level: Level| findings.iter().filter(|finding| finding.level == level).count();
    let is_well = count(Level::Failed) == 0;
    if format == Format::Json {
        print::json(&json!({"ok": is_well, "findings": findings}));
    } else {
        print::findings(&findings);
        print::line(format!("\n{} failed, {}", count(Level::Failed), counted(count(Level::Warning), "warning")));
    }
    Ok(is_well)
}

/// On a node, or for one that is named, it also tries the caller's rights as if they were that node's agent's.
async fn gather(config: &Config, settings: &Settings, access: &Access, remote: bool) -> Result<Vec<Finding>> {
    let kubernetes = super::connect_to_agents(access, false).await?;
    let imds = Imds::new(&config.imds_endpoint)?;
    let identity = async { if remote { None } else { Some(imds.identify().await) } };
    let identified = async {
        let identity = identity.await;
        let region = identity.iter().flatten().find_map(|(_, region)| region.clone());
        (identity, Cluster::read(&kubernetes, settings, region).await)
    };
    let ((identity, cluster), gate, pause, neighbours, apps) = tokio::join!(
        identified,
        check_gate(&kubernetes),
        check_pause(&kubernetes),
        check_cluster(&kubernetes),
        check_apps(&kubernetes)
    );
    let is_on_node = identity
        .iter()
        .flatten()
        .any(|(instance, _)| !cluster.as_ref().is_ok_and(|cluster| cluster.is_outsider(&instance.id)));
    let has_node = is_on_node || config.node_name.is_some();
    let mut findings = match has_node {
        true => check_one_node(config, &kubernetes, identity).await,
        false => vec![Finding::skipped(
            "Node",
            "this machine is not one of the cluster's nodes, or its IMDS does not answer",
        )],
    };
    match cluster {
        Ok(cluster) => {
            findings.extend(cluster.check_agents(&kubernetes, !has_node).await);
            let new: Vec<Finding> =
                cluster.check_hooks(!has_node).into_iter().filter(|finding| !findings.contains(finding)).collect();
            findings.extend(new);
        }
        Err(error) if has_node => findings.push(Finding::skipped("Agents", format!("{error:#}"))),
        Err(error) => {
            let fix = format!("check the credentials, and the way to {}", kubernetes.address());
            findings.push(Finding::failed("Kubernetes", format!("{error:#}"), fix));
        }
    }
    findings.extend([gate, pause].into_iter().chain(neighbours.findings).chain(apps));
    Ok(findings)
}

/// `identity` is `None` off the node.
async fn check_one_node(
    config: &Config,
    kubernetes: &Kubernetes,
    identity: Option<Result<(Instance, Option<String>)>>,
) -> Vec<Finding> {
    let is_on_node = identity.is_some();
    let mut findings = vec![match &identity {
        None => Finding::skipped("IMDS", "not on the node"),
        Some(Ok((instance, _))) => Finding::ok("IMDS", format!("this is instance {}", instance.id)),
        Some(Err(error)) => {
            Finding::failed("IMDS", format!("{error:#}"), format!("{HOP_LIMIT_HINT}. Off the node, use --remote"))
        }
    }];
    let identity = identity.and_then(Result::ok);
    let ((finding, node), rights, candidates) = tokio::join!(
        check_node(kubernetes, config, identity.as_ref().map(|(instance, _)| instance)),
        check_rights(kubernetes),
        crate::services::candidates(kubernetes)
    );
    findings.extend([finding].into_iter().chain(rights).chain([check_clocks()]));
    if let Some(node) = node.as_ref().filter(|_| is_on_node) {
        findings.push(check_confinement(kubernetes, &node.name).await);
    }
    findings.push(check_consul(config.consul.as_deref(), node.as_ref().map(|node| node.name.as_str())).await);

    let vpc = candidates.scope.vpc.clone();
    match identity.or_else(|| node.and_then(|node| Some((Instance { vpc, ..node.as_instance()? }, node.region)))) {
        Some((instance, region)) => {
            let services = super::services(config, kubernetes.clone(), region).await;
            findings.extend(check_cloud(&services, &instance, &candidates).await);
        }
        None => findings.push(Finding::skipped("AWS", "the instance is not known")),
    }
    findings
}

async fn check_node(kubernetes: &Kubernetes, config: &Config, instance: Option<&Instance>) -> (Finding, Option<Node>) {
    let found = match (&config.node_name, instance) {
        (Some(name), _) => kubernetes.node(name).await,
        (None, Some(instance)) => kubernetes.find_node(instance).await,
        (None, None) => return (Finding::skipped("Node", "neither IMDS nor --node-name says which it is"), None),
    };
    let finding = match (&found, instance) {
        (Err(failure), _) => Finding::failed("Node", failure, "fix the access to Kubernetes"),
        (Ok(None), _) => {
            let wanted = config
                .node_name
                .clone()
                .or(instance.map(|instance| format!("for {}", instance.id)))
                .unwrap_or_default();
            Finding::failed(
                "Node",
                format!("there is no Node {wanted}"),
                "check --node-name, and that the kubelet has joined this cluster",
            )
        }
        (Ok(Some(Node { name, instance: Some(other), .. })), Some(instance)) if *other != instance.id => {
            Finding::failed(
                "Node",
                format!("{name} belongs to instance {other}"),
                "correct --node-name, or delete the Node if its instance is gone",
            )
        }
        (Ok(Some(node)), _) if node.instance.is_none() => Finding::warning(
            "Node",
            format!("{} has no provider id, so it is taken on trust", node.name),
            "set the kubelet's --provider-id",
        ),
        (Ok(Some(node)), _) => Finding::ok("Node", &node.name),
    };
    (finding, found.ok().flatten())
}
