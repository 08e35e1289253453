//! SQS.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_sdk_sqs::types::{MessageSystemAttributeName, QueueAttributeName};

use super::{Aws, Failure};
use crate::model::time::{Time, millis, seconds};
use crate::model::{AWS_CALL_TIMEOUT, QueueMessage, VISIBILITY};

pub(super) const NO_QUEUE: &[&str] = &["AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist"];
const LONGEST_POLL: Duration = seconds(20);

impl Aws {
    pub async fn receive(&self, url: &str) -> Result<Vec<QueueMessage>, Failure> {
        let patient = TimeoutConfig::builder().operation_timeout(LONGEST_POLL + AWS_CALL_TIMEOUT).build();
        let call = self.queue.receive_message().queue_url(url).max_number_of_messages(10);
        let call =
            call.wait_time_seconds(LONGEST_POLL.as_secs() as i32).visibility_timeout(VISIBILITY.as_secs() as i32);
        let call = call.message_system_attribute_names(MessageSystemAttributeName::SentTimestamp);
        let call = call.message_system_attribute_names(MessageSystemAttributeName::ApproximateReceiveCount);
        let answer =
            call.customize().config_override(aws_sdk_sqs::Config::builder().timeout_config(patient)).send().await?;
        let messages = answer.messages.into_iter().flatten().map(|message| {
            let number = |name: MessageSystemAttributeName| message.attributes()?.get(&name)?.parse::<u64>().ok();
            let sent = number(MessageSystemAttributeName::SentTimestamp);
            QueueMessage {
                receives: number(MessageSystemAttributeName::ApproximateReceiveCount).map_or(1, |count| count as u32),
                sent: sent.map_or_else(Time::now, |since_epoch| Time::default() + millis(since_epoch)),
                id: message.message_id.unwrap_or_default(),
                receipt: message.receipt_handle.unwrap_or_default(),
                body: message.body.unwrap_or_default(),
            }
        });
        Ok(messages.collect())
    }

    pub async fn hide(&self, url: &str, receipt: &str, time: Duration) -> Result<(), Failure> {
        let call = self.queue.change_message_visibility().queue_url(url).receipt_handle(receipt);
        Ok(call.visibility_timeout(time.as_secs() as i32).send().await.map(drop)?)
    }

    pub async fn delete(&self, url: &str, receipt: &str) -> Result<(), Failure> {
        Ok(self.queue.delete_message().queue_url(url).receipt_handle(receipt).send().await.map(drop)?)
    }

    /// How many receives the queue allows a message before it moves it to a dead-letter queue.
    pub async fn redrive_limit(&self, url: &str) -> Result<Option<u64>, Failure> {
        let policy = self.queue_attribute(url, QueueAttributeName::RedrivePolicy).await?;
        let policy: serde_json::Value = serde_json::from_str(&policy).unwrap_or_default();
        Ok(policy["maxReceiveCount"].to_string().trim_matches('"').parse().ok())
    }

    /// The customer-managed KMS key that encrypts the queue, if one does.
    pub async fn queue_key(&self, url: &str) -> Result<Option<String>, Failure> {
        match self.queue_attribute(url, QueueAttributeName::KmsMasterKeyId).await {
            Ok(key) => Ok(Some(key).filter(|key| !key.is_empty() && !key.contains("alias/aws/"))),
            Err(failure) => failure.means(NO_QUEUE, None),
        }
    }

    /// Empty if it is not set.
    pub(super) async fn queue_attribute(&self, url: &str, name: QueueAttributeName) -> Result<String, Failure> {
        let answer = self.queue.get_queue_attributes().queue_url(url).attribute_names(name.clone()).send().await?;
        Ok(answer.attributes.and_then(|mut all| all.remove(&name)).unwrap_or_default())
    }
}
