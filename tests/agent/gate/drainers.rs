//! What each drainer gets through the gate.

use super::*;

const KARPENTER: &str = "karpenter.sh/disrupted";
const AUTOSCALER: &str = "ToBeDeletedByClusterAutoscaler";

fn assert_whole(world: &World, apps: &[App]) {
    for app in apps {
        assert_eq!(world.extremes(&app.name).fewest_ready, app.replicas, "{}", app.name);
    }
}

async fn kubectl_drain(world: &World, node: &Machine, flags: &[&str]) -> Run {
    let run = world.kubectl(&[&["drain", &node.node, "--timeout=150s"], flags].concat()).await;
    assert_eq!(run.code, 0, "{run:?}");
    run
}

pub async fn under_kubectl_eks_and_kops_no_app_is_short_and_only_the_pods_that_are_asked_for_move(cluster: &Cluster) {
    let mixed_budgets = async {
        let apps = App::under_mixed_budgets();
        let (world, node, _agent) = cluster.node_with(apps.clone(), &[]).await;
        world.machine("new").await;
        let run = kubectl_drain(&world, &node, &[]).await;
        assert!(run.stderr.contains("lastcall is moving this pod"), "{run:?}");
        assert_whole(&world, &apps);
    };
    let only_pod_is_pinned = async {
        let apps = [App::deployment("pinned", 1).budget(json!({"minAvailable": 1}))];
        let (world, node, _agent) = cluster.node_with(apps.clone(), &[]).await;
        world.machine("new").await;
        kubectl_drain(&world, &node, &["--grace-period=7"]).await;
        assert_whole(&world, &apps);
        assert_eq!(world.pods_on(&node, "pinned")[0].grace, Some(7));
    };
    let selected = async {
        let chosen = [App::deployment("web", 2), App::pod("bare")].map(|app| app.label("tier", "chosen"));
        let apps = [chosen.to_vec(), vec![App::deployment("other", 2)]].concat();
        let (world, node, _agent) = cluster.node_with(apps, &[]).await;
        world.machine("new").await;
        kubectl_drain(&world, &node, &["--pod-selector=tier=chosen", "--force"]).await;
        world.waits_for(&node, "left to the other drainer").await;
        assert_whole(&world, &chosen[..1]);
        assert!(world.pods("other").iter().all(|pod| pod.is_serving() && pod.released.is_none()));
    };
    let retried_by_name = async {
        let (world, node, _agent) = cluster.node_with([App::stateful_set("store", 2).service(json!({}))], &[]).await;
        world.machine("new").await;
        kubectl_drain(&world, &node, &[]).await;
        world.settled("store", 2).await;
        assert_eq!(
            (world.pods("store").len(), world.extremes("store").fewest_ready),
            (4, 1),
            "a successor was evicted"
        );
        assert!(world.pods_on(&node, "store").iter().all(|pod| pod.times_set_not_ready > 0));
    };
    // Both cordon and set the exclusion label, and then evict.
    let eks_and_kops = async {
        let apps = [App::deployment("web", 2), App::deployment("ingress", 1).on_host_port(8080)];
        let (world, node, _agent) = cluster.node_with(apps.clone(), &[]).await;
        let new = world.machine("new").await;
        world.add(Balancer::application("web", 3).with(&node.id, 8080).with(&new.id, 8080));
        world
            .patch_node(&node, json!({"spec": {"unschedulable": true}, "metadata": {"labels": {EXCLUSION: ""}}}))
            .await;
        evict_all(&world, &node).await;
        world.drained(&node).await;
        assert_whole(&world, &apps);
        let drained = world.balancer("web").deregistered(&node.id).unwrap() + seconds(3);
        assert!(first_stopped(&world, &node, "ingress") >= drained);
    };
    mixed_budgets.await;
    tokio::join!(only_pod_is_pinned, selected, retried_by_name, eks_and_kops);
}

/// Karpenter finds room for the pods that are pending, and for those that are still running on a node that it removes.
fn pods_that_need_room(world: &World, leaving: &Machine) -> usize {
    let needs_room = |pod: &&sandbox::PodRecord| pod.node.as_ref().is_none_or(|node| *node == leaving.node);
    world.pods("").iter().filter(|pod| pod.is_running()).filter(needs_room).count()
}

pub async fn under_the_autoscalers_apps_stay_whole_and_neither_is_held_for_too_long(cluster: &Cluster) {
    let karpenter = async {
        let deployments =
            [App::deployment("web", 2), App::deployment("single", 1)].map(|app| app.starts_in(seconds(1)));
        let others = [App::stateful_set("store", 4).starts_in(seconds(1)), App::pod("bare")];
        let (world, node, agent) = cluster.node_with([deployments.clone(), others].concat(), &[]).await;
        world.aws.account().instance(&node.id).group = None;
        world.add(Balancer::application("web", 20).with(&node.id, 30080));

        // It launches one node for the pods that it counts now, and evicts once that node is there.
        let launched_for = pods_that_need_room(&world, &node);
        taint(&world, &node, Some(KARPENTER)).await;
        agent.says("deregistered").await;
        world.waits_for(&node, "left to the other drainer").await;
        assert_eq!(pods_that_need_room(&world, &node), launched_for, "it would have launched a second node");
        world.machine("new").await;
        evict_all(&world, &node).await;
        world.emptied(&node, "").await;

        let last_stop = world.pods_on(&node, "").iter().filter_map(|pod| pod.told_to_stop).max().unwrap();
        assert!(last_stop >= world.balancer("web").deregistered(&node.id).unwrap() + seconds(20));
        assert_whole(&world, &deployments);
        assert_eq!(world.extremes("store").fewest_ready, 2);
    };
    let with_room = async {
        let apps = [App::deployment("web", 3).starts_in(seconds(2))];
        let (world, node, _agent) = cluster.node_with(apps.clone(), &[]).await;
        world.machine("new").await;
        taint(&world, &node, Some(AUTOSCALER)).await;
        evict_all(&world, &node).await;
        assert_whole(&world, &apps);
    };
    let with_no_room_and_a_long_delay = async {
        let apps = [App::deployment("web", 2), App::stateful_set("ingress", 1).on_host_port(8080)];
        let (world, node, _agent) = cluster.node_with(apps, &[]).await;
        world.add(Balancer::application("web", 300).with(&node.id, 8080));
        taint(&world, &node, Some(AUTOSCALER)).await;
        // On its second look, it abandons the node for any other pod with no controller.
        let pod = world.get(&format!("/api/v1/namespaces/{{ns}}/pods/{}", released(&world, "web").await)).await;
        assert_eq!(pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "true");
        let began = Instant::now();
        let held = evict_all(&world, &node).await - began;
        assert!(held >= seconds(90) && held < seconds(120), "{held:?}");
    };
    tokio::join!(karpenter, with_room, with_no_room_and_a_long_delay);
}
