//! The closing report and the history, against what the stand-in kubelets saw.

use super::*;

#[tokio::test]
async fn the_report_names_just_the_apps_whose_ready_pods_fell() {
    early().await;
    let (world, node, _spare) = two_nodes().await;
    let apps = [
        App::deployment("evacuated", 2).service(json!({})),
        App::stateful_set("store", 3).budget(json!({"maxUnavailable": 1})),
        App::deployment("recreated", 1).spec(json!({"strategy": {"type": "Recreate"}})).starts_in(seconds(2)),
        App::pod("bare"),
        App::pod("job").pod_spec(json!({"restartPolicy": "Never"})),
        App::deployment("slow", 1).starts_in(seconds(12)),
    ];
    world.deploy(apps.map(|app| app.on([&node]))).await;
    let agent = started_agent(&world, &node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;

    let line = agent.says("\"Drained\"").await;
    let hurt = line["report"]["hurt"].as_array().unwrap();
    let of = |name: &str| hurt.iter().find(|harm| harm["workload"] == name).unwrap_or_else(|| panic!("{line}"));
    assert_eq!((hurt.len(), &line["level"]), (3, &json!("WARN")), "{line}");
    for (app, name, had) in
        [("store", "StatefulSet store", 3), ("recreated", "Deployment recreated", 1), ("bare", "Pod bare", 1)]
    {
        assert_eq!(
            (&of(name)["fewest_ready"], &of(name)["had"]),
            (&json!(world.extremes(app).fewest_ready), &json!(had)),
            "{line}"
        );
    }
    let recreated = of("Deployment recreated");
    assert!(recreated["short_millis"].as_u64() >= Some(1900) && recreated["short_since"].is_null(), "{recreated}");
    assert!(recreated["why"] == "its strategy is Recreate" && of("Pod bare")["short_since"].is_string(), "{line}");
    let event = &world.events(&node, "Drained").await[0];
    assert!(event["type"] == "Warning" && event["message"].as_str().unwrap().starts_with("3 apps lost a replica: "));
    assert_eq!(history_of(&world, &node, "drained").await["hurt"], line["report"]["hurt"]);
}

#[tokio::test]
async fn a_drain_that_hurts_nobody_says_so_and_needs_no_history_to_complete_its_hook() {
    let (mut world, node, _spare) = two_nodes().await;
    world.withhold("configmaps").await;
    world.deploy([App::deployment("web", 3).on([&node])]).await;
    let _agent = world.agent(&node, &[]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(world.event(&node, "Drained").await.starts_with("no app lost a replica; drained in "));
    assert_eq!(world.events(&node, "Drained").await[0]["type"], "Normal");
}

#[tokio::test]
async fn another_drainers_eviction_is_named_and_a_drain_that_is_called_off_is_recorded() {
    let (world, node, _spare) = two_nodes().await;
    world
        .deploy([App::deployment("web", 1).starts_in(seconds(3)), immovable("guarded")].map(|app| app.on([&node])))
        .await;
    let _agent = started_agent(&world, &node, &[]).await;
    world.patch_node(&node, json!({"spec": {"unschedulable": true}})).await;
    world.evict_with_retries(&world.pods("web")[0].name).await;
    until("the agent has counted it", async || world.saved(&node).await["drain"]["hurt"].is_array()).await;
    world.patch_node(&node, json!({"spec": {"unschedulable": null}})).await;
    let past = history_of(&world, &node, "called-off").await;
    assert_eq!(past["hurt"][0]["why"], "another drainer evicted it before it was replaced", "{past}");
    assert_eq!(past["causes"], json!(["other-drainer"]));
}

#[tokio::test]
async fn a_drain_is_recorded_before_its_instance_goes_with_the_pods_that_could_not_be_stopped() {
    let (mut world, node) = one_node().await;
    world.withhold_verb("pods", Some("delete")).await;
    world.deploy([App::stateful_set("store", 2).budget(json!({"minAvailable": 2})).grace(1)]).await;
    let agent = started_agent(&world, &node, &[]).await;
    world.aws.account().interrupt(&node.id, 12);
    let closing = agent.says("\"DeadlineReached\"").await;
    let harm = "StatefulSet store in {ns} fell to 0 of 2 ready for at least 0s (still on the node at the deadline)";
    assert!(closing["message"].as_str().unwrap().contains(&harm.replace("{ns}", &world.name)), "{closing}");
    history_of(&world, &node, "deadline-reached").await;
    let writes = world.plane.requests_of(&node.node);
    assert!(writes.iter().filter(|request| request.starts_with("patch configmaps")).count() >= 2, "{writes:?}");
}

/// The store's own code, under one ConfigMap's share of a wave of 1,250 drains, 100 at a time.
#[tokio::test]
async fn a_wave_leaves_the_history_bounded_with_the_drains_that_hurt_an_app() {
    use futures::StreamExt;
    use lastcall::k8s::{Access, Kubernetes};
    use lastcall::model::{HISTORY_CONFIG_MAPS, Harm, PastDrain};

    let (world, node) = one_node().await;
    let command = world.command(Some(&node)).await;
    let kubeconfig = command.as_std().get_envs().find(|(name, _)| *name == "KUBECONFIG").unwrap().1.map(Into::into);
    let kubernetes = Kubernetes::connect(&Access { kubeconfig, ..Access::default() }).await.unwrap();
    let drains = (0_u64..).map(|index| PastDrain { instance: format!("i-{index}"), ..PastDrain::default() });
    let share: Vec<PastDrain> = drains.filter(|past| past.config_map() == HISTORY_CONFIG_MAPS[0]).take(160).collect();
    let record = async |index: usize| {
        let hurt = Vec::from_iter(index.is_multiple_of(10).then(Harm::default));
        let past = PastDrain { hurt, ..share[index].clone() };
        until("the drain is recorded", async || kubernetes.record_history(&past).await.is_ok()).await;
    };
    futures::stream::iter(0..share.len()).for_each_concurrent(12, record).await;
    let kept = kubernetes.history().await.unwrap();
    assert!((25..=64 + 12).contains(&kept.len()), "{}", kept.len());
    assert_eq!(kept.iter().filter(|past| !past.hurt.is_empty()).count(), 16);
}
