//! The apps that a drain would hurt, or that would hold it up.

use std::collections::{BTreeMap, BTreeSet};

use super::{Finding, name_some};
use crate::model::counted;
use crate::plan::{Method, PodForecast};

const CHECK: &str = "Apps";
pub const ENDPOINT_HOLD_FIX: &str = "annotate an operator's pods lastcall/endpoint-hold: 3s; with publishNotReadyAddresses, \
    or where the hold is off, add a preStop sleep of a few seconds";

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    Blocks,
    GoesDown,
    DropsRequests,
    LosesReplica,
    Unknown,
}

impl Risk {
    fn of(forecast: &PodForecast) -> Option<Self> {
        match (forecast.method, forecast.serving_replicas) {
            _ if forecast.is_stopping => None,
            (Method::Stay, _) => None,
            (Method::Unknown, _) => Some(Self::Unknown),
            (Method::Blocked | Method::Wait, _) if forecast.expected.is_none() => Some(Self::Blocks),
            (Method::Evict, Some(..=1)) => Some(Self::GoesDown),
            _ if forecast.races_proxies => Some(Self::DropsRequests),
            (Method::Evict, Some(_)) => Some(Self::LosesReplica),
            _ => None,
        }
    }

    fn effect_and_fix(self) -> (&'static str, &'static str) {
        match self {
            Self::Blocks => ("would block a drain that has no deadline", "see lastcall plan NODE for the pod's node"),
            Self::GoesDown => {
                ("would have no ready pod for a while", "add a replica, or let a second pod run beside the first")
            }
            Self::DropsRequests => ("may get a request just after SIGTERM", ENDPOINT_HOLD_FIX),
            Self::LosesReplica => {
                ("would be a replica short for a while", "if that matters, add a replica or a PodDisruptionBudget")
            }
            Self::Unknown => ("could not be judged", "see lastcall plan NODE for the pod's node"),
        }
    }
}

/// Few nodes that together hold a pod of every owner. `owners` are by node.
pub fn covering_nodes(owners: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    let (mut nodes, mut seen) = (Vec::from_iter(owners), BTreeSet::new());
    nodes.sort_by_key(|(_, owners)| std::cmp::Reverse(owners.len()));
    let adds_owner = |(node, owners): (String, BTreeSet<String>)| {
        let before = seen.len();
        seen.extend(owners);
        (seen.len() > before).then_some(node)
    };
    nodes.into_iter().filter_map(adds_owner).collect()
}

pub fn judge_apps(forecasts: &[PodForecast]) -> Vec<Finding> {
    let mut worst: BTreeMap<String, Option<(Risk, &str)>> = BTreeMap::new();
    for forecast in forecasts.iter().filter(|forecast| forecast.method != Method::Stay) {
        let known = worst.entry(format!("{} in {}", forecast.app, forecast.pod.namespace)).or_default();
        let why = forecast.why.strip_prefix(&forecast.app).unwrap_or(&forecast.why).trim_start_matches("; ");
        *known = known.iter().copied().chain(Risk::of(forecast).map(|risk| (risk, why))).min();
    }
    let mut by_risk: BTreeMap<Risk, Vec<String>> = BTreeMap::new();
    for (app, (risk, why)) in worst.iter().filter_map(|(app, risk)| Some((app, (*risk)?))) {
        by_risk.entry(risk).or_default().push(if why.is_empty() { app.clone() } else { format!("{app} ({why})") });
    }
    let unhurt = worst.values().filter(|risk| risk.is_none()).count();
    let finding = |(risk, apps): (Risk, Vec<String>)| {
        let (effect, fix) = risk.effect_and_fix();
        Finding::warning(CHECK, format!("{} {effect}: {}", counted(apps.len(), "app"), name_some(&apps)), fix)
            .naming(apps)
    };
    let fine = Finding::ok(CHECK, format!("{} would move without harm", counted(unhurt, "app")));
    by_risk.into_iter().map(finding).chain([fine]).collect()
}
