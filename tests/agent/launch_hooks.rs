//! Launch hooks.

use lastcall::model::Membership;
use lastcall::plan::launch_hooks::{Launch, launch_stage};

use crate::support::*;

async fn set_ready(world: &World, node: &Machine, status: &str) {
    let conditions = [json!({"type": "Ready", "status": status, "lastTransitionTime": timestamp(0)})];
    world.patch(&format!("/api/v1/nodes/{}/status", node.node), json!({"status": {"conditions": conditions}})).await;
}

fn held_by(world: &World, node: &Machine) -> Vec<String> {
    world.aws.account().instance(&node.id).held_by.keys().cloned().collect()
}

#[tokio::test]
async fn only_our_launch_hook_is_completed_once_the_node_is_ready_and_again_after_standby() {
    let (world, node) = one_node().await;
    let hooks = ["bootstrap", "lastcall", "lastcall-launch"];
    world.aws.account().groups.get_mut(GROUP).unwrap().launch_hooks = hooks.map(|name| Hook::new(name, 600)).into();
    world.aws.account().enter_service(&node.id);
    world.aws.account().instance(&node.id).pending_time = timestamp(-60);
    set_ready(&world, &node, "False").await;
    let agent = world.agent(&node, &[]).await;
    polled(&world, &node).await;
    assert_eq!(held_by(&world, &node), hooks);

    world.aws.account().denied.push("autoscaling:CompleteLifecycleAction".into());
    set_ready(&world, &node, "True").await;
    until("it is denied", async || agent.get("/metrics").await.1.contains("complete_launch_hook")).await;
    world.aws.account().denied.clear();
    assert!(world.event(&node, "LaunchHookCompleted").await.contains("lastcall-launch"));
    assert_eq!(held_by(&world, &node), hooks[..2]);

    let state = "autoscaling/target-lifecycle-state";
    world.aws.account().instance(&node.id).state = "Standby".into();
    world.aws.account().instance(&node.id).metadata.insert(state.into(), "Standby".into());
    polled(&world, &node).await;
    world.aws.account().enter_service(&node.id);
    until("it is completed again", async || held_by(&world, &node) == hooks[..2]).await;
    assert!(world.aws.calls("Heartbeat").iter().all(|call| !call.about.contains(&node.id)));
    assert!(!world.is_cordoned(&node).await);
}

#[tokio::test]
async fn with_a_queue_the_hook_that_the_flag_names_is_completed_but_not_in_a_dry_run() {
    let (world, node, rehearsing) = two_nodes().await;
    world.aws.account().groups.get_mut(GROUP).unwrap().launch_hooks = vec![Hook::new("NTH-Launch", 600)];
    for machine in [&node, &rehearsing] {
        world.aws.account().enter_service(&machine.id);
        world.aws.account().instance(&machine.id).pending_time = timestamp(-60);
    }
    let _dry = world.agent(&rehearsing, &["--launch-hook=nth-*", "--dry-run"]).await;
    let _agent = world.agent(&node, &["--launch-hook=nth-*", "--queue-url", &world.aws.queue_url()]).await;
    until("it is in service", async || world.aws.account().instance(&node.id).state == "InService").await;
    polled(&world, &rehearsing).await;
    assert_eq!(held_by(&world, &rehearsing), ["NTH-Launch"]);
}

#[test]
fn auto_scaling_is_asked_again_only_while_a_launch_may_still_come() {
    let stage = |state: Option<&str>, is_new: bool, asked: u64| {
        let member = state.map(|state| Membership { group: "a".into(), state: state.into() });
        match launch_stage(member.as_ref(), is_new, seconds(asked)) {
            Launch::Waiting(_) => "waiting",
            Launch::Coming => "coming",
            Launch::Over => "over",
        }
    };
    for (state, is_new, asked, wanted) in [
        (Some("Pending:Wait"), false, 900, "waiting"),
        (Some("Warmed:Pending:Wait"), true, 0, "waiting"),
        (Some("Pending"), true, 900, "coming"),
        (Some("Warmed:Stopped"), true, 0, "coming"),
        (Some("Warmed:Running"), true, 61, "over"),
        (Some("ReplacingRootVolume:Proceed"), false, 900, "coming"),
        (Some("InService"), true, 0, "over"),
        (Some("Terminating:Wait"), true, 0, "over"),
        (None, true, 0, "coming"),
        (None, true, 61, "over"),
        (None, false, 0, "over"),
    ] {
        assert_eq!(stage(state, is_new, asked), wanted, "{state:?} {is_new} {asked}");
    }
}
