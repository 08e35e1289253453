//! `lastcall plan`: the agent's own planner, with its reads carried out and its writes left undone.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::named_node;
use super::print::{self, Tone, paint, plain};
use crate::agent::engine::Engine;
use crate::check::apps::ENDPOINT_HOLD_FIX;
use crate::check::cluster::{Neighbours, check_cluster, unbudgeted};
use crate::check::{Finding, Level};
use crate::config::cli::{Format, Scenario, Settings};
use crate::fleet::load_balancers::protocol::Publication;
use crate::k8s::Access;
use crate::model::Mistake;
use crate::model::Policy;
use crate::model::names::SHARED;
use crate::model::notice::{Cause, Notice, Source};
use crate::model::time::{Time, seconds, spell};
use crate::model::{Deregistration, Instance, Observation, TargetState, counted};
use crate::plan::{Estimate, estimate, time_to_leave};
use crate::plan::{Method, Plan, PodForecast, WaitKind};

pub async fn run(settings: &Settings, access: &Access, node: &str, scenario: Scenario, format: Format) -> Result<bool> {
    let kubernetes = super::connect_to_agents(access, false).await?;
    let (node, shared) = tokio::join!(named_node(&kubernetes, node), kubernetes.config_map(SHARED));
    let (node, entries) = (node?, shared.unwrap_or_default().entries);
    let (config, agents_flags) = super::config_from(&entries, &node.pool, settings)?;
    let candidates = Publication::read(&entries).candidates;
    let instance = node
        .as_instance()
        .ok_or_else(|| Mistake(format!("Node {} names no EC2 instance in its provider id", node.name)))?;
    let services = super::services(&config, kubernetes.clone(), node.region).await;
    let mut engine = super::engine(services, Instance { vpc: candidates.scope.vpc, ..instance }, &node.name, true);

    let now = Time::now();
    let notice = match scenario {
        Scenario::Requested => Notice::new(Cause::Requested, Source::Host, now),
        Scenario::Spot => {
            Notice::new(Cause::Spot, Source::Host, now).due(now + crate::model::notice::INTERRUPTION_WARNING)
        }
    };
    let _ = engine.observer().send(Observation::Heard(notice));
    let (neighbours, ()) = tokio::join!(check_cluster(&kubernetes), settle(&mut engine));

    let mut plan = engine.books.plan;
    plan.forecasts.sort_by(|one, other| (one.method, &one.pod).cmp(&(other.method, &other.pod)));
    let outlook = Outlook {
        estimate: estimate(&config.policy, &plan.saved, &plan.forecasts, now),
        risks: risks(&plan, neighbours),
        plan,
        policy: config.policy,
        agents_flags,
    };
    match format {
        Format::Json => print::json(&outlook.to_json(&node.name)),
        Format::Text => outlook.print(),
    }
    match outlook.faults().next() {
        Some(_) => Err(anyhow::anyhow!("the plan is incomplete: {}", outlook.faults().collect::<Vec<_>>().join("; "))),
        None => Ok(outlook.plan.forecasts.iter().all(|forecast| forecast.method != Method::Blocked)),
    }
}

pub(super) async fn settle(engine: &mut Engine) {
    engine.books.picture.is_one_look = true;
    let mut next_word = Time::now() + seconds(2);
    loop {
        engine.step().await;
        if engine.books.is_settled() {
            return;
        }
        if let Some(unread) = engine
            .books
            .picture
            .discovery
            .as_ref()
            .and_then(|(_, findings)| findings.unread)
            .filter(|_| Time::now() > next_word)
        {
            print::progress(format!("searching {}...", counted(unread, "more load balancer")));
            next_word = Time::now() + seconds(10);
        }
    }
}

/// What would still drop requests on this node.
fn risks(plan: &Plan, neighbours: Neighbours) -> Vec<Finding> {
    let mut risks: Vec<Finding> =
        neighbours.findings.into_iter().filter(|finding| finding.level >= Level::Warning).collect();
    let bare: Vec<String> = plan
        .forecasts
        .iter()
        .filter(|forecast| forecast.method == Method::Evacuate && !forecast.has_budget)
        .map(|forecast| forecast.pod.to_string())
        .collect();
    if let (Some(drainer), Some(first)) = (neighbours.drainer, bare.first()) {
        risks.push(unbudgeted(
            drainer,
            &format!("on this node, that is {}, such as {first}", counted(bare.len(), "pod")),
        ));
    }
    let racing: Vec<&PodForecast> = plan.forecasts.iter().filter(|forecast| forecast.races_proxies).collect();
    if let Some(first) = racing.first() {
        let message = format!(
            "{} behind a Service may get a request just after SIGTERM, such as {}",
            counted(racing.len(), "pod"),
            first.pod
        );
        risks.push(Finding::warning("Pods", message, ENDPOINT_HOLD_FIX));
    }
    risks
}

struct Outlook {
    policy: Policy,
    agents_flags: Map<String, Value>,
    plan: Plan,
    estimate: Estimate,
    risks: Vec<Finding>,
}

impl Outlook {
    fn faults(&self) -> impl Iterator<Item = &str> {
        let of_node = self.plan.waits.iter().filter(|wait| wait.kind == WaitKind::Fault).map(|wait| &*wait.why);
        of_node.chain(self.plan.consul_trouble.as_deref()).chain(
            self.plan
                .forecasts
                .iter()
                .filter(|forecast| forecast.method == Method::Unknown)
                .map(|forecast| forecast.why.as_str())
                .take(1),
        )
    }

    fn to_json(&self, node: &str) -> Value {
        let pod = |forecast: &PodForecast| json!({"namespace": forecast.pod.namespace, "name": forecast.pod.name, "fate": forecast.method, "why": forecast.why, "last_moment": forecast.last_moment});
        let balancer = |deregistration: &Deregistration| {
            json!({
                "name": deregistration.group.name(),
                "kind": kind(deregistration),
                "port": deregistration.target.port,
                "delay_seconds": deregistration.delay_seconds,
                "wait_seconds": time_to_leave(&self.policy, deregistration).as_secs(),
            })
        };
        json!({
            "node": node,
            "expected_seconds": self.estimate.total.map(|total| total.as_secs()),
            "pods": self.plan.forecasts.iter().map(pod).collect::<Vec<_>>(),
            "balancers": self.plan.saved.deregistrations.iter().map(balancer).collect::<Vec<_>>(),
            "cut_short": self.estimate.cut_short,
            "risks": self.risks,
            "agent_settings": self.agents_flags,
            "unknown": self.faults().collect::<Vec<_>>(),
        })
    }

    fn print(&self) {
        let (forecasts, deregistrations) = (&self.plan.forecasts, &self.plan.saved.deregistrations);
        let is_whole = self.faults().next().is_none();
        if !forecasts.is_empty() {
            print::table(
                ["POD", "FORECAST", "WHY"],
                forecasts
                    .iter()
                    .map(|forecast| [forecast.pod.to_string(), label(forecast.method), plain(&forecast.why)]),
            );
        } else if is_whole {
            print::line("No pods.");
        }
        if !deregistrations.is_empty() {
            print::line("");
            print::table(
                ["LOAD BALANCER", "KIND", "PORT", "WAIT"],
                deregistrations.iter().map(|deregistration| self.balancer_row(deregistration)),
            );
        } else if is_whole {
            print::line("\nIn no load balancer.");
        }
        if !self.estimate.cut_short.is_empty() {
            print::line(paint(Tone::Notable, "\nCut short by the deadline:"));
            self.estimate.cut_short.iter().for_each(|what| print::line(format!("  {what}")));
        }
        if !self.risks.is_empty() {
            print::line("");
            print::findings(&self.risks);
        }
        if !self.agents_flags.is_empty() {
            let flags: String = self.agents_flags.iter().map(|(flag, value)| format!(" --{flag} {value}")).collect();
            print::line(format!("\nWith the agents' settings:{}", plain(&flags)));
        }
        let moving = forecasts.iter().filter(|forecast| forecast.method != Method::Stay).count();
        let open = forecasts.iter().filter(|forecast| forecast.expected.is_none()).count();
        let time = match self.estimate.total {
            _ if !is_whole => "not known".to_owned(),
            Some(total) => format!("about {}", spell(total)),
            None => format!("no end in sight for {}", counted(open, "pod")),
        };
        print::line(format!("\n{} to move. Expected time: {time}.", counted(moving, "pod")));
    }

    fn balancer_row(&self, deregistration: &Deregistration) -> [String; 4] {
        let wait = match (deregistration.delay(), deregistration.stage) {
            (_, TargetState::Gone) => "has left".to_owned(),
            (None, _) => "not known".to_owned(),
            (Some(delay), _) if delay < time_to_leave(&self.policy, deregistration) => {
                format!("{} (--nlb-hold)", spell(self.policy.nlb_hold))
            }
            (Some(delay), _) => spell(delay),
        };
        [
            deregistration.group.name().to_owned(),
            kind(deregistration).to_owned(),
            deregistration.target.port.map_or("-".into(), |port| port.to_string()),
            wait,
        ]
    }
}

fn kind(deregistration: &Deregistration) -> &'static str {
    match (deregistration.group.is_classic(), deregistration.network) {
        (true, _) => "classic",
        (_, true) => "network",
        _ => "application",
    }
}

fn label(method: Method) -> String {
    let tone = match method {
        Method::Unknown | Method::Blocked => Tone::Bad,
        Method::Wait | Method::Evict => Tone::Notable,
        Method::Evacuate => Tone::Good,
        Method::Stay => Tone::Quiet,
    };
    paint(tone, &format!("{method:?}").to_lowercase())
}
