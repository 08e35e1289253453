//! Carries out one action. It makes one attempt and no choices.

use anyhow::{Context, Result, bail};

use crate::model::{Action, ConsulCall, Instance, Outcome};
use crate::services::Services;

pub async fn execute(
    services: &Services,
    action: &Action,
    instance: &Instance,
    node: Option<&str>,
) -> Result<Outcome, String> {
    let result = attempt(services, action, instance, node).await.map_err(|error| format!("{error:#}"));
    services.reporter.called(action, &result);
    result
}

/// Each call is boxed, or every task would be as large as the SDK's largest future.
async fn attempt(services: &Services, action: &Action, instance: &Instance, node: Option<&str>) -> Result<Outcome> {
    let (kubernetes, aws) = (&services.kubernetes, &services.aws);
    let consul = || services.consul.as_deref().context("Consul is not in use");
    Ok(match action {
        Action::FindNode => Outcome::Node(Box::pin(kubernetes.find_node(instance)).await?.map(Box::new)),
        Action::ReadNode(name) => Outcome::Node(Box::pin(kubernetes.node(name)).await?.map(Box::new)),
        Action::CountPods(node) => Outcome::Pods(Box::pin(kubernetes.pods_on(node)).await?),
        Action::ReadClaim { namespace, name } => {
            Box::pin(kubernetes.claim(namespace, name)).await?.map_or(Outcome::Gone, Outcome::Claim)
        }
        Action::ListNodes(keys) => Outcome::NodeGroups(keys.clone(), Box::pin(kubernetes.node_groups(keys)).await?),
        Action::ListQuotas(namespace) => Outcome::Quotas(Box::pin(kubernetes.quotas(namespace)).await?),
        Action::ProbeGate => match Box::pin(kubernetes.probe_gate(kubernetes.namespace())).await? {
            true => Outcome::Done,
            false => Outcome::Gone,
        },
        Action::ReadAdvicePlaces => Outcome::AdvicePlaces(Box::pin(kubernetes.advice_places()).await?),
        Action::ClaimAdvicePlace(claim) => Box::pin(kubernetes.claim_advice_place(&instance.id, claim)).await?,
        Action::UpdateNode(change) => Box::pin(kubernetes.update_node(change)).await?,
        Action::SetCondition { node, condition, flips } => {
            Box::pin(kubernetes.set_condition(node, condition, *flips)).await?
        }
        Action::ChangePod(pod, change) => Box::pin(kubernetes.change_pod(pod, change)).await?,
        Action::ReadMetadata(topic) => {
            Outcome::Notices(Box::pin(services.imds.as_ref().context("not on the instance")?.notices(*topic)).await?)
        }
        Action::ReadInstanceState => Outcome::InstanceState(Box::pin(aws.instance_state(&instance.id)).await?),
        Action::ReadRetention(group) => Outcome::Retains(Box::pin(aws.group_facts(group, false)).await?.retains),
        Action::ReadMembership => Outcome::Membership(Box::pin(aws.membership(&instance.id)).await?),
        Action::ReadHooks(group) => Outcome::Hooks(Box::pin(aws.termination_hooks(group)).await?),
        Action::ReadAttached(group) => Outcome::Attached(Box::pin(aws.attached(group)).await?),
        Action::Heartbeat(hook) => Box::pin(aws.heartbeat(hook, &instance.id)).await?,
        Action::Complete(hook) => Box::pin(aws.complete(hook, &instance.id, "CONTINUE")).await?,
        Action::Abandon(hook) => Box::pin(aws.complete(hook, &instance.id, "ABANDON")).await?,
        Action::ReadGroup(_) | Action::ReadDelay(_) | Action::ReadTargets(_) | Action::Deregister(..) => {
            bail!("the fleet makes this call")
        }
        Action::Register(group, targets) => Box::pin(aws.register(group, targets)).await.map(|()| Outcome::Done)?,
        Action::Consul(ConsulCall::Read { node, checks }) => {
            Outcome::Consul(Box::pin(consul()?.listing(node, *checks)).await?)
        }
        Action::Consul(ConsulCall::Write(changes)) => Box::pin(consul()?.change(changes)).await?,
        Action::ReadPassing(services) => Outcome::Passing(Box::pin(consul()?.passing(services)).await?),
        Action::RecordHistory(past) => Box::pin(kubernetes.record_history(past)).await.map(|()| Outcome::Done)?,
        Action::Report(event) => {
            Box::pin(services.reporter.report(kubernetes, &instance.id, node, event)).await;
            Outcome::Done
        }
    })
}
