//! One standard SQS queue, and the envelopes that notices arrive in.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{ACCOUNT, Aws, Fault, REGION, timestamp};
use crate::seconds;

pub const NAME: &str = "lastcall";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Envelope {
    Bare,
    Sns,
    EventBridge,
    EventBridgeThenSns,
}

impl Envelope {
    /// Puts a hook's message or an event into SNS's envelope, where this way leads through SNS.
    pub fn wrap(self, message: &Value) -> String {
        let topic = format!("arn:aws:sns:{REGION}:{ACCOUNT}:{NAME}");
        match self {
            Self::Bare | Self::EventBridge => message.to_string(),
            _ => json!({"Type": "Notification", "TopicArn": topic, "Message": message.to_string(), "Timestamp": timestamp(0)}).to_string(),
        }
    }
}

/// An EventBridge event of this moment.
pub fn event(kind: &str, detail: Value) -> Value {
    let source = match kind {
        "AWS Health Event" => "aws.health",
        _ if kind.contains("Lifecycle Action") => "aws.autoscaling",
        _ => "aws.ec2",
    };
    json!({"version": "0", "source": source, "detail-type": kind, "account": ACCOUNT, "region": REGION, "time": timestamp(0), "detail": detail})
}

#[derive(Default)]
pub struct Queue {
    pub messages: Vec<Message>,
    /// `maxReceiveCount` of its redrive policy.
    pub redrive_limit: Option<u32>,
    pub dead_letters: Vec<Message>,
    pub deleted: Vec<Message>,
    sent: u64,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub body: String,
    pub receives: u32,
    id: u64,
    sent: jiff::Timestamp,
    visible: Instant,
}

impl Message {
    /// Each receive makes a new one.
    fn receipt(&self) -> String {
        format!("receipt-{}-{}", self.id, self.receives)
    }
}

impl Queue {
    pub fn send(&mut self, body: impl ToString) {
        self.sent += 1;
        self.messages.push(Message {
            body: body.to_string(),
            receives: 0,
            id: self.sent,
            sent: jiff::Timestamp::now(),
            visible: Instant::now(),
        });
    }

    pub fn has_visible(&self) -> bool {
        let now = Instant::now();
        self.messages.iter().any(|message| message.visible <= now)
    }

    fn receive(&mut self, most: usize, visibility: Duration) -> Vec<Value> {
        let (now, limit) = (Instant::now(), self.redrive_limit.unwrap_or(u32::MAX));
        self.dead_letters
            .extend(self.messages.extract_if(.., |message| message.visible <= now && message.receives >= limit));
        let visible = self.messages.iter_mut().filter(|message| message.visible <= now).take(most);
        let receive = |message: &mut Message| {
            message.receives += 1;
            message.visible = now + visibility;
            let attributes = json!({"SentTimestamp": message.sent.as_millisecond().to_string(), "ApproximateReceiveCount": message.receives.to_string()});
            json!({"MessageId": message.id.to_string(), "ReceiptHandle": message.receipt(), "Body": message.body, "Attributes": attributes})
        };
        visible.map(receive).collect()
    }

    fn handle(&mut self, action: &str, request: &Value) -> Result<Value, Fault> {
        if !request["QueueUrl"].as_str().is_some_and(|url| url.ends_with(&format!("/{ACCOUNT}/{NAME}"))) {
            return Err(("QueueDoesNotExist", "The specified queue does not exist.".into()));
        }
        let receipt = request["ReceiptHandle"].as_str();
        if receipt.is_some_and(|receipt| !receipt.starts_with("receipt-")) {
            return Err(("ReceiptHandleIsInvalid", "The input receipt handle is invalid.".into()));
        }
        let is_named = |message: &mut Message| Some(message.receipt().as_str()) == receipt;
        match action {
            "ReceiveMessage" => {}
            // An old receipt succeeds, and deletes nothing.
            "DeleteMessage" => self.deleted.extend(self.messages.extract_if(.., is_named)),
            "ChangeMessageVisibility" => {
                let message = self
                    .messages
                    .iter_mut()
                    .find_map(|message| (is_named(message) && message.visible > Instant::now()).then_some(message));
                message.ok_or(("MessageNotInflight", "The message is not in flight.".to_owned()))?.visible =
                    Instant::now() + visibility(request);
            }
            "GetQueueAttributes" => {
                let policy = self.redrive_limit.map(
                    |limit| json!({"Attributes": {"RedrivePolicy": json!({"maxReceiveCount": limit}).to_string()}}),
                );
                return Ok(policy.unwrap_or(json!({})));
            }
            _ => return Err(("InvalidAction", format!("{action} is not simulated"))),
        }
        Ok(json!({}))
    }
}

fn visibility(request: &Value) -> Duration {
    seconds(request["VisibilityTimeout"].as_u64().unwrap_or(30))
}

pub async fn serve(aws: &Aws, action: &str, body: &str) -> Response {
    let request: Value = serde_json::from_str(body).unwrap_or_default();
    let answer =
        aws.account().call(format!("sqs:{action}"), String::new(), |account| account.queue.handle(action, &request));
    match answer {
        Err((code, message)) => (
            StatusCode::BAD_REQUEST,
            json!({"__type": format!("com.amazonaws.sqs#{code}"), "message": message}).to_string(),
        )
            .into_response(),
        Ok(_) if action == "ReceiveMessage" => long_poll(aws, &request).await.to_string().into_response(),
        Ok(answer) => answer.to_string().into_response(),
    }
}

/// Whichever poll has waited longest gets the messages, whoever they are for.
async fn long_poll(aws: &Aws, request: &Value) -> Value {
    let ends = Instant::now() + seconds(request["WaitTimeSeconds"].as_u64().unwrap_or(0).min(20));
    let most = request["MaxNumberOfMessages"].as_u64().unwrap_or(1).min(10) as usize;
    loop {
        let messages = aws.account().queue.receive(most, visibility(request));
        if !messages.is_empty() {
            aws.arrivals.notify_one();
            return json!({"Messages": messages});
        }
        if tokio::time::timeout_at(ends.into(), aws.arrivals.notified()).await.is_err() {
            return json!({});
        }
    }
}
