//! The shipped IAM policy and RBAC give exactly what the agent uses.

use std::collections::BTreeSet;

use lastcall::check::rights::RIGHTS;
use lastcall::model::iam::{EC2_READS, IamPolicy};

use crate::support::*;

fn strings(value: &Value) -> Vec<String> {
    value
        .as_array()
        .map_or(vec![value], |all| all.iter().collect())
        .into_iter()
        .map(|text| text.as_str().unwrap().to_owned())
        .collect()
}

#[tokio::test]
async fn the_iam_policy_holds_exactly_the_calls_of_real_drains() {
    early().await;
    let (world, node) = one_node().await;
    let never_joined = world.launch("never");
    world.aws.account().add_group(GROUP, vec![Hook::new("lastcall", 300).through(Envelope::Bare)]);
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.add(Balancer::new("classic", BalancerKind::Classic, 1).with(&node.id, 80));
    let agent = world.agent(&node, &["--queue-url", &world.aws.queue_url()]).await;
    agent.says("start-up is over").await;
    // Of the start-up checks, only reading the queue's settings is not also a call of some drain.
    world.aws.account().calls.retain(|call| call.action == "sqs:GetQueueAttributes");

    world.scale_in(&never_joined);
    world.request_drain(&node).await;
    world.drained(&node).await;
    world.withdraw_drain(&node).await;
    world.back_in_service(&node).await;
    world.completed(&never_joined).await;
    queue_is_empty(&world).await;

    let policy: Value = serde_json::from_str(include_str!("../../daemonset/iam-policy.json")).unwrap();
    let allowed: BTreeSet<String> =
        policy["Statement"].as_array().unwrap().iter().flat_map(|statement| strings(&statement["Action"])).collect();
    let made = world.aws.calls("").into_iter().map(|call| call.action);
    assert_eq!(made.chain(EC2_READS.iter().map(|action| action.to_string())).collect::<BTreeSet<_>>(), allowed);
}

#[test]
fn the_shipped_policy_is_what_the_command_prints_for_its_placeholders() {
    let (cluster, partition, queue) = ("CLUSTER".into(), "PARTITION".into(), Some("QUEUE".into()));
    let shipped: Value = serde_json::from_str(include_str!("../../daemonset/iam-policy.json")).unwrap();
    assert_eq!(shipped, IamPolicy { cluster, partition, queue, ..IamPolicy::default() }.document());
}

#[test]
fn the_roles_hold_exactly_the_rights_that_check_asks_for() {
    let mut granted = BTreeSet::new();
    for role in ControlPlane::chart(&["gate.enabled=false"]).iter().filter(|object| object["rules"].is_array()) {
        for rule in role["rules"].as_array().unwrap() {
            for resource in strings(&rule["resources"]) {
                let (group, shared) = (&strings(&rule["apiGroups"])[0], role["kind"] == "Role");
                granted
                    .extend(strings(&rule["verbs"]).iter().map(|verb| format!("{verb} {group}/{resource} {shared}")));
            }
        }
    }
    let used = RIGHTS.iter().flat_map(|right| {
        right
            .verbs
            .iter()
            .map(move |verb| format!("{verb} {}/{} {}", right.group, right.resource, !right.shared.is_empty()))
    });
    assert_eq!(granted, used.collect());
}
