//! What to do with a notice from the queue, whichever instance it names.

use crate::model::JOIN_WAIT;
use crate::model::Node;
use crate::model::notice::{Cause, Notice};
use crate::model::time::Time;

/// What has been found out about the instance so far.
#[derive(Default)]
pub struct Known {
    pub node: Option<Node>,
    /// When every Node was last searched for its provider id.
    pub searched: Option<Time>,
    /// Whether a hook of ours holds it.
    pub held: Option<bool>,
    /// Whether its Auto Scaling group is known to be this cluster's.
    pub of_cluster: Option<bool>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Deliver(String),
    AskIfHeld,
    Search,
    AskIfOfCluster,
    /// Its Node may yet join.
    Wait {
        heartbeat: bool,
    },
    /// Nobody else will deregister it and complete its hook.
    CompleteHook,
    Discard(&'static str),
}

/// `is_own` is for a notice that this agent is already acting on.
pub fn triage(notice: &Notice, is_own: bool, found: &Known, now: Time) -> Verdict {
    let is_hook = notice.hook.is_some() && !is_own;
    if let Some(node) = &found.node {
        let is_dead = is_hook && node.dead_from().is_some_and(|from| now >= from);
        return match found.held {
            None if is_dead => Verdict::AskIfHeld,
            Some(true) if is_dead => Verdict::CompleteHook,
            _ => Verdict::Deliver(node.name.clone()),
        };
    }
    let joins_by = notice.issued + JOIN_WAIT;
    match (is_hook, found.held, found.searched, found.of_cluster) {
        _ if matches!(notice.cause, Cause::Stopping | Cause::Rebalance) => {
            Verdict::Discard("it has no Node in this cluster")
        }
        (true, None, ..) => Verdict::AskIfHeld,
        (true, Some(true), None, _) => Verdict::Search,
        (true, Some(true), _, None) => Verdict::AskIfOfCluster,
        (_, _, _, of_cluster) if now < joins_by => Verdict::Wait { heartbeat: of_cluster == Some(true) },
        (true, Some(true), Some(searched), _) if searched < joins_by => Verdict::Search,
        (true, Some(true), _, Some(true)) => Verdict::CompleteHook,
        (true, Some(true), ..) => Verdict::Discard("its Auto Scaling group is not known to be this cluster's"),
        _ => Verdict::Discard("it has no Node in this cluster"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::notice::{HookName, Source};
    use crate::model::time::seconds;

    fn hook() -> Notice {
        let hook = Some(HookName { group: "workers".into(), name: "lastcall".into() });
        Notice { hook, ..Notice::new(Cause::Termination, Source::Queue, Time::default()) }
    }

    #[test]
    fn completing_a_hook_needs_a_search_made_after_the_wait() {
        let late = Time::default() + JOIN_WAIT;
        let mut found = Known { node: None, searched: Some(Time::default()), held: Some(true), of_cluster: Some(true) };
        assert_eq!(triage(&hook(), false, &found, Time::default()), Verdict::Wait { heartbeat: true });
        assert_eq!(triage(&hook(), false, &found, late), Verdict::Search);
        found.searched = Some(late);
        assert_eq!(triage(&hook(), false, &found, late), Verdict::CompleteHook);
        found.of_cluster = Some(false);
        assert!(matches!(triage(&hook(), false, &found, late), Verdict::Discard(_)));
    }

    #[test]
    fn a_node_that_has_only_just_failed_keeps_its_hook() {
        let node = Node { name: "a".into(), not_ready_since: Some(Time::default()), ..Node::default() };
        let found = Known { node: Some(node), held: Some(true), ..Known::default() };
        assert_eq!(triage(&hook(), false, &found, Time::default() + seconds(60)), Verdict::Deliver("a".into()));
        assert_eq!(triage(&hook(), false, &found, Time::default() + seconds(600)), Verdict::CompleteHook);
    }
}
