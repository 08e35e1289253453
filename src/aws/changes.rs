//! Makes the changes of `lastcall setup`, or finds out whether it may.

use aws_sdk_sqs::types::QueueAttributeName;
use serde_json::{Value, json};

use super::autoscaling::{LAUNCHING, TERMINATING};
use super::signed::Service;
use super::{Aws, Failure};
use crate::model::Tags;
use crate::model::resources::{Change, TARGET_ID, Transition};

/// No resource has this name.
const ABSENT: &str = "lastcall-setup-probe";

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Real,
    /// The request has a flaw, or is aimed at nothing, so it changes nothing. AWS checks the permission first.
    Probe,
}

impl Mode {
    fn choose<T>(self, real: T, probe: T) -> T {
        if self == Self::Real { real } else { probe }
    }

    /// A probe's name, ARN or URL ends in chance, so nothing has it, and a policy for `lastcall-*` still covers it.
    fn aim(self, name: &str) -> String {
        let start = name.get(..name.len().saturating_sub(8)).unwrap_or_default();
        self.choose(name.to_owned(), format!("{start}{:08x}", fastrand::u32(..)))
    }
}

impl Aws {
    pub async fn make(&self, change: &Change, tags: &Tags) -> Result<(), Failure> {
        self.attempt(change, tags, Mode::Real).await
    }

    /// Fails only if the change would be denied, or AWS cannot be asked.
    pub async fn probe(&self, change: &Change, tags: &Tags) -> Result<(), Failure> {
        // A hook has no field that every implementation of the API validates, so the group is made up first. The real
        // one is named only where the right may be limited to some groups.
        let mut elsewhere = change.clone();
        let result = match &mut elsewhere {
            Change::PutHook { group, .. } => {
                ABSENT.clone_into(group);
                match self.attempt(&elsewhere, tags, Mode::Probe).await {
                    Err(failure) if failure.is_denied() => self.attempt(change, tags, Mode::Probe).await,
                    result => result,
                }
            }
            _ => self.attempt(change, tags, Mode::Probe).await,
        };
        result.or_else(|failure| match failure.is_denied() || failure.is_throttled() || failure.is_unanswered() {
            true => Err(failure),
            false => Ok(()),
        })
    }

    async fn attempt(&self, change: &Change, tags: &Tags, mode: Mode) -> Result<(), Failure> {
        let iam =
            async |action: &str, fields: &[(&str, &str)]| self.query(Service::Iam, action, fields).await.map(drop);
        let document = |document: &Value| mode.choose(document.to_string(), "{}".to_owned());
        match change {
            Change::PutHook { group, name, transition, timeout_seconds, result } => {
                let transition = if *transition == Transition::Launch { LAUNCHING } else { TERMINATING };
                let call = self.autoscaling.put_lifecycle_hook().auto_scaling_group_name(group);
                let call = call.lifecycle_hook_name(name).lifecycle_transition(mode.choose(transition, ABSENT));
                Ok(call.heartbeat_timeout(*timeout_seconds).default_result(*result).send().await.map(drop)?)
            }
            Change::DeleteHook { group, name } => {
                let call = self.autoscaling.delete_lifecycle_hook().auto_scaling_group_name(group);
                Ok(call.lifecycle_hook_name(mode.choose(name.as_str(), ABSENT)).send().await.map(drop)?)
            }
            Change::CreateQueue { name, policy } => {
                let call =
                    self.queue.create_queue().queue_name(name).set_tags(Some(tags.clone().into_iter().collect()));
                let call = call.attributes(QueueAttributeName::Policy, policy.to_string());
                // A FIFO queue's name has to end in `.fifo`.
                let switch = mode.choose(QueueAttributeName::SqsManagedSseEnabled, QueueAttributeName::FifoQueue);
                Ok(call.attributes(switch, "true").send().await.map(drop)?)
            }
            Change::SetQueuePolicy { url, policy } => {
                let call = self.queue.set_queue_attributes().queue_url(mode.aim(url));
                Ok(call.attributes(QueueAttributeName::Policy, policy.to_string()).send().await.map(drop)?)
            }
            Change::DeleteQueue { url } => {
                let url = mode.aim(url);
                Ok(self.queue.delete_queue().queue_url(url).send().await.map(drop)?)
            }
            Change::PutRule { name, pattern } => {
                let tags: Vec<Value> = tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect();
                let mut request = json!({"Name": name, "State": "ENABLED", "Tags": tags});
                if mode == Mode::Real {
                    request["EventPattern"] = pattern.to_string().into();
                }
                self.call_event_bridge("PutRule", request).await.map(drop)
            }
            Change::PutTarget { rule, queue_arn } => {
                let targets = [json!({"Id": TARGET_ID, "Arn": queue_arn})];
                self.change_targets("PutTargets", json!({"Rule": mode.aim(rule), "Targets": targets})).await
            }
            Change::RemoveTarget { rule, id } => {
                self.change_targets("RemoveTargets", json!({"Rule": mode.aim(rule), "Ids": [id]})).await
            }
            Change::DeleteRule { name } => {
                self.call_event_bridge("DeleteRule", json!({"Name": mode.aim(name)})).await.map(drop)
            }
            Change::CreatePolicy { name, document: policy } => {
                let tags = tags.iter().zip(1..).flat_map(|((key, value), number)| {
                    [(format!("Tags.member.{number}.Key"), key), (format!("Tags.member.{number}.Value"), value)]
                });
                let (tags, policy) = (Vec::from_iter(tags), document(policy));
                let fields = tags.iter().map(|(field, value)| (field.as_str(), value.as_str()));
                iam(
                    "CreatePolicy",
                    &Vec::from_iter(fields.chain([("PolicyName", &**name), ("PolicyDocument", &policy)])),
                )
                .await
            }
            Change::AddPolicyVersion { arn, document: policy } => {
                let fields = [("PolicyArn", &**arn), ("PolicyDocument", &document(policy)), ("SetAsDefault", "true")];
                iam("CreatePolicyVersion", &fields).await
            }
            Change::DeletePolicyVersion { arn, version } => {
                iam("DeletePolicyVersion", &[("PolicyArn", arn), ("VersionId", mode.choose(version, "v999999"))]).await
            }
            Change::DetachPolicy { arn, kind, holder } => {
                let fields = [("PolicyArn", &*mode.aim(arn)), (&format!("{kind}Name"), holder)];
                iam(&format!("Detach{kind}Policy"), &fields).await
            }
            Change::DeletePolicy { arn } => iam("DeletePolicy", &[("PolicyArn", &mode.aim(arn))]).await,
        }
    }

    /// These calls report a failure inside a successful answer.
    async fn change_targets(&self, action: &str, request: Value) -> Result<(), Failure> {
        let failed = &self.call_event_bridge(action, request).await?["FailedEntries"][0];
        let message = failed["ErrorMessage"].as_str().unwrap_or_default();
        failed["ErrorCode"].as_str().map_or(Ok(()), |code| Err(Failure::refused(code, message)))
    }
}
