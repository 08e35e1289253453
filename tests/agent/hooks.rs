//! The lifecycle hook: ours is kept alive and completed, and no other is touched.

use crate::support::*;

fn attach(world: &World, balancer: Balancer) {
    world.aws.account().groups.get_mut(GROUP).unwrap().attached.push(balancer.name.clone());
    world.add(balancer);
}

/// Waits until the hook has been held for that many seconds.
async fn is_held_for(world: &World, node: &Machine, time: u64) {
    until("the time has passed", async || {
        world.aws.account().instance(&node.id).hook_began.is_some_and(|began| began.elapsed() > seconds(time))
    })
    .await;
    assert!(world.aws.account().instance(&node.id).held_by.contains_key("lastcall"), "the hook has ended");
}

#[tokio::test]
async fn a_node_drained_before_its_hook_begins_still_completes_it() {
    let (world, node) = one_node().await;
    attach(&world, Balancer::application("attached", 8).with(&node.id, 80));
    // The search is told to look elsewhere, so the drain is over while the group is still deregistering.
    let _agent = world.agent(&node, &["--target-group=other"]).await;
    world.scale_in(&node);
    world.drained(&node).await;
    assert!(world.completed(&node).await >= world.aws.account().instance(&node.id).hook_began.unwrap());
}

#[tokio::test]
async fn a_target_that_the_group_is_draining_is_not_deregistered_again() {
    let (world, node) = one_node().await;
    attach(&world, Balancer::application("attached", 6).with(&node.id, 80));
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(!world.aws.calls("DeregisterTargets").iter().any(|call| call.about.contains(&node.id)));
}

#[tokio::test]
async fn only_our_hooks_are_completed_among_several() {
    let (world, node) = one_node().await;
    let hooks = vec![
        Hook::new("logs", 300).through(Envelope::EventBridge),
        Hook::new("lastcall", 300),
        Hook::new("drain", 300).through(Envelope::Bare),
    ];
    world.aws.account().add_group(GROUP, hooks);
    let _agent = world.agent(&node, &["--queue-url", &world.aws.queue_url()]).await;
    world.scale_in(&node);
    until("two hooks are completed", async || world.aws.account().instance(&node.id).completed.len() == 2).await;
    assert_eq!(world.aws.account().instance(&node.id).held_by.keys().collect::<Vec<_>>(), ["logs"]);
}

#[tokio::test]
async fn the_hook_stays_alive_and_balancers_are_left_while_the_api_server_is_down() {
    let (world, node) = one_node().await;
    world.aws.account().add_group(GROUP, vec![Hook::new("lastcall", 30)]);
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.deploy([App::pod("work")]).await;
    let agent = world.agent(&node, &[]).await;
    world.set_api_reachable(false);
    world.scale_in(&node);
    is_held_for(&world, &node, 33).await;
    assert!(!world.balancer("web").holds(&node.id));
    assert_eq!((agent.get("/healthz").await.0, agent.get("/readyz").await.0), (200, 503));

    world.set_api_reachable(true);
    world.completed(&node).await;
    assert!(world.pods("work")[0].evicted);
}

#[tokio::test]
async fn pods_that_cannot_be_read_are_not_taken_for_gone() {
    let (mut world, node) = one_node().await;
    world.withhold("pods").await;
    world.deploy([App::pod("work")]).await;
    let _agent = world.start_agent(&node, &[]).await;
    world.scale_in(&node);
    world.waits_for(&node, "cannot read the node's pods").await;
    is_held_for(&world, &node, 6).await;

    world.restore_rights().await;
    world.completed(&node).await;
    assert!(world.pods("work")[0].evicted);
}

#[tokio::test]
async fn an_instance_in_the_warm_pool_completes_its_hook_again_when_it_is_terminated() {
    let (world, node) = one_node().await;
    let _agent = world.agent(&node, &[]).await;
    world.aws.account().move_to_warm_pool(&node.id);
    world.completed(&node).await;
    until("it is in the pool", async || world.aws.account().instance(&node.id).state == "Warmed:Running").await;
    world.aws.account().instance(&node.id).completed.clear();
    world.scale_in(&node);
    world.completed(&node).await;
}
