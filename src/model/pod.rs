//! Facts about a pod, and its owner's wishes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names;
use super::time::{Time, parse_duration};
use super::{Amount, Labels, WorkloadKind, parse_switch};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub id: PodId,
    pub version: u64,
    pub node: Option<String>,
    /// Its labels, with the hash put back if it is detached.
    pub labels: Arc<Labels>,
    pub controller: Option<Owner>,
    pub is_static: bool,
    pub created: Time,
    pub ready_since: Option<Time>,
    pub pending: bool,
    pub finished: bool,
    /// When its grace runs out, if it has been told to stop.
    pub terminating: Option<Time>,
    pub evicted: Option<Time>,
    pub grace: Duration,
    pub critical: bool,
    /// Which of the cordon's and the autoscalers' taints it tolerates.
    pub tolerates: Vec<&'static str>,
    pub claims: Vec<VolumeClaim>,
    pub has_inline_disk: bool,
    pub host_network: bool,
    pub host_ports: Vec<i32>,
    pub addresses: Vec<String>,
    /// Every container that may serve has a `preStop` hook.
    pub has_pre_stop: bool,
    pub has_safe_to_evict: bool,
    /// Why it is not running yet.
    pub trouble: Option<String>,
    pub detachment: Option<Detachment>,
    /// It is detached and still lacks its hash label.
    pub detached: bool,
    /// The expiry of its mark as leaving.
    pub mark: Option<Time>,
    pub annotations: PodAnnotations,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeClaim {
    pub name: String,
    /// A replacement would mount this same claim, where an ephemeral volume would be made anew.
    pub shared: bool,
}

/// Stored on a detached pod: all that is needed to finish or undo its evacuation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detachment {
    pub hash: String,
    pub deployment: String,
    pub deployment_uid: String,
    pub at: Time,
    /// The Deployment's available pods when the evacuation began.
    #[serde(rename = "had")]
    pub available_before: u32,
    /// It takes a load balancer's traffic on its node, so it does not count against `maxSurge`.
    pub held: bool,
    /// We added `safe-to-evict`, without which the cluster autoscaler gives up on a node whose pod has no controller.
    #[serde(rename = "vouched")]
    pub added_safe_to_evict: bool,
}

impl Pod {
    /// DaemonSet and static pods serve until the node ends.
    pub fn stays(&self) -> bool {
        self.is_static || self.controller.as_ref().is_some_and(|owner| owner.kind == "DaemonSet")
    }

    /// When its mark expires, unless it has already.
    pub fn live_mark(&self, now: Time) -> Option<Time> {
        self.mark.filter(|expiry| *expiry > now)
    }

    pub fn is_running(&self) -> bool {
        !self.finished && self.terminating.is_none()
    }

    pub fn has_volume(&self) -> bool {
        self.has_inline_disk || !self.claims.is_empty()
    }

    /// The replicated workload that it belongs to. A Deployment names its ReplicaSets `<name>-<hash>`.
    pub fn workload(&self) -> Option<(WorkloadKind, &str)> {
        if let Some(detachment) = &self.detachment {
            return Some((WorkloadKind::Deployment, &detachment.deployment));
        }
        let Owner { kind, name } = self.controller.as_ref()?;
        let deployment = || name.strip_suffix(self.labels.get(names::HASH_LABEL)?.as_str())?.strip_suffix('-');
        match kind.as_str() {
            "ReplicaSet" => {
                Some(deployment().map_or((WorkloadKind::ReplicaSet, name), |name| (WorkloadKind::Deployment, name)))
            }
            "StatefulSet" => Some((WorkloadKind::StatefulSet, name)),
            "ReplicationController" => Some((WorkloadKind::ReplicationController, name)),
            _ => None,
        }
    }
}

/// What a pod's annotations ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodAnnotations {
    pub surge: Option<bool>,
    pub max_surge: Option<Amount>,
    pub min_available: Option<Amount>,
    pub wait: Option<WaitPolicy>,
    pub do_not_disrupt: Option<WaitPolicy>,
    pub mistakes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPolicy {
    UntilFinished,
    For(Duration),
}

impl PodAnnotations {
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let mut reader = AnnotationReader { annotations, mistakes: Vec::new() };
        Self {
            surge: reader.read(names::SURGE, parse_switch),
            max_surge: reader.read(names::MAX_SURGE, str::parse),
            min_available: reader.read(names::MIN_AVAILABLE, Amount::parse_part),
            wait: reader.read(names::WAIT, parse_wait_policy).flatten(),
            do_not_disrupt: reader.read(names::DO_NOT_DISRUPT, parse_wait_policy).flatten(),
            mistakes: reader.mistakes,
        }
    }
}

/// Reads annotations, and collects what is wrong with them.
pub struct AnnotationReader<'a> {
    pub annotations: &'a BTreeMap<String, String>,
    pub mistakes: Vec<String>,
}

impl AnnotationReader<'_> {
    pub fn read<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.annotations.get(name)?;
        let mistake = |why: String| format!("{name}: \"{value:.60}\" is {why}; the default is used");
        parse(value).map_err(|why| self.mistakes.push(mistake(why))).ok()
    }
}

fn parse_wait_policy(text: &str) -> Result<Option<WaitPolicy>, String> {
    match parse_switch(text) {
        Ok(wanted) => Ok(wanted.then_some(WaitPolicy::UntilFinished)),
        Err(_) => parse_duration(text).map(|duration| Some(WaitPolicy::For(duration))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotations(annotations: &[(&str, &str)]) -> PodAnnotations {
        PodAnnotations::read(&annotations.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        let read = annotations(&[(names::SURGE, " False\n"), (names::MIN_AVAILABLE, "75 %"), (names::WAIT, "10M")]);
        assert_eq!((read.surge, read.min_available), (Some(false), Some(Amount::Percent(75))));
        assert_eq!(read.wait, Some(WaitPolicy::For(Duration::from_secs(600))));
        assert_eq!(read.mistakes, [""; 0]);
    }

    #[test]
    fn each_mistake_is_named_and_gives_the_default() {
        let read = annotations(&[(names::MAX_SURGE, "-1"), (names::MIN_AVAILABLE, "150%"), (names::WAIT, "a while")]);
        assert_eq!((read.max_surge, read.min_available, read.wait), (None, None, None));
        assert_eq!(read.mistakes.len(), 3);
        assert_eq!(read.mistakes[1], "lastcall/min-available: \"150%\" is more than 100%; the default is used");
    }
}
