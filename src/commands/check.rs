//! `lastcall check`.

use anyhow::Result;
use serde_json::json;

use super::print;
use crate::aws::imds::Imds;
use crate::check::cluster::check_cluster;
use crate::check::rights::check_rights;
use crate::check::{
    Finding, HOP_LIMIT_HINT, Level, check_clocks, check_cloud, check_confinement, check_consul, check_gate, check_pause,
};
use crate::config::Config;
use crate::config::cli::Format;
use crate::k8s::{Access, Kubernetes};
use crate::model::{Instance, Node, counted};

pub async fn run(config: Config, access: &Access, remote: bool, format: Format) -> Result<bool> {
    let findings = gather(&config, access, remote).await?;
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

async fn gather(config: &Config, access: &Access, remote: bool) -> Result<Vec<Finding>> {
    let kubernetes = super::connect_to_agents(access, false).await?;
    let imds = Imds::new(&config.imds_endpoint)?;
    let identity = if remote { None } else { Some(imds.identify().await) };
    let mut findings = vec![match &identity {
        None => Finding::skipped("IMDS", "not on the node"),
        Some(Ok((instance, _))) => Finding::ok("IMDS", format!("this is instance {}", instance.id)),
        Some(Err(error)) => {
            Finding::failed("IMDS", format!("{error:#}"), format!("{HOP_LIMIT_HINT}. Off the node, use --remote"))
        }
    }];
    let identity = identity.and_then(Result::ok);

    let known = identity.as_ref().map(|(instance, _)| instance);
    let ((finding, node), rights, gate, pause, neighbours, candidates) = tokio::join!(
        check_node(&kubernetes, config, known),
        check_rights(&kubernetes),
        check_gate(&kubernetes),
        check_pause(&kubernetes),
        check_cluster(&kubernetes),
        crate::services::candidates(&kubernetes)
    );
    findings.push(finding);
    findings.extend(rights);
    findings.extend([gate, pause, check_clocks()]);
    if let Some(node) = node.as_ref().filter(|_| !remote) {
        findings.push(check_confinement(&kubernetes, &node.name).await);
    }

    findings.push(check_consul(config.consul.as_deref(), node.as_ref().map(|node| node.name.as_str())).await);

    let vpc = candidates.scope.vpc.clone();
    match identity.or_else(|| node.and_then(|node| Some((Instance { vpc, ..node.as_instance()? }, node.region)))) {
        Some((instance, region)) => {
            let services = super::services(config, kubernetes, region).await;
            findings.extend(check_cloud(&services, &instance, &candidates).await);
        }
        None => findings.push(Finding::skipped("AWS", "the instance is not known")),
    }
    findings.extend(neighbours.findings);
    Ok(findings)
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
