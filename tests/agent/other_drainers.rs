//! Beside another drainer, with no gate. `kubectl drain` is the real program; the others' steps are replayed around it.

use crate::support::*;

async fn cluster() -> (World, Machine, Agent) {
    let (world, node, _spare) = two_nodes().await;
    world.add(Balancer::application("web", 8).with(&node.id, 30080).with(&node.id, 30443));
    let guarded = App::deployment("guarded", 1).budget(json!({"minAvailable": 1})).starts_in(seconds(1));
    world.deploy([guarded.on([&node]), App::replica_set("free", 1).on([&node]).stops_in(seconds(1))]).await;
    let agent = world.agent(&node, &[]).await;
    (world, node, agent)
}

/// Evicts the node's pods as an autoscaler does: those listed now, each tried until it is gone.
async fn evict_all(world: &World, node: &Machine) {
    for pod in world.pods_on(node, "") {
        world.evict_with_retries(&pod.name).await;
    }
    world.emptied(node, "").await;
}

fn deregistrations(world: &World, node: &Machine) -> usize {
    world.aws.calls("DeregisterTargets").iter().filter(|call| call.about.contains(&node.id)).count()
}

#[tokio::test]
async fn under_the_cluster_autoscaler_the_hook_waits_only_for_the_rest_of_the_delay() {
    let (world, node, _agent) = cluster().await;
    taint(&world, &node, Some("ToBeDeletedByClusterAutoscaler")).await;
    world.emptied(&node, "guarded").await;
    let deregistered = eventually("it is deregistered", async || world.balancer("web").deregistered(&node.id)).await;
    assert!(world.pods("free")[0].is_serving() && !world.is_cordoned(&node).await, "it did more than assist");

    evict_all(&world, &node).await;
    world.scale_in(&node);
    assert!(world.completed(&node).await >= deregistered + seconds(8));
    assert_eq!((deregistrations(&world, &node), world.extremes("guarded").fewest_ready), (1, 1));
}

#[tokio::test]
async fn when_the_autoscaler_changes_its_mind_the_node_is_back_in_all_its_groups() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 60).with(&node.id, 30080).with(&node.id, 30443));
    world.deploy([App::deployment("web", 1)]).await;
    let _agent = world.agent(&node, &[]).await;
    taint(&world, &node, Some("ToBeDeletedByClusterAutoscaler")).await;
    let pod = world.get(&format!("/api/v1/namespaces/{{ns}}/pods/{}", released(&world, "web").await)).await;
    // The autoscaler looks at the pods again after its taint, and gives up on any other pod with no controller.
    assert_eq!(pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");
    until("it is deregistered", async || world.balancer("web").deregistered(&node.id).is_some()).await;

    taint(&world, &node, None).await;
    world.back_in_service(&node).await;
    world.settled("web", 1).await;
    assert!([30080, 30443].iter().all(|port| world.balancer("web").is_registered(&node.id, *port)));
    assert_eq!(world.extremes("web").fewest_ready, 1);
}

#[tokio::test]
async fn under_karpenter_the_app_stays_whole_and_the_node_leaves_its_groups() {
    let (world, node, _agent) = cluster().await;
    world.aws.account().instance(&node.id).group = None;
    taint(&world, &node, Some("karpenter.sh/disrupted")).await;
    world.patch_node(&node, json!({"metadata": {"labels": {EXCLUSION: "karpenter"}}})).await;
    evict_all(&world, &node).await;
    world.drained(&node).await;
    assert!(!world.balancer("web").holds(&node.id));
    assert_eq!(world.extremes("guarded").fewest_ready, 1);
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "karpenter");
}

#[tokio::test]
async fn kubectl_drain_ends_only_with_the_agents_help() {
    let (world, node, mut agent) = cluster().await;
    agent.stop("TERM").await;
    let mut unhelpful = world.agent(&node, &["--assist=false"]).await;
    let alone = world.kubectl(&["drain", &node.node, "--timeout=7s"]).await;
    assert!(alone.code != 0 && alone.stderr.contains("disruption budget"), "{alone:?}");
    unhelpful.stop("TERM").await;
    world.kubectl(&["uncordon", &node.node]).await;
    world.deploy([App::replica_set("second", 1).on([&node])]).await;

    let _agent = world.agent(&node, &[]).await;
    assert_eq!(world.kubectl(&["drain", &node.node, "--timeout=2m"]).await.code, 0);
    assert_eq!(world.extremes("guarded").fewest_ready, 1);
    assert_eq!(deregistrations(&world, &node), 0, "nothing said that the node is to leave its balancers");
    world.waits_for(&node, "still in its load balancers").await;
    assert_eq!(world.condition(&node).await["status"], "False");

    world.kubectl(&["uncordon", &node.node]).await;
    world.back_in_service(&node).await;
}

#[tokio::test]
async fn a_kops_rolling_update_is_helped_and_its_deregistration_is_not_repeated() {
    let (world, node, _agent) = cluster().await;
    world.aws.account().add_group(GROUP, Vec::new());
    world
        .patch_node(
            &node,
            json!({"spec": {"taints": [{"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"}]}}),
        )
        .await;
    world.patch_node(&node, json!({"spec": {"unschedulable": true}, "metadata": {"labels": {EXCLUSION: ""}}})).await;
    [30080, 30443].into_iter().for_each(|port| world.aws.account().balancer("web").deregister(&node.id, port));
    assert_eq!(world.kubectl(&["drain", &node.node, "--force", "--ignore-daemonsets", "--timeout=2m"]).await.code, 0);
    world.scale_in(&node);
    world.drained(&node).await;

    assert_eq!((deregistrations(&world, &node), world.extremes("guarded").fewest_ready), (0, 1));
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "");
}

#[tokio::test]
async fn an_eks_upgrade_is_helped_when_its_label_comes_after_the_evictions() {
    let (world, node, _agent) = cluster().await;
    world.aws.account().add_group(GROUP, vec![Hook::new("Terminate-LC-Hook", 1800), Hook::new("lastcall", 300)]);
    world.patch_node(&node, json!({"spec": {"unschedulable": true}})).await;
    assert_eq!(world.kubectl(&["drain", &node.node, "--timeout=2m"]).await.code, 0);
    assert_eq!(deregistrations(&world, &node), 0);
    world.patch_node(&node, json!({"metadata": {"labels": {EXCLUSION: "true"}}})).await;
    until("it is deregistered", async || world.balancer("web").deregistered(&node.id).is_some()).await;
    world.scale_in(&node);
    world.completed(&node).await;

    assert_eq!((deregistrations(&world, &node), world.extremes("guarded").fewest_ready), (1, 1));
    assert_eq!(world.aws.account().instance(&node.id).held_by.keys().collect::<Vec<_>>(), ["Terminate-LC-Hook"]);
    let saved = world.saved(&node).await;
    assert_eq!((&saved["cordoned"], &saved["labelled"]), (&Value::Null, &Value::Null));
}
