//! `lastcall run`: wires the sources of notices to the engine, and stops when told to.

pub mod bookkeeping;
mod consul_sweep;
pub mod engine;
mod execute;
mod launch_hooks;
pub mod load_balancers;
mod probes;
mod recheck;
mod relay;
mod start_up;
mod systemd;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::engine::Engine;
use self::launch_hooks::LaunchHooks;
use self::load_balancers::LoadBalancers;
use self::relay::RunningRelay;
use self::start_up::StartUp;
use crate::aws::imds::Imds;
use crate::check;
use crate::config::Config;
use crate::k8s::{Access, Kubernetes};
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, backoff, seconds, spell};
use crate::model::{Instance, NodeIdentity, Observation};
use crate::plan::Plan;
use crate::plan::estimate;
use crate::report::{Metrics, Reporter};
use crate::services::{Services, candidates};

/// With a queue and a Node name, IMDS gets this many tries before the Node is believed instead.
const IMDS_TRIES: u32 = 6;

pub async fn run(mut config: Config, access: &Access) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot handle signals")?;
    let listener = TcpListener::bind(config.listen)
        .await
        .with_context(|| format!("cannot listen on {} (--listen)", config.listen))?;
    let kubernetes = Kubernetes::connect(access).await?;
    let imds = Imds::new(&config.imds_endpoint)?;
    let metrics = Arc::new(Metrics::default());
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, listen = %listener.local_addr()?, kubernetes = kubernetes.address(), imds = config.imds_endpoint, dry_run = config.dry_run, "starting");

    // A dry run cannot take a place among the nodes that drain on advice, and shows what it would do with one.
    config.policy.max_rebalancing.take_if(|_| config.dry_run);
    let webhook = config.webhook.take();
    let work = async {
        let (instance, region) = tokio::select! {
            identity = identify(&imds, &kubernetes, &config) => identity,
            _ = signals.next() => return Ok(()),
        };
        tracing::info!(instance = instance.id, region, "identified the instance");
        let reporter = Reporter::new(metrics.clone(), webhook, config.cluster_name.clone(), instance.vpc.clone());
        let services = Services::connect(&config, kubernetes, Some(imds.clone()), region, reporter).await;
        let node = config.node_name.clone().map_or(NodeIdentity::Unknown, NodeIdentity::Named);
        let load_balancers = LoadBalancers::start(services.clone(), &instance, !config.dry_run);
        let mut engine = Engine::new(services.clone(), &load_balancers, instance.clone(), node, config.dry_run);
        let observer = engine.observer();
        let relay = start_relay(&config, &services, &load_balancers, &engine);
        let start_up = StartUp::new(services.clone(), instance.clone(), &config);
        let launch_hooks = (!config.dry_run).then(|| LaunchHooks::new(services.clone(), start_up.pause));
        let _start_up = JoinSet::from_iter([start_up.run(load_balancers)]);
        let imds_failed = || metrics.failed("poll_imds");
        tokio::select! {
            () = steer(&mut engine, relay, launch_hooks, &config, &metrics, &mut signals) => Ok(()),
            error = imds.poll(&instance.id, &observer, &imds_failed) => Err(error),
        }
    };
    tokio::select! {
        ended = work => ended.inspect(|()| tracing::info!("stopped")),
        served = probes::serve(listener, metrics.clone()) => Err(anyhow!("the HTTP server has ended: {served:?}")),
        never = systemd::supervise() => match never {},
    }
}

async fn identify(imds: &Imds, kubernetes: &Kubernetes, config: &Config) -> (Instance, Option<String>) {
    let mut failures: u32 = 0;
    loop {
        let error = match imds.identify().await {
            Ok(identity) => return identity,
            Err(error) => error,
        };
        failures = failures.saturating_add(1);
        if failures.is_power_of_two() {
            tracing::warn!(error = format!("{error:#}"), hint = check::HOP_LIMIT_HINT, "cannot read IMDS");
        }
        if let (true, Some(name), Some(_)) = (failures >= IMDS_TRIES, &config.node_name, &config.policy.queue_url)
            && let Ok(Some(node)) = kubernetes.node(name).await
            && let Some(instance) = node.as_instance()
        {
            let vpc = candidates(kubernetes).await.scope.vpc;
            return (Instance { vpc, ..instance }, node.region);
        }
        sleep(backoff(failures, seconds(2), fastrand::f64())).await;
    }
}

fn start_relay(
    config: &Config,
    services: &Arc<Services>,
    load_balancers: &LoadBalancers,
    engine: &Engine,
) -> Option<RunningRelay> {
    let url = config.policy.queue_url.clone()?;
    if config.dry_run {
        tracing::warn!("a dry run does not read the queue, because receiving a message hides it from the real agents");
        return None;
    }
    Some(RunningRelay::start(services.clone(), load_balancers.clone(), url, engine))
}

/// Runs the engine until a signal, or until the end of the drain that the host's shutdown starts.
async fn steer(
    engine: &mut Engine,
    mut relay: Option<RunningRelay>,
    mut launch_hooks: Option<LaunchHooks>,
    config: &Config,
    metrics: &Metrics,
    signals: &mut Signals,
) {
    let (mut exit_by, mut rehearsed): (Option<Time>, _) = (None, None);
    loop {
        tokio::select! {
            () = engine.step() => metrics.show(&engine.books.plan),
            signal = signals.next() => {
                let is_shutdown = exit_by.is_none() && signal == Some(SIGTERM) && config.under_systemd && !config.dry_run;
                if !is_shutdown || !systemd::is_shutting_down().await {
                    return;
                }
                let deadline = Time::now() + config.shutdown_timeout;
                let _ = engine.observer().send(Observation::Heard(Notice::new(Cause::Stopping, Source::Host, Time::now()).due(deadline)));
                exit_by = Some(deadline);
                engine.step().await;
            }
        }
        relay.iter_mut().for_each(|relay| relay.follow(engine));
        launch_hooks.iter_mut().for_each(|hooks| hooks.follow(engine));
        let is_reported = engine.books.plan.may_terminate && !engine.books.has_call_in_flight();
        if exit_by.is_some_and(|deadline| is_reported || Time::now() > deadline) {
            return;
        }
        let drain = engine.books.plan.saved.drain.as_ref().map(|drain| (drain.started, drain.causes.clone()));
        if config.dry_run && drain != rehearsed && engine.books.is_settled() {
            rehearse(config, &engine.books.plan);
            rehearsed = drain;
        }
    }
}

fn rehearse(config: &Config, plan: &Plan) {
    let Some(drain) = &plan.saved.drain else { return tracing::info!("dry run: would undo the drain") };
    let estimate = estimate(&config.policy, &plan.saved, &plan.forecasts, Time::now());
    let (deadline, expected) = (drain.deadline.map(tracing::field::display), estimate.total.map(spell));
    tracing::info!(causes = %serde_json::json!(drain.causes), deadline, expected, "dry run: would drain");
    for forecast in &plan.forecasts {
        tracing::info!(pod = %forecast.pod, fate = ?forecast.method, why = forecast.why, "dry run: a pod");
    }
    for deregistration in &plan.saved.deregistrations {
        let (group, port) = (deregistration.group.name(), deregistration.target.port);
        tracing::info!(group, port, delay_seconds = deregistration.delay_seconds, "dry run: would deregister");
    }
    for what in &estimate.cut_short {
        tracing::warn!(what, "dry run: cut short by the deadline");
    }
}
