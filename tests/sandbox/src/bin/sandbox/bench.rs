//! Runs each scenario several times, each on a control plane of its own, and prints a Markdown table.

mod drains;
mod gate;
mod scale;
mod untidy;

use std::path::Path;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use sandbox::fleet::Shape;
use sandbox::{ControlPlane, World};
use scale::SURVEYED;

/// One run's figures, by name.
type Figures = Vec<(&'static str, f64)>;
type Scenario = for<'a> fn(&'a Bench<'a>) -> LocalBoxFuture<'a, Figures>;

const OURS: &str = "lastcall, s";
const BASELINE: &str = "kubectl drain, s";

struct Bench<'a> {
    binary: &'a Path,
    plane: Arc<ControlPlane>,
}

impl Bench<'_> {
    async fn world(&self) -> World {
        World::new(self.plane.clone(), self.binary).await
    }
}

macro_rules! scenarios {
    ($($name:literal, $floor:expr => $run:expr,)*) => {
        /// Each with the least that its first figure could be, going by the waits that the scenario itself holds.
        const SCENARIOS: &[(&str, Option<f64>, Scenario)] = &[$(($name, $floor, |bench| Box::pin($run(bench))),)*];
    };
}

scenarios! {
    "notice-to-cordon", Some(0.25) => drains::notice_to_cordon,
    "pods-110", Some(2.0) => |bench| drains::free_pods(bench, 110),
    "budget-chain", Some(5.0) => drains::budget_chain,
    "mixed-budgets", Some(10.0) => drains::mixed_budgets,
    "notice-to-hook", Some(20.0) => drains::notice_to_hook,
    "evacuate-110", Some(3.0) => |bench| drains::evacuate(bench, 110, 1, 0, false),
    "one-a-zone", Some(1.0) => |bench| untidy::in_the_way(bench, untidy::Obstacle::AntiAffinity),
    "full-quota", Some(1.0) => |bench| untidy::in_the_way(bench, untidy::Obstacle::Quota),
    "two-zones", None => untidy::spread,
    "gate-drain", Some(10.0) => gate::kubectl_drain,
    "gate-1", None => |bench| gate::latency(bench, 1),
    "gate-110", None => |bench| gate::latency(bench, 110),
    "gate-crowded", None => gate::crowded_cluster,
    "served-110", Some(6.0) => |bench| drains::evacuate(bench, 110, 1, 0, true),
    "served-250", Some(6.0) => |bench| drains::evacuate(bench, 250, 50, 0, true),
    "idle", None => scale::idle,
    "fleet-50", Some(0.5) => |bench| scale::fleet(bench, Shape::FIFTY),
    "leader-1250", None => scale::leader_of_a_wave,
    "fleet-cold", Some(16.0) => |bench| scale::fleet(bench, Shape::TWENTY),
    "fleet-warm", Some(2.5) => |bench| scale::fleet(bench, SURVEYED),
    "relay", None => scale::relay,
    "commands", None => scale::commands,
    "check-200", None => scale::check_of_many_apps,
    "setup", None => scale::setup,
    "pods-1", Some(2.0) => |bench| drains::free_pods(bench, 1),
    "pods-250", Some(2.0) => |bench| drains::free_pods(bench, 250),
    "evacuate-50-namespaces", Some(3.0) => |bench| drains::evacuate(bench, 110, 50, 0, false),
    "evacuate-large-specs", Some(3.0) => |bench| drains::evacuate(bench, 110, 1, 400, false),
    "crowded-cluster", Some(2.0) => drains::crowded_cluster,
    "large-fleet-25", Some(2.5) => |bench| scale::fleet(bench, Shape { nodes: 100, leaving: 25, ..SURVEYED }),
    "large-fleet-50", Some(2.5) => |bench| scale::fleet(bench, Shape { nodes: 200, leaving: 50, ..SURVEYED }),
    "attached-fleet-50", None => |bench| scale::fleet(bench, Shape { nodes: 50, leaving: 50, attached: true, ..SURVEYED }),
    "quota-of-groups", None => scale::quota_of_groups,
}

/// The scenarios with these names, or all of them.
pub fn select(names: &[String]) -> Result<Vec<usize>, String> {
    let known = || SCENARIOS.iter().map(|(name, ..)| *name);
    let unknown = |name: &str| format!("there is no scenario {name}; there are {}", Vec::from_iter(known()).join(", "));
    if names.is_empty() {
        return Ok((0..SCENARIOS.len()).collect());
    }
    names.iter().map(|name| known().position(|known| known == name).ok_or_else(|| unknown(name))).collect()
}

pub async fn run(binary: &Path, selected: &[usize], runs: usize) {
    println!("| Scenario | Figure | Median | Range | Floor |\n|---|---|---|---|---|");
    for (name, floor, scenario) in selected.iter().map(|index| &SCENARIOS[*index]) {
        let mut all: Vec<Figures> = Vec::new();
        for _ in 0..runs {
            let mut figures = scenario(&Bench { binary, plane: ControlPlane::start() }).await;
            let find = |wanted: &str| figures.iter().find(|(figure, _)| *figure == wanted).map(|(_, value)| *value);
            figures.extend(find(BASELINE).zip(find(OURS)).map(|(baseline, ours)| ("times faster", baseline / ours)));
            all.push(figures);
        }
        for (index, (figure, _)) in all.first().into_iter().flatten().enumerate() {
            let mut values: Vec<f64> = all.iter().map(|figures| figures[index].1).collect();
            values.sort_by(f64::total_cmp);
            let [median, least, most] =
                [values[runs / 2], values[0], values[runs - 1]].map(|value| (value * 100.0).round() / 100.0);
            let floor = floor.filter(|_| index == 0).map(|floor| floor.to_string()).unwrap_or_default();
            println!("| {name} | {figure} | {median} | {least} to {most} | {floor} |");
        }
    }
}
