//! What says that an instance is about to go, whichever way it arrives.

pub mod message;
pub mod metadata;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::fingerprint;
use super::time::{Time, seconds};

/// How long EC2 gives before it takes a spot instance or a reservation back.
pub const INTERRUPTION_WARNING: Duration = seconds(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Spot,
    CapacityReservation,
    Stopping,
    Termination,
    WarmPool,
    Maintenance,
    Requested,
    Rebalance,
    Autoscaler,
    OtherDrainer,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Spot => "spot",
            Self::CapacityReservation => "capacity-reservation",
            Self::Stopping => "stopping",
            Self::Termination => "termination",
            Self::WarmPool => "warm-pool",
            Self::Maintenance => "maintenance",
            Self::Requested => "requested",
            Self::Rebalance => "rebalance",
            Self::Autoscaler => "autoscaler",
            Self::OtherDrainer => "other-drainer",
        }
    }

    /// Whether the Auto Scaling group's termination hooks run for it.
    pub fn runs_hooks(self) -> bool {
        matches!(self, Self::Termination | Self::WarmPool)
    }

    /// Whether EC2 takes the instance back within two minutes.
    pub fn is_interruption(self) -> bool {
        matches!(self, Self::Spot | Self::CapacityReservation)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Imds,
    Queue,
    Node,
    Host,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub cause: Cause,
    pub source: Source,
    pub issued: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook: Option<HookName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Maintenance>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HookName {
    pub group: String,
    pub name: String,
}

/// A scheduled event. The notice's `deadline` is its start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Maintenance {
    pub id: String,
    pub ends: Option<Time>,
    pub reboots: bool,
    pub called_off: bool,
    /// It is maintenance of the network, which the instance runs on through.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_running: bool,
}

/// A notice with its instance, as one agent passes it to another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addressed {
    pub instance: String,
    #[serde(flatten)]
    pub notice: Notice,
}

impl Notice {
    pub fn new(cause: Cause, source: Source, issued: Time) -> Self {
        Self { cause, source, issued, deadline: None, hook: None, maintenance: None }
    }

    pub fn due(self, deadline: Time) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// The same for every delivery of one notice, and valid in an annotation's name.
    pub fn key(&self) -> String {
        let cause = self.cause.name();
        match (self.source, &self.maintenance) {
            (Source::Queue, _) => {
                format!("{cause}-{}", fingerprint(&serde_json::json!(self).to_string()))
            }
            (_, Some(event)) => format!("{cause}-{}", fingerprint(&event.id)),
            (_, None) => cause.to_owned(),
        }
    }
}

pub fn names_of(causes: &BTreeSet<Cause>) -> String {
    causes.iter().map(|cause| cause.name()).collect::<Vec<_>>().join(", ")
}
