//! Reads what `lastcall setup` may have made. Each read is `None` for a resource that does not exist.

use aws_sdk_sqs::types::QueueAttributeName;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::queue::NO_QUEUE;
use super::signed::{Service, texts};
use super::{Aws, Failure};
use crate::model::resources::{ExistingPolicy, ExistingQueue, ExistingRule};

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn pairs(list: &Value, [key, value]: [&str; 2]) -> impl Iterator<Item = (String, String)> {
    list.as_array().into_iter().flatten().map(move |item| (text(&item[key]), text(&item[value])))
}

impl Aws {
    /// The caller's partition and account.
    pub async fn account(&self) -> Result<(String, String), Failure> {
        let caller = aws_sdk_sts::Client::new(&self.config).get_caller_identity().send().await?;
        let partition = caller.arn().and_then(|arn| arn.split(':').nth(1)).unwrap_or(self.partition());
        Ok((partition.to_owned(), caller.account().unwrap_or_default().to_owned()))
    }

    pub async fn existing_queue(&self, name: &str) -> Result<Option<ExistingQueue>, Failure> {
        let url = match self.queue.get_queue_url().queue_name(name).send().await {
            Ok(answer) => answer.queue_url.unwrap_or_default(),
            Err(error) => {
                let failure = Failure::from(error);
                // SQS gives one code for a queue that is absent and for one that the caller may not see.
                return match failure.message.contains("do not have access") {
                    true => Err(Failure::refused("AccessDenied", &format!("not allowed sqs:GetQueueUrl on {name}"))),
                    false => failure.means(NO_QUEUE, None),
                };
            }
        };
        let tags = self.queue.list_queue_tags().queue_url(&url).send().await?.tags.into_iter().flatten().collect();
        let policy = self.queue_attribute(&url, QueueAttributeName::Policy).await?;
        Ok(Some(ExistingQueue { url, tags, policy: serde_json::from_str(&policy).unwrap_or_default() }))
    }

    pub async fn existing_rule(&self, name: &str) -> Result<Option<ExistingRule>, Failure> {
        let rule = match self.call_event_bridge("DescribeRule", json!({"Name": name})).await {
            Ok(rule) => rule,
            Err(failure) => return failure.means(&["ResourceNotFoundException"], None),
        };
        let (tags, targets) = tokio::try_join!(
            self.call_event_bridge("ListTagsForResource", json!({"ResourceARN": rule["Arn"]})),
            self.call_event_bridge("ListTargetsByRule", json!({"Rule": name}))
        )?;
        Ok(Some(ExistingRule {
            tags: pairs(&tags["Tags"], ["Key", "Value"]).collect(),
            pattern: serde_json::from_str(&text(&rule["EventPattern"])).unwrap_or_default(),
            is_enabled: rule["State"] != "DISABLED",
            targets: pairs(&targets["Targets"], ["Id", "Arn"]).collect(),
        }))
    }

    pub async fn existing_policy(&self, arn: &str) -> Result<Option<ExistingPolicy>, Failure> {
        let read = async |action: &str, more: Option<(&str, &str)>| {
            self.query(Service::Iam, action, &Vec::from_iter([("PolicyArn", arn)].into_iter().chain(more))).await
        };
        let policy = match read("GetPolicy", None).await {
            Ok(policy) => policy,
            Err(failure) => return failure.means(&["NoSuchEntity"], None),
        };
        let current = texts(&policy, "DefaultVersionId").next().unwrap_or_default();
        let (version, versions, holders) = tokio::try_join!(
            read("GetPolicyVersion", Some(("VersionId", &current))),
            read("ListPolicyVersions", None),
            read("ListEntitiesForPolicy", Some(("MaxItems", "1000")))
        )?;
        let document = texts(&version, "Document").next().unwrap_or_default();
        let mut old_versions: Vec<String> = texts(&versions, "VersionId").filter(|id| *id != current).collect();
        old_versions.sort_by_key(|id| (id.len(), id.clone()));
        let kinds = [("Role", "RoleName"), ("User", "UserName"), ("Group", "GroupName")].into_iter();
        Ok(Some(ExistingPolicy {
            tags: texts(&policy, "Key").zip(texts(&policy, "Value")).collect(),
            document: serde_json::from_str(&percent_decode_str(&document).decode_utf8_lossy()).unwrap_or_default(),
            old_versions,
            holders: kinds.flat_map(|(kind, element)| texts(&holders, element).map(move |name| (kind, name))).collect(),
        }))
    }
}
