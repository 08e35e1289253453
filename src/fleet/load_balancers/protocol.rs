//! What a node asks of the leader, on its own Node, and what the leader answers, in the shared ConfigMap.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::candidates::Candidates;
use super::scope::Scope;
use crate::model::time::seconds;
use crate::model::{Discovered, GroupSummary, Target, TargetGroup, TargetHealth, is_default};

pub const PUBLICATION_ENTRY: &str = "load-balancers";
/// Version 1 kept the candidates here. The first leader to find them moves them to the publication.
pub const VERSION_1_ENTRY: &str = "survey";
/// A leader deregisters for a request only this long after publishing the publication that the request names.
pub const REQUEST_LIFETIME: Duration = seconds(15);
/// Stands for the asker's own instance in a reply, so that the nodes' replies are equal and are stored once.
pub const OWN_INSTANCE: &str = "";

/// Random, and so unique in the fleet.
pub type QuestionId = u64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The number of the latest publication that the node has seen.
    pub publication: u64,
    /// A leader answers only the nodes that search the same groups as it does.
    pub scope: Scope,
    pub questions: Vec<(QuestionId, Question)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Question {
    Discover(Box<Search>),
    /// Of a group's instances, only these are wanted. The first is the asker's own.
    Targets(TargetGroup, Vec<String>),
    Delay(TargetGroup),
    Summary(TargetGroup),
    Deregister(TargetGroup, Vec<Target>),
}

impl Question {
    pub fn is_deregistration(&self) -> bool {
        matches!(self, Self::Deregister(..))
    }
}

/// For the load balancers that hold an instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Search {
    pub instance: String,
    #[serde(skip_serializing_if = "is_default")]
    pub addresses: Vec<String>,
    /// Those of its Auto Scaling group, which are read first.
    #[serde(skip_serializing_if = "is_default")]
    pub attached: Vec<TargetGroup>,
    /// The cluster's first discovery, which only learns the groups that hold any of `addresses`.
    #[serde(skip)]
    pub is_first: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Pending,
    Found(Found),
    Targets(Vec<TargetHealth>),
    DelaySeconds(u64),
    Summary(Option<GroupSummary>),
    Done,
    /// A node that gets this from another makes the call itself, since its own rights may differ.
    Failed(String),
}

impl Reply {
    pub fn is_final(&self) -> bool {
        match self {
            Self::Pending => false,
            Self::Found(found) => found.so_far.is_complete(),
            _ => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    /// The count of calls when the search began.
    pub since: u64,
    pub so_far: Discovered,
    /// All that is left to read keeps failing.
    pub is_stuck: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Publication {
    /// `None` once it has resigned.
    pub leader: Option<String>,
    /// Each leader counts on from a random number.
    pub number: u64,
    /// A request that names an earlier publication has lapsed.
    pub oldest_valid: u64,
    /// How many nodes have a request, with the leader.
    pub draining_nodes: u32,
    /// The least time to the next publication.
    pub pause_millis: u64,
    /// AWS has just answered the leader. Until then, a question that it has taken up may be no nearer to its answer.
    pub is_working: bool,
    /// Some replies did not fit, and follow as others are collected.
    pub is_full: bool,
    pub candidates: Candidates,
    /// Each with the questions that it answers, in order.
    pub replies: Vec<(Arc<Reply>, Vec<QuestionId>)>,
    #[serde(skip)]
    pub is_of_version_1: bool,
}

impl Publication {
    /// From the entries of the shared ConfigMap. One that cannot be read is like none.
    pub fn read(entries: &BTreeMap<String, String>) -> Self {
        let migrated = || {
            let candidates = serde_json::from_str(entries.get(VERSION_1_ENTRY)?).ok()?;
            Some(Self { candidates, is_of_version_1: true, ..Self::default() })
        };
        entries
            .get(PUBLICATION_ENTRY)
            .and_then(|text| serde_json::from_str(text).ok())
            .or_else(migrated)
            .unwrap_or_default()
    }

    pub fn reply(&self, id: QuestionId) -> Option<&Arc<Reply>> {
        self.replies.iter().find(|(_, ids)| ids.binary_search(&id).is_ok()).map(|(reply, _)| reply)
    }

    pub fn valid(&self) -> RangeInclusive<u64> {
        self.oldest_valid..=self.number
    }
}
