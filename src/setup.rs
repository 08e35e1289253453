//! Decides what `lastcall setup` changes, from what exists and what is wanted. No I/O.

pub mod next_steps;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::model::coverage::{ClusterGroup, NoAgent};
use crate::model::resources::{
    Change, ExistingPolicy, ExistingQueue, ExistingRule, ResourceNames, TARGET_ID, Transition, event_patterns,
};
use crate::model::{Hooks, Mistake, Policy, Tags};

/// An agent extends it by heartbeats, so it only bounds the wait for one that has died.
const TERMINATION_SECONDS: i32 = 300;
const LAUNCH_SECONDS: i32 = 600;
/// IAM keeps five versions of a policy.
const MOST_OLD_VERSIONS: usize = 4;

/// What exists under the cluster's names, whoever made it.
#[derive(Default)]
pub struct Existing {
    pub queue: Option<ExistingQueue>,
    /// By name.
    pub rules: BTreeMap<String, ExistingRule>,
    pub policy: Option<ExistingPolicy>,
}

#[derive(Default)]
pub struct Proposal {
    pub changes: Vec<Change>,
    /// What is left alone, and why.
    pub notes: Vec<String>,
}

pub struct Wanted<'a> {
    pub names: &'a ResourceNames,
    /// The agents' settings.
    pub policy: &'a Policy,
    pub queue: bool,
    pub launch_hooks: bool,
    pub iam_document: Value,
}

impl Existing {
    pub fn own_queue(&self, names: &ResourceNames) -> Option<&ExistingQueue> {
        self.queue.as_ref().filter(|queue| names.owns(&queue.tags))
    }
}

/// The hooks come last, since they are what makes a scale-in wait.
pub fn install(
    wanted: &Wanted<'_>,
    existing: &Existing,
    groups: &[(ClusterGroup, Hooks)],
) -> Result<Proposal, Mistake> {
    let mut proposal = Proposal::default();
    if wanted.queue {
        proposal.add_queue(wanted.names, existing)?;
    }
    proposal.add_policy(wanted, existing.policy.as_ref())?;
    for (group, hooks) in groups {
        proposal.add_termination_hook(wanted, group, hooks);
        proposal.add_launch_hook(wanted, group, hooks)?;
    }
    Ok(proposal)
}

/// `hooks` are by the name of their Auto Scaling group.
pub fn remove(names: &ResourceNames, existing: &Existing, hooks: &[(String, Hooks)]) -> Proposal {
    let mut proposal = Proposal::default();
    for (group, hooks) in hooks {
        for transition in [Transition::Termination, Transition::Launch] {
            proposal.delete_hook(names, group, hooks, transition);
        }
    }
    let mut is_ours = |what: String, tags: &Tags| {
        proposal.notes.extend((!names.owns(tags)).then(|| format!("{what} stays, since setup did not make it")));
        names.owns(tags)
    };
    let mut changes = Vec::new();
    for (name, rule) in existing.rules.iter().filter(|(name, rule)| is_ours(format!("the rule {name}"), &rule.tags)) {
        changes.extend(rule.targets.iter().map(|(id, _)| Change::RemoveTarget { rule: name.clone(), id: id.clone() }));
        changes.push(Change::DeleteRule { name: name.clone() });
    }
    let queue = existing.queue.as_ref().filter(|queue| is_ours(format!("the queue {}", names.queue()), &queue.tags));
    changes.extend(queue.map(|queue| Change::DeleteQueue { url: queue.url.clone() }));
    if let Some(policy) = &existing.policy
        && is_ours(format!("the IAM policy {}", names.policy()), &policy.tags)
    {
        let arn = || names.policy_arn();
        let holders = policy.holders.iter().cloned();
        changes.extend(holders.map(|(kind, holder)| Change::DetachPolicy { arn: arn(), kind, holder }));
        let versions = policy.old_versions.iter().cloned();
        changes.extend(versions.map(|version| Change::DeletePolicyVersion { arn: arn(), version }));
        changes.push(Change::DeletePolicy { arn: arn() });
    }
    proposal.changes.extend(changes);
    proposal
}

/// Whoever can send to the queue can start a drain, so only the cluster's rules may.
fn queue_policy(names: &ResourceNames) -> Value {
    let rules = event_patterns().map(|(kind, _)| names.rule_arn(&names.rule(kind)));
    let statement = json!({
        "Effect": "Allow",
        "Principal": {"Service": "events.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": names.queue_arn(),
        "Condition": {"ArnEquals": {"aws:SourceArn": rules}},
    });
    json!({"Version": "2012-10-17", "Statement": [statement]})
}

fn require_ours(names: &ResourceNames, what: &str, tags: Option<&Tags>, way_out: &str) -> Result<(), Mistake> {
    match tags.is_none_or(|tags| names.owns(tags)) {
        true => Ok(()),
        false => Err(Mistake(format!(
            "{what} exists, and setup did not make it for the cluster {}; {way_out}. Nothing was changed",
            names.cluster
        ))),
    }
}

impl Proposal {
    fn add_queue(&mut self, names: &ResourceNames, existing: &Existing) -> Result<(), Mistake> {
        let (name, policy, queue_arn) = (names.queue(), queue_policy(names), names.queue_arn());
        let tags = existing.queue.as_ref().map(|queue| &queue.tags);
        require_ours(names, &format!("the queue {name}"), tags, "if it is this cluster's, name it with --queue-url")?;
        self.changes.extend(match &existing.queue {
            None => Some(Change::CreateQueue { name, policy }),
            Some(queue) => (queue.policy != policy).then(|| Change::SetQueuePolicy { url: queue.url.clone(), policy }),
        });
        for (kind, pattern) in event_patterns() {
            let name = names.rule(kind);
            let rule = existing.rules.get(&name);
            require_ours(
                names,
                &format!("the rule {name}"),
                rule.map(|rule| &rule.tags),
                "delete it, or leave --queue out",
            )?;
            if rule.is_none_or(|rule| rule.pattern != pattern || !rule.is_enabled) {
                self.changes.push(Change::PutRule { name: name.clone(), pattern });
            }
            if rule.is_none_or(|rule| !rule.targets.contains(&(TARGET_ID.to_owned(), queue_arn.clone()))) {
                self.changes.push(Change::PutTarget { rule: name, queue_arn: queue_arn.clone() });
            }
        }
        Ok(())
    }

    fn add_policy(&mut self, wanted: &Wanted<'_>, existing: Option<&ExistingPolicy>) -> Result<(), Mistake> {
        let (names, document) = (wanted.names, wanted.iam_document.clone());
        let (what, tags) = (format!("the IAM policy {}", names.policy()), existing.map(|policy| &policy.tags));
        require_ours(names, &what, tags, "if Terraform manages this cluster, make the change there")?;
        match existing {
            None => self.changes.push(Change::CreatePolicy { name: names.policy(), document }),
            Some(policy) if policy.document == document => {}
            Some(policy) => {
                let oldest = policy.old_versions.first().filter(|_| policy.old_versions.len() >= MOST_OLD_VERSIONS);
                let arn = names.policy_arn();
                self.changes
                    .extend(oldest.cloned().map(|version| Change::DeletePolicyVersion { arn: arn.clone(), version }));
                self.changes.push(Change::AddPolicyVersion { arn, document });
            }
        }
        Ok(())
    }

    fn add_termination_hook(&mut self, wanted: &Wanted<'_>, group: &ClusterGroup, hooks: &Hooks) {
        let (transition, facts) = (Transition::Termination, &group.facts);
        let name = wanted.names.hook(transition);
        match (group.no_agent, wanted.policy.own_hook(&hooks.termination)) {
            (Some(why), _) => {
                self.notes.push(format!("{} is skipped: {why}", facts.name));
                if why != NoAgent::NotJoined {
                    self.delete_hook(wanted.names, &facts.name, hooks, transition);
                    self.delete_hook(wanted.names, &facts.name, hooks, Transition::Launch);
                }
            }
            (None, Some(hook)) if hook.name == name => {}
            (None, Some(hook)) => self.notes.push(format!("{} keeps its hook {}", facts.name, hook.name)),
            (None, None) => {
                // Such a group has asked to keep an instance whose drain has failed.
                let result = if facts.retains { "ABANDON" } else { "CONTINUE" };
                let (group, timeout_seconds) = (facts.name.clone(), TERMINATION_SECONDS);
                self.changes.push(Change::PutHook { group, name, transition, timeout_seconds, result });
            }
        }
    }

    fn add_launch_hook(&mut self, wanted: &Wanted<'_>, group: &ClusterGroup, hooks: &Hooks) -> Result<(), Mistake> {
        let (transition, facts, pattern) = (Transition::Launch, &group.facts, &wanted.policy.launch_hook_pattern);
        // Neither kind of instance can count on becoming a Ready Node while its hook is open.
        let obstacles =
            [(facts.has_warm_pool, "it has a warm pool"), (group.is_control_plane, "it runs the control plane")];
        match obstacles.into_iter().find(|(applies, _)| *applies) {
            _ if group.no_agent.is_some() => {}
            Some((_, why)) => {
                self.notes.extend(wanted.launch_hooks.then(|| format!("{} gets no launch hook: {why}", facts.name)));
                self.delete_hook(wanted.names, &facts.name, hooks, transition);
            }
            None if wanted.launch_hooks && !hooks.launch.iter().any(|hook| pattern.matches(&hook.name)) => {
                let (group, name) = (facts.name.clone(), wanted.names.hook(transition));
                if !pattern.matches(&name) {
                    let why = format!("their --launch-hook is {pattern}. Nothing was changed");
                    return Err(Mistake(format!(
                        "the agents would not complete a new launch hook {name}, since {why}"
                    )));
                }
                let (timeout_seconds, result) = (LAUNCH_SECONDS, "CONTINUE");
                self.changes.push(Change::PutHook { group, name, transition, timeout_seconds, result });
            }
            None => {}
        }
        Ok(())
    }

    fn delete_hook(&mut self, names: &ResourceNames, group: &str, hooks: &Hooks, transition: Transition) {
        let name = names.hook(transition);
        let exists = hooks.launch.iter().chain(&hooks.termination).any(|hook| hook.name == name);
        self.changes.extend(exists.then(|| Change::DeleteHook { group: group.to_owned(), name }));
    }
}
