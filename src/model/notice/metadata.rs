//! Reads the answers of the instance metadata service.

use serde::Deserialize;

use super::{Cause, Maintenance, Notice, Source};
use crate::model::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Spot,
    Lifecycle,
    Rebalance,
    Maintenance,
}

impl Topic {
    pub fn path(self) -> &'static str {
        match self {
            Self::Spot => "meta-data/spot/instance-action",
            Self::Lifecycle => "meta-data/autoscaling/target-lifecycle-state",
            Self::Rebalance => "meta-data/events/recommendations/rebalance",
            Self::Maintenance => "meta-data/events/maintenance/scheduled",
        }
    }

    /// The notices in an answer. An error means "not known", which is not the same as "none".
    pub fn read(self, body: &str, now: Time) -> Result<Vec<Notice>, serde_json::Error> {
        let notice = |cause: Cause, issued: Time| Notice::new(cause, Source::Imds, issued);
        Ok(match self {
            Self::Spot => {
                let action: SpotAction = serde_json::from_str(body)?;
                // The interruption is real even if its time is unreadable.
                let deadline = date(&action.time).unwrap_or(now + super::INTERRUPTION_WARNING);
                vec![notice(Cause::Spot, now.min(deadline)).due(deadline)]
            }
            Self::Lifecycle => match body.trim().to_ascii_lowercase().as_str() {
                "terminated" | "warmed:terminated" => vec![notice(Cause::Termination, now)],
                state if state.starts_with("warmed:") => vec![notice(Cause::WarmPool, now)],
                _ => Vec::new(),
            },
            Self::Rebalance => {
                let advice: Advice = serde_json::from_str(body)?;
                vec![notice(Cause::Rebalance, date(&advice.notice_time).unwrap_or(now))]
            }
            Self::Maintenance => {
                let events: Vec<Event> = serde_json::from_str(body)?;
                events.into_iter().filter_map(|event| event.into_notice(now)).collect()
            }
        })
    }
}

pub(super) fn date(text: &Option<String>) -> Option<Time> {
    text.as_deref().and_then(Time::parse)
}

#[derive(Deserialize)]
struct SpotAction {
    #[serde(rename = "action")]
    _action: String,
    time: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    notice_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Event {
    code: String,
    state: String,
    event_id: String,
    description: String,
    not_before: Option<String>,
    not_after: Option<String>,
}

impl Event {
    fn into_notice(self, now: Time) -> Option<Notice> {
        let start = date(&self.not_before)?;
        // Maintenance of the network and of the power have one code.
        let (code, description) = (self.code.trim().to_ascii_lowercase(), self.description.to_ascii_lowercase());
        let is_about = |topic: &str| code == "system-maintenance" && description.contains(topic);
        let maintenance = Maintenance {
            id: self.event_id,
            ends: date(&self.not_after).filter(|end| *end > start),
            reboots: code.ends_with("reboot") || is_about("power"),
            keeps_running: is_about("network") && !is_about("power") && !is_about("reboot"),
            called_off: !self.state.trim().eq_ignore_ascii_case("active"),
        };
        let notice = Notice::new(Cause::Maintenance, Source::Imds, now.min(start)).due(start);
        Some(Notice { maintenance: Some(maintenance), ..notice })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::seconds;

    fn causes(topic: Topic, body: &str) -> Vec<Cause> {
        topic.read(body, Time::default()).unwrap().iter().map(|notice| notice.cause).collect()
    }

    #[test]
    fn only_leaving_states_are_notices() {
        assert_eq!(causes(Topic::Lifecycle, "Terminated\r\n"), [Cause::Termination]);
        assert_eq!(causes(Topic::Lifecycle, "Warmed:Stopped"), [Cause::WarmPool]);
        for state in ["InService", "Standby", "Detached", "SomethingNew", ""] {
            assert_eq!(causes(Topic::Lifecycle, state), [], "{state}");
        }
    }

    #[test]
    fn an_interruption_with_an_unreadable_time_gets_two_minutes() {
        let notices = Topic::Spot.read(r#"{"action":"stop","time":"soon"}"#, Time::default()).unwrap();
        assert_eq!(notices[0].deadline, Some(Time::default() + seconds(120)));
    }

    #[test]
    fn an_error_page_is_not_an_interruption() {
        for body in ["<html>busy</html>", "{}", r#"{"message":"busy"}"#, ""] {
            assert!(Topic::Spot.read(body, Time::default()).is_err(), "{body}");
        }
    }
}
