//! Leaving load balancers.

use crate::support::*;

#[tokio::test]
async fn completion_follows_the_longest_delay_and_every_port_is_left() {
    let (world, node, other) = two_nodes().await;
    world.add(Balancer::application("quick", 2).with(&node.id, 80).with(&other.id, 80));
    world.add(Balancer::application("ports", 20).with(&node.id, 30080).with(&node.id, 30443).with(&other.id, 30080));
    world.add(Balancer::new("classic", BalancerKind::Classic, 4).with(&node.id, 80).with(&other.id, 80));
    world.add(Balancer::application("unrelated", 300).with(&other.id, 80));
    world.deploy([App::replica_set("work", 3).on([&node])]).await;
    let _agent = world.agent(&node, &[]).await;

    world.scale_in(&node);
    let completed = world.completed(&node).await;

    let drained = ["quick", "ports", "classic"]
        .map(|name| world.balancer(name))
        .map(|left| left.deregistered(&node.id).unwrap() + left.delay);
    let longest = drained.into_iter().max().unwrap();
    assert!(completed >= longest, "{:?} early", longest - completed);
    assert!(world.emptied(&node, "work").await < longest, "the pods waited for the balancers");
    for name in ["quick", "ports", "classic", "unrelated"] {
        assert_eq!(world.balancer(name).healthy(), [other.id.as_str()], "{name}");
    }
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "true");
}

#[tokio::test]
async fn a_target_that_returns_after_its_delay_is_found_before_completion() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.deploy([App::pod("slow").stops_in(seconds(18))]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    until("it has left", async || world.saved(&node).await["drain"]["balancersLeft"].is_string()).await;
    world.aws.account().balancer("web").register(&node.id, 80);

    let completed = world.completed(&node).await;
    assert!(completed >= world.balancer("web").deregistered(&node.id).unwrap() + seconds(1));
}

#[tokio::test]
async fn a_network_balancer_is_held_past_its_delay() {
    let (world, node) = one_node().await;
    world.add(Balancer::new("nlb", BalancerKind::Network, 1).with(&node.id, 80));
    let _agent = world.agent(&node, &["--nlb-hold=6s"]).await;
    world.scale_in(&node);
    assert!(world.completed(&node).await >= world.balancer("nlb").deregistered(&node.id).unwrap() + seconds(6));
}

#[tokio::test]
async fn named_groups_limit_the_search_and_match_by_address() {
    let (world, node) = one_node().await;
    let address = world.aws.account().instance(&node.id).address.clone();
    world.add(Balancer { target_type: "ip".into(), ..Balancer::application("by-address", 1) }.with(&address, 8443));
    world.add(Balancer::application("unnamed", 1).with(&node.id, 80));
    let _agent = world.agent(&node, &["--target-group=by-address"]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(!world.balancer("by-address").holds(&address));
    assert!(world.balancer("unnamed").is_registered(&node.id, 80));
}

#[tokio::test]
async fn a_denied_deregistration_holds_the_hook_but_not_the_pods() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    world.aws.account().denied.push("elasticloadbalancing:DeregisterTargets".into());
    world.deploy([App::pod("free")]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.emptied(&node, "free").await;
    assert!(world.event(&node, "Blocked").await.contains("cannot leave target group web (port 80): AccessDenied"));
    assert!(!world.is_completed(&node));

    world.aws.account().denied.clear();
    world.completed(&node).await;
    assert!(!world.balancer("web").holds(&node.id));
}
