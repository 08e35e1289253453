//! Reads queue messages: bare, inside SNS's envelope, inside EventBridge's, or inside both.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::metadata::date;
use super::{Addressed, Cause, HookName, INTERRUPTION_WARNING, Maintenance, Notice, Source};
use crate::model::time::{Time, seconds};

/// EventBridge and SNS deliver no more than this; a real notice is about 1 KiB.
const LARGEST: usize = 256 * 1024;

/// AWS Health often gives a retirement the same start and end.
const SHORTEST_MAINTENANCE: Duration = seconds(2 * 3600);

/// The notices in a message, which are none for launch hooks, tests and other well-formed news.
/// `sent` stands in for a missing or unreadable date.
pub fn read(body: &str, sent: Time) -> Result<Vec<Addressed>> {
    ensure!(body.len() <= LARGEST, "{} bytes, over the limit of {LARGEST}", body.len());
    let mut message = parse(body)?;
    if let Some(inner) = message.sns_payload.take() {
        message = parse(&inner).context("inside the SNS envelope")?;
    }
    let issued = date(&message.time).unwrap_or(sent);
    let notices = match (message.kind.take(), message.detail.take()) {
        (Some(kind), Some(detail)) => detail.into_event_notices(&kind, issued)?,
        _ => message.into_hook_notices(issued)?,
    };
    for Addressed { instance, .. } in &notices {
        ensure!(is_instance_id(instance), "{:.40} is not an instance id", instance.escape_debug().to_string());
    }
    Ok(notices)
}

/// Ids go into label selectors, so nothing else may pass for one.
pub fn is_instance_id(text: &str) -> bool {
    text.strip_prefix("i-")
        .is_some_and(|rest| (1..=32).contains(&rest.len()) && rest.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

fn parse(text: &str) -> Result<Fields> {
    serde_json::from_str(text.trim_start_matches('\u{feff}')).context("not a JSON notice")
}

/// The fields of every known shape. The shapes share none that differ in meaning.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "Message")]
    sns_payload: Option<String>,
    #[serde(rename = "detail-type")]
    kind: Option<String>,
    detail: Option<Box<Fields>>,
    #[serde(alias = "Time")]
    time: Option<String>,
    #[serde(rename = "EC2InstanceId", alias = "instance-id")]
    instance: Option<String>,
    #[serde(rename = "LifecycleTransition")]
    transition: Option<String>,
    #[serde(rename = "AutoScalingGroupName")]
    group: Option<String>,
    #[serde(rename = "LifecycleHookName")]
    hook: Option<String>,
    #[serde(rename = "Destination")]
    destination: Option<String>,
    #[serde(rename = "instance-termination-time")]
    termination_time: Option<String>,
    state: Option<String>,
    service: Option<String>,
    #[serde(rename = "eventTypeCategory")]
    category: Option<String>,
    #[serde(rename = "eventTypeCode")]
    code: Option<String>,
    #[serde(rename = "eventArn")]
    event: Option<String>,
    #[serde(rename = "statusCode")]
    status: Option<String>,
    #[serde(rename = "startTime")]
    start: Option<String>,
    #[serde(rename = "endTime")]
    end: Option<String>,
    #[serde(rename = "affectedEntities")]
    entities: Vec<Entity>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entity {
    entity_value: String,
    status: Option<String>,
}

impl Entity {
    /// It is named by its id or by its ARN.
    fn instance(&self) -> Option<&str> {
        let value = self.entity_value.trim();
        let from_arn = value.strip_prefix("arn:").and_then(|arn| arn.rsplit_once(":instance/"));
        Some(from_arn.map_or(value, |(_, id)| id)).filter(|id| is_instance_id(id))
    }
}

fn is(field: &Option<String>, value: &str) -> bool {
    field.as_deref().is_some_and(|text| text.trim().eq_ignore_ascii_case(value))
}

impl Fields {
    fn into_event_notices(self, kind: &str, issued: Time) -> Result<Vec<Addressed>> {
        let notice = |cause: Cause| Notice::new(cause, Source::Queue, issued);
        let notice = match kind.trim().to_ascii_lowercase().as_str() {
            "ec2 instance-terminate lifecycle action" => return self.into_hook_notices(issued),
            "aws health event" => return self.into_health_notices(issued),
            "ec2 spot instance interruption warning" => notice(Cause::Spot).due(issued + INTERRUPTION_WARNING),
            "ec2 capacity reservation instance interruption warning" => notice(Cause::CapacityReservation)
                .due(date(&self.termination_time).unwrap_or(issued + INTERRUPTION_WARNING)),
            "ec2 instance rebalance recommendation" => notice(Cause::Rebalance),
            "ec2 instance state-change notification"
                if is(&self.state, "stopping") || is(&self.state, "shutting-down") =>
            {
                notice(Cause::Stopping).due(issued)
            }
            _ => return Ok(Vec::new()),
        };
        address(self.instance, notice)
    }

    fn into_hook_notices(self, issued: Time) -> Result<Vec<Addressed>> {
        // Auto Scaling allows 255 characters in either name.
        const LONGEST_NAME: usize = 1024;
        if !is(&self.transition, "autoscaling:EC2_INSTANCE_TERMINATING") {
            return Ok(Vec::new());
        }
        let cause = if is(&self.destination, "WarmPool") { Cause::WarmPool } else { Cause::Termination };
        let (Some(group), Some(name)) = (self.group, self.hook) else {
            bail!("a lifecycle action that names no Auto Scaling group or no hook");
        };
        ensure!(
            group.len().max(name.len()) <= LONGEST_NAME,
            "the name of the Auto Scaling group or of the hook is too long"
        );
        let hook = Some(HookName { group, name });
        address(self.instance, Notice { hook, ..Notice::new(cause, Source::Queue, issued) })
    }

    fn into_health_notices(self, issued: Time) -> Result<Vec<Addressed>> {
        if !is(&self.service, "EC2") || !is(&self.category, "scheduledChange") {
            return Ok(Vec::new());
        }
        let code = self.code.unwrap_or_default().trim().to_ascii_uppercase();
        // Such an event is an end of support, and takes no instance away.
        if code.ends_with("_PLANNED_LIFECYCLE_EVENT") {
            return Ok(Vec::new());
        }
        let start = date(&self.start).context("a scheduled change with no readable startTime")?;
        let ends = date(&self.end).unwrap_or(start).max(start + SHORTEST_MAINTENANCE);
        let id = crate::model::names::fingerprint(self.event.as_deref().unwrap_or(&code));
        let closed = is(&self.status, "closed") || code.ends_with("_CANCELED") || code.ends_with("_COMPLETED");
        let mut named = BTreeSet::new();
        let instances = self.entities.iter().filter_map(|entity| Some((entity.instance()?, entity)));
        let notices = instances.filter(|(instance, _)| named.insert(*instance)).map(|(instance, entity)| {
            let maintenance = Some(Maintenance {
                id: id.clone(),
                ends: Some(ends),
                reboots: code.contains("REBOOT") || code.contains("POWER_MAINTENANCE"),
                keeps_running: code.contains("NETWORK_MAINTENANCE"),
                called_off: closed || is(&entity.status, "RESOLVED"),
            });
            let notice = Notice::new(Cause::Maintenance, Source::Queue, issued).due(start);
            Addressed { instance: instance.to_owned(), notice: Notice { maintenance, ..notice } }
        });
        Ok(notices.collect())
    }
}

fn address(instance: Option<String>, notice: Notice) -> Result<Vec<Addressed>> {
    let instance = instance.context("a notice that names no instance")?.trim().to_owned();
    Ok(vec![Addressed { instance, notice }])
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const ISSUED: &str = "2031-03-04T10:10:00Z";

    fn event(kind: &str, detail: Value) -> Value {
        json!({"detail-type": kind, "time": ISSUED, "resources": "a string, as in AWS's sample", "detail": detail})
    }

    fn hook() -> Value {
        json!({"Time": ISSUED, "AutoScalingGroupName": "workers", "LifecycleHookName": "lastcall",
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING", "EC2InstanceId": "i-0a"})
    }

    fn sns(inner: &Value) -> Value {
        json!({"Type": "Notification", "Message": inner.to_string()})
    }

    fn notices(message: &Value) -> Vec<Addressed> {
        read(&message.to_string(), Time::default()).unwrap()
    }

    #[test]
    fn a_hook_is_the_same_notice_in_every_envelope() {
        let bare = notices(&hook());
        assert_eq!((bare[0].instance.as_str(), bare[0].notice.cause), ("i-0a", Cause::Termination));
        let bridged = event("EC2 Instance-terminate Lifecycle Action", hook());
        for wrapped in [sns(&hook()), sns(&bridged), bridged] {
            assert_eq!(notices(&wrapped), bare);
        }
    }

    #[test]
    fn each_ec2_event_has_its_deadline() {
        let issued = Time::parse(ISSUED).unwrap();
        let detail =
            json!({"instance-id": "i-0a", "state": "stopping", "instance-termination-time": "2031-03-04T10:11:00Z"});
        for (kind, cause, warning) in [
            ("EC2 Spot Instance Interruption Warning", Cause::Spot, Some(120)),
            ("EC2 Capacity Reservation Instance Interruption Warning", Cause::CapacityReservation, Some(60)),
            ("EC2 Instance State-change Notification", Cause::Stopping, Some(0)),
            ("EC2 Instance Rebalance Recommendation", Cause::Rebalance, None),
        ] {
            let notice = &notices(&event(kind, detail.clone()))[0].notice;
            assert_eq!((notice.cause, notice.deadline), (cause, warning.map(|count| issued + seconds(count))));
        }
    }

    #[test]
    fn a_health_event_names_each_instance_once() {
        let entities = ["i-0a", "vol-1", "i-0b", "i-0a"].map(|id| json!({"entityValue": id}));
        let detail = json!({"service": "EC2", "eventTypeCategory": "scheduledChange",
            "startTime": "Tue, 04 Mar 2031 10:00:00 GMT", "affectedEntities": entities});
        let named: Vec<_> = notices(&event("AWS Health Event", detail)).into_iter().map(|to| to.instance).collect();
        assert_eq!(named, ["i-0a", "i-0b"]);
    }

    #[test]
    fn look_alikes_hold_no_notice() {
        let mut launch = hook();
        launch["LifecycleTransition"] = json!("autoscaling:EC2_INSTANCE_LAUNCHING");
        for message in [
            launch,
            json!({"Event": "autoscaling:TEST_NOTIFICATION"}),
            json!({"Event": "autoscaling:EC2_INSTANCE_TERMINATE", "EC2InstanceId": "i-0a"}),
            event("EC2 Instance State-change Notification", json!({"instance-id": "i-0a", "state": "running"})),
        ] {
            assert_eq!(notices(&message), [], "{message}");
        }
    }

    #[test]
    fn junk_is_an_error() {
        let selector = hook().to_string().replace("i-0a", "i-0a,a!=b");
        let nested = r#"{"detail":"#.repeat(20_000);
        for body in ["", "hello", &selector, &nested, &"[".repeat(200_000), &" ".repeat(1 << 20)] {
            assert!(read(body, Time::default()).is_err(), "{body:.60}");
        }
    }
}
