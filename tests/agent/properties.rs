//! Properties of the parsers that lastcall has of its own. tests/fuzz feeds them raw bytes.

use lastcall::model::Amount;
use lastcall::model::notice::{Addressed, message};
use lastcall::model::time::{Time, parse_duration, spell};
use proptest::prelude::*;

use crate::support::*;

proptest! {
    #[test]
    fn every_spelling_of_any_date_is_that_date(second in 0..4_000_000_000_i64) {
        let date = jiff::Timestamp::from_second(second).unwrap();
        for spelling in ["%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.000Z", "%-d %b %Y %H:%M:%S GMT", "%a, %d %b %Y %H:%M:%S GMT"] {
            prop_assert_eq!(Time::parse(&date.strftime(spelling).to_string()), Some(date.into()));
        }
    }

    #[test]
    fn what_is_printed_can_be_typed_back(count in 0..2_000_000_u32) {
        prop_assert_eq!(parse_duration(&spell(seconds(count.into()))), Ok(seconds(count.into())));
        for amount in [Amount::Count(count), Amount::Percent(count)] {
            prop_assert_eq!(amount.to_string().parse(), Ok(amount));
        }
    }

    #[test]
    fn a_hooks_names_survive_any_envelope_and_the_relay(group in ".{1,60}", hook in ".{1,60}", wrapped: bool) {
        let bare = json!({"AutoScalingGroupName": group, "LifecycleHookName": hook, "EC2InstanceId": "i-0a",
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING"});
        let body = if wrapped { Envelope::EventBridgeThenSns.wrap(&event("EC2 Instance-terminate Lifecycle Action", bare)) } else { bare.to_string() };
        let read = message::read(&body, Time::now()).unwrap().remove(0);
        let relayed: Addressed = serde_json::from_str(&serde_json::to_string(&read).unwrap()).unwrap();
        let name = relayed.notice.hook.clone().unwrap();
        prop_assert_eq!((name.group, name.name, relayed.notice.key()), (group, hook, read.notice.key()));
    }

    #[test]
    fn nothing_but_an_instance_id_gets_into_a_selector(id in "i-[a-f0-9,=!() ]{0,20}|.{0,20}") {
        let warning = event("EC2 Spot Instance Interruption Warning", json!({"instance-id": id}));
        for to in message::read(&warning.to_string(), Time::now()).unwrap_or_default() {
            prop_assert!(to.instance.starts_with("i-") && to.instance[2..].chars().all(|letter| letter.is_ascii_alphanumeric()));
        }
    }
}
