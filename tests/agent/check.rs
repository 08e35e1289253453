//! `lastcall check`.

use crate::support::*;

/// Runs it as the agent on `node`, and returns its exit code and its findings as `check level: message`.
async fn check(world: &World, node: &Machine, flags: &[&str]) -> (i32, String) {
    let run = Run::of(world.command(Some(node)).await.args(["check", "--output=json"]).args(flags)).await;
    let line = |found: &Value| {
        format!("{} {}: {} {}\n", found["check"], found["level"], found["message"], found["mend"]).replace('"', "")
    };
    (run.code, run.json()["findings"].as_array().unwrap().iter().map(line).collect())
}

async fn assert_finds(world: &World, node: &Machine, flags: &[&str], code: i32, wanted: &[&str]) {
    let (actual, findings) = check(world, node, flags).await;
    assert!(
        actual == code && wanted.iter().all(|text| findings.contains(text)),
        "exit {actual}; wanted {wanted:?} in\n{findings}"
    );
}

#[tokio::test]
async fn a_sound_set_up_passes_and_nothing_is_changed() {
    early().await;
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 30).with(&node.id, 80));
    world.aws.account().queue.send(spot_warning(&node));
    world.scale_in(&node);

    let all = ["IMDS ok", "Node ok", "RBAC ok", "IAM ok", "Balancers ok", "Hook ok", "Queue ok"];
    assert_finds(&world, &node, &["--queue-url", &world.aws.queue_url()], 0, &all).await;

    assert!(!is_touched(&world, &node).await);
    assert!(world.balancer("web").is_registered(&node.id, 80) && !world.is_completed(&node));
    assert_eq!(world.aws.account().queue.messages[0].receives, 0);
}

#[tokio::test]
async fn each_missing_right_is_named() {
    early().await;
    let (mut world, node) = one_node().await;
    world.withhold("deployments").await;
    world.add(Balancer::application("web", 30).with(&node.id, 80));
    let denied = [
        "elasticloadbalancing:DeregisterTargets",
        "elasticloadbalancing:RegisterTargets",
        "autoscaling:RecordLifecycleActionHeartbeat",
        "sqs:DeleteMessage",
    ];
    world.aws.account().denied.extend(denied.map(str::to_owned));
    let wanted =
        [&["RBAC failed: not allowed to list deployments, watch deployments", "lastcall iam-policy"], &denied[..]]
            .concat();
    assert_finds(&world, &node, &["--queue-url", &world.aws.queue_url()], 1, &wanted).await;
}

#[tokio::test]
async fn a_hook_that_is_missing_or_anothers_or_too_short_is_found() {
    early().await;
    let (world, node) = one_node().await;
    world.add(Balancer::application("slow", 300));
    world.aws.account().groups.get_mut(GROUP).unwrap().attached.push("slow".into());
    assert_finds(
        &world,
        &node,
        &["--drain-timeout=2m"],
        1,
        &["Hook failed: lastcall allows a drain 2m, but a load balancer needs 5m"],
    )
    .await;
    world.aws.account().add_group(GROUP, vec![Hook::new("Terminate-LC-Hook", 1800)]);
    assert_finds(&world, &node, &[], 0, &["Hook warning: Auto Scaling group workers has only another's hook"]).await;
    world.aws.account().add_group(GROUP, Vec::new());
    assert_finds(
        &world,
        &node,
        &[],
        1,
        &["Hook failed: Auto Scaling group workers has no termination hook", "put-lifecycle-hook"],
    )
    .await;
}

#[tokio::test]
async fn mistaken_names_and_unreachable_services_are_found() {
    early().await;
    let (world, node, other) = two_nodes().await;
    let flags =
        ["--node-name", &other.node, "--target-group=typo", "--queue-url", &format!("{}-typo", world.aws.queue_url())];
    assert_finds(
        &world,
        &node,
        &flags,
        1,
        &[&format!("belongs to instance {}", other.id), "there is no load balancer typo", "Queue failed"],
    )
    .await;

    world.aws.account().instance(&node.id).imds_unreachable = true;
    assert_finds(&world, &node, &["--node-name", &node.node], 1, &["IMDS failed", "hop limit of 2", "Hook ok"]).await;
    assert_finds(&world, &node, &["--remote", "--node-name", &node.node], 0, &["IMDS skipped", "Hook ok"]).await;
    world.set_api_reachable(false);
    assert_finds(&world, &node, &[], 1, &["Kubernetes failed: no answer"]).await;
}

#[tokio::test]
async fn an_agent_that_may_not_read_the_shared_config_map_still_ends_its_checks_and_says_so() {
    let (mut world, node) = one_node().await;
    world.withhold_verb("configmaps", Some("get")).await;
    world.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "lastcall-survey"}})).await;
    let agent = world.agent(&node, &[]).await;
    agent.says("start-up checks are done").await;
    assert!(agent.lines("RBAC").iter().any(|line| line.to_string().contains("configmaps")), "{:?}", agent.log());
}
