//! `lastcall undrain`: withdraws the request, and does the agent's undoing itself if no agent does.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures::StreamExt;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::print::{self, Progress, Tone, paint, plain};
use super::{named_nodes, selected_nodes};
use crate::config::Config;
use crate::config::cli::Format;
use crate::k8s::{Access, Kubernetes};
use crate::model::notice::Cause;
use crate::model::time::{Time, millis, seconds};
use crate::model::{Condition, Instance, Node, NodeIdentity, Observation, Picture, Query, Saved, View};
use crate::model::{OnRebalance, Policy};
use crate::plan::{WaitKind, plan};

/// How long a node's own agent gets to begin, before it is taken to be gone.
const AGENT_WAIT: Duration = seconds(3);
/// How long the same call may fail before the command gives up.
const FAULT_WAIT: Duration = seconds(15);
const PARALLEL_NODES: usize = 16;

#[derive(Serialize)]
struct Ending {
    node: String,
    ok: bool,
    message: String,
}

pub async fn run(
    mut config: Config,
    access: &Access,
    names: &[String],
    limit: Duration,
    format: Format,
) -> Result<bool> {
    // With the agent gone, there is nobody to carry an evacuation through.
    (config.policy.assist, config.policy.in_place_of_agent) = (false, true);
    // Maintenance that the agent has not drained for is no reason to drain in its place.
    config.policy.maintenance_lead = Duration::ZERO;
    let kubernetes = Kubernetes::connect(access).await?;
    let nodes = match names {
        [] => selected_nodes(&kubernetes, "").await?.into_iter().filter(is_changed).collect(),
        names => named_nodes(&kubernetes, names).await?,
    };
    let undrain = async |node: &Node| {
        let mut progress = Progress::new(&node.name);
        let result = timeout(limit, undrain_one(&config, &kubernetes, node, &mut progress)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("not finished in time: {}", progress.shown())));
        Ending {
            node: node.name.clone(),
            ok: result.is_ok(),
            message: result.map_or_else(|error| format!("{error:#}"), str::to_owned),
        }
    };
    let endings: Vec<Ending> = futures::stream::iter(&nodes).map(undrain).buffered(PARALLEL_NODES).collect().await;
    let is_well = endings.iter().all(|ending| ending.ok);
    match format {
        Format::Json => print::json(&json!({"ok": is_well, "nodes": endings})),
        Format::Text if endings.is_empty() => print::line("No node is drained by lastcall."),
        Format::Text => {
            let result = |ok: bool| if ok { paint(Tone::Good, "ok") } else { paint(Tone::Bad, "failed") };
            print::table(
                ["NODE", "RESULT", "DETAIL"],
                endings.iter().map(|ending| [ending.node.clone(), result(ending.ok), plain(&ending.message)]),
            );
        }
    }
    Ok(is_well)
}

fn is_changed(node: &Node) -> bool {
    node.drain_requested
        || node.saved.as_ref().is_some_and(Saved::has_changes)
        || node.condition.as_ref().is_some_and(|condition| condition.reason != Condition::WATCHING)
}

/// Only its agent can tell that an instance has come back from a stop, so here no notice goes stale.
fn never_restarted(id: &str) -> Instance {
    Instance { id: id.to_owned(), started: Some(Time::default()), ..Instance::default() }
}

/// A reason for the drain that AWS has given, and that only AWS can take back.
fn notice_from_aws(policy: &Policy, node: &Node) -> Option<Cause> {
    let (saved, query, now) = (node.saved.as_ref()?, Query::node(&node.name), Time::now());
    let instance = never_restarted(node.instance_id().unwrap_or(&saved.instance));
    let blank = Saved::new(&instance.id);
    let mut picture = Picture::new(instance, NodeIdentity::Named(node.name.clone()), now, 0.0);
    picture.views.insert(query.clone(), View::default());
    let unrequested = Node { drain_requested: false, ..node.clone() };
    picture.observe(Observation::Listed(query, [(node.uid.clone(), unrequested.into())].into()), &blank, now, 0.0);
    // The agent's settings are not known here, so advice and maintenance count if it has acted on them.
    let acted_on = |cause: Cause| saved.drain.as_ref().map(|drain| drain.causes.contains(&cause));
    let policy = Policy {
        on_rebalance: if acted_on(Cause::Rebalance).unwrap_or(saved.cordoned) {
            OnRebalance::Drain
        } else {
            OnRebalance::Ignore
        },
        maintenance_lead: if acted_on(Cause::Maintenance) == Some(true) { Duration::MAX } else { Duration::ZERO },
        max_rebalancing: None,
        ..policy.clone()
    };
    plan(&policy, &picture, &blank, now).saved.drain?.causes.first().copied()
}

async fn undrain_one(
    config: &Config,
    kubernetes: &Kubernetes,
    node: &Node,
    progress: &mut Progress<'_>,
) -> Result<&'static str> {
    if !is_changed(node) {
        return Ok("nothing to undo");
    }
    if node.drain_requested {
        kubernetes.request_drain(&node.name, false, Some(None)).await?;
    }
    if let Some(cause) = notice_from_aws(&config.policy, node) {
        bail!("its {} notice is still in force, and cannot be withdrawn", cause.name());
    }
    if let Some(taint) = node.autoscaler_taint {
        bail!("an autoscaler is removing it (taint {taint})");
    }

    let began = Instant::now();
    loop {
        let Some(now) = kubernetes.node(&node.name).await? else { return Ok("the Node no longer exists") };
        if !is_changed(&now) {
            return Ok(if now.cordoned { "undone, but someone else's cordon stays" } else { "back in service" });
        }
        if now
            .saved
            .as_ref()
            .and_then(|saved| saved.drain.as_ref())
            .is_some_and(|drain| drain.causes.contains(&Cause::OtherDrainer))
            && now.cordoned
        {
            bail!("another drainer has cordoned it; kubectl uncordon ends that");
        }
        if (&now.saved, &now.condition) == (&node.saved, &node.condition) && began.elapsed() > AGENT_WAIT {
            return undo_in_place_of_agent(config, kubernetes, &now, progress)
                .await
                .map(|()| "back in service, without its agent");
        }
        now.condition
            .into_iter()
            .filter(|shown| shown.reason == Condition::RETURNING)
            .for_each(|shown| progress.show(shown.message));
        sleep((began.elapsed() / 30).clamp(millis(100), seconds(2))).await;
    }
}

async fn undo_in_place_of_agent(
    config: &Config,
    kubernetes: &Kubernetes,
    node: &Node,
    progress: &mut Progress<'_>,
) -> Result<()> {
    let Some(id) = node.instance_id().or(node.saved.as_ref().map(|saved| saved.instance.as_str())) else {
        bail!("its instance is not known")
    };
    let services = super::services(config, kubernetes.clone(), node.region.clone()).await;
    let mut engine = super::engine(services, never_restarted(id), &node.name, false);
    let mut last_sound = Instant::now();
    loop {
        engine.step().await;
        engine.books.plan.waits.first().into_iter().for_each(|wait| progress.show(wait.to_string()));
        let is_quiet = engine.books.plan.waits.is_empty() && !engine.books.has_call_in_flight();
        if is_quiet
            && engine.books.plan.ready
            && !kubernetes.node(&node.name).await?.is_some_and(|now| is_changed(&now))
        {
            return Ok(());
        }
        let fault = engine.books.plan.waits.iter().find(|wait| wait.kind == WaitKind::Fault).map(ToString::to_string);
        match fault.or_else(|| engine.books.picture.calls.values().find_map(|call| call.error.clone())) {
            Some(fault) if last_sound.elapsed() > FAULT_WAIT => bail!("not all is undone: {fault}"),
            Some(_) => {}
            None => last_sound = Instant::now(),
        }
    }
}
