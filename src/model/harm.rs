//! Which apps lost a replica in a drain.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::time::{Time, millis, seconds, spell};
use super::{Pod, counted};

/// Another drainer's eviction may be seen this long before the drain that it starts.
pub const BEFORE_DRAIN: Duration = seconds(5);

/// One workload that had fewer ready pods than before, because its pod on this node stopped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Harm {
    pub namespace: String,
    /// With its kind, such as `Deployment web`.
    pub workload: String,
    /// Its ready pods before.
    pub had: u32,
    /// `None` if its pods could not be counted.
    pub fewest_ready: Option<u32>,
    /// How long it was short, in all, up to `short_since` or else to the end of the drain.
    pub short_millis: u64,
    /// While it is still short.
    pub short_since: Option<Time>,
    /// The agent restarted while it was short, so the time is a lower bound.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lost_track: bool,
    pub why: String,
}

impl Harm {
    /// Adds the time since it was last counted.
    pub fn until(self, moment: Time) -> Self {
        let Some(since) = self.short_since else { return self };
        let short_millis = self.short_millis.saturating_add(moment.since(since).as_millis() as u64);
        Self { short_millis, short_since: Some(moment), ..self }
    }

    pub fn was_down(&self) -> bool {
        self.fewest_ready == Some(0)
    }
}

impl fmt::Display for Harm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { namespace, workload, had, why, .. } = self;
        let ready =
            self.fewest_ready.map_or("lost a pod".to_owned(), |fewest| format!("fell to {fewest} of {had} ready"));
        let at_least = if self.short_since.is_some() || self.lost_track { "at least " } else { "" };
        write!(
            formatter,
            "{workload} in {namespace} {ready} for {at_least}{} ({why})",
            spell(millis(self.short_millis))
        )
    }
}

/// One line that names the worst first. The report has them all.
pub fn harm_summary(hurt: &[Harm]) -> String {
    const NAMED: usize = 6;
    if hurt.is_empty() {
        return "no app lost a replica".to_owned();
    }
    let mut worst: Vec<&Harm> = hurt.iter().collect();
    worst.sort_by_key(|harm| harm.fewest_ready.unwrap_or(1));
    let mut named: Vec<String> = worst.iter().take(NAMED).map(ToString::to_string).collect();
    named.extend((hurt.len() > NAMED).then(|| format!("and {} more", hurt.len() - NAMED)));
    format!("{} lost a replica: {}", counted(hurt.len(), "app"), named.join("; "))
}

/// A ready pod of this node that a drainer has stopped.
#[derive(Clone, Debug)]
pub struct StoppedPod {
    /// As it was last seen running.
    pub pod: Arc<Pod>,
    pub at: Time,
    /// A plan has counted its workload's other pods.
    pub is_counted: bool,
}

/// By UID. A pod can stop and go between two plans.
pub type StoppedPods = BTreeMap<String, StoppedPod>;
