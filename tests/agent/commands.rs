//! `plan`, `drain`, `undrain` and `status`.

use crate::support::*;

#[tokio::test]
async fn plan_gives_each_pods_fate_and_each_balancers_delay_and_changes_nothing() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("slow", 300).with(&node.id, 30080));
    world.add(Balancer::new("nlb", BalancerKind::Network, 10).with(&node.id, 80));
    let job = App::pod("job").annotate("lastcall/wait", "true");
    world
        .deploy([
            App::deployment("web", 1).service(json!({})),
            App::stateful_set("store", 2),
            App::daemon_set("proxy", 1),
            immovable("guarded"),
            job,
        ])
        .await;

    let run = world.lastcall(&["plan", &node.node, "--output=json"]).await;
    let plan = run.json();
    let fate = |name: &str| {
        plan["pods"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pod| pod["name"].as_str().unwrap().starts_with(name))
            .unwrap()
            .clone()
    };
    assert_eq!(
        ["web", "store", "proxy", "guarded", "job"].map(|name| fate(name)["fate"].clone()),
        ["evacuate", "evict", "stay", "blocked", "wait"]
    );
    assert_eq!(fate("store")["why"], "StatefulSet store; 1 of 2 stay ready");
    let waits: Vec<_> = plan["balancers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| (row["name"].as_str().unwrap(), row["wait_seconds"].as_u64().unwrap()))
        .collect();
    assert!(waits.len() == 2 && waits.contains(&("slow", 300)) && waits.contains(&("nlb", 120)), "{waits:?}");
    assert_eq!((run.code, &plan["expected_seconds"], &plan["cut_short"]), (1, &Value::Null, &json!([])));

    let spot = world.lastcall(&["plan", &node.node.to_uppercase(), "--notice=spot"]).await.stdout;
    for line in [
        "target group slow needs 5m to drain",
        "guarded is deleted at its last moment",
        "Expected time: about 2m.",
        "Deployment web replaces it first; not ready for 3s first",
    ] {
        assert!(spot.contains(line), "{line} is not in\n{spot}");
    }
    assert!(!spot.contains('\u{1b}'), "colour in a pipe");
    assert!(!is_touched(&world, &node).await);
    assert!(world.aws.calls("").iter().all(|call| call.action.contains(":Describe")));
    assert!(world.pods("").iter().all(|pod| pod.is_serving() && pod.released.is_none()));
}

#[tokio::test]
async fn each_command_says_what_is_unreachable_or_mistaken() {
    let (world, node) = one_node().await;
    for arguments in [
        ["plan", "nowhere"].as_slice(),
        &["drain", &node.node, "nowhere"],
        &["undrain", "no where"],
        &["drain", "-l", "a=none"],
        &["status", "-l", "=="],
    ] {
        let run = world.lastcall(arguments).await;
        assert!(run.code == 2 && run.stderr.starts_with("error: "), "{arguments:?}: {run:?}");
    }
    assert!(!world.node(&node).await["metadata"]["annotations"].to_string().contains("lastcall/drain"));

    let closed = format!("http://127.0.0.1:{}", sandbox::free_port());
    let run = Run::of(world.command(None).await.args(["plan", &node.node]).env("AWS_ENDPOINT_URL", closed)).await;
    assert!(
        run.code == 3 && run.stderr.contains("no answer from AWS") && !run.stdout.contains("In no load balancer"),
        "{run:?}"
    );

    world.set_api_reachable(false);
    for arguments in [["plan", &node.node].as_slice(), &["drain", &node.node], &["undrain", "--all"], &["status"]] {
        let run = world.lastcall(arguments).await;
        assert!(run.code == 3 && run.stderr.contains("no answer from Kubernetes"), "{arguments:?}: {run:?}");
    }
}

#[tokio::test]
async fn drain_takes_the_selected_nodes_a_few_at_a_time_and_undrain_brings_them_back() {
    let world = world().await;
    let machines = world.machines(4).await;
    world.deploy(machines.iter().map(|machine| App::pod(&machine.node).on([machine]).stops_in(seconds(3)))).await;
    let _agents = world.agents(&machines, &[]).await;
    let run = world.lastcall(&["drain", "--selector", &world.selector(), "--max-unavailable=50%", "-o", "json"]).await;
    assert_eq!((run.code, &run.json()["nodes"][3]["result"]), (0, &json!("drained")), "{run:?}");

    let pods = world.pods("");
    let stopping_at = |moment: Instant| {
        pods.iter()
            .filter(|pod| pod.told_to_stop.unwrap() <= moment && pod.gone.is_none_or(|gone| moment < gone))
            .count()
    };
    assert_eq!(pods.iter().map(|pod| stopping_at(pod.told_to_stop.unwrap())).max(), Some(2));

    let names: Vec<&str> = machines.iter().map(|machine| machine.node.as_str()).collect();
    let run = world.lastcall(&[&["undrain"], &names[..]].concat()).await;
    assert!(run.code == 0 && run.stdout.matches("back in service").count() == 4, "{run:?}");
    assert!(!world.is_cordoned(&machines[3]).await);
}

#[tokio::test]
async fn a_blocked_drain_times_out_names_its_blocker_and_starts_no_more_nodes() {
    let (world, node, next) = two_nodes().await;
    let agentless = world.machine("agentless").await;
    world.deploy([immovable("guarded").on([&node])]).await;
    let _agents = world.agents(&[node.clone(), next.clone()], &[]).await;
    world.request_drain(&node).await;
    world.waits_for(&node, "PodDisruptionBudget").await;
    let run = world.lastcall(&["drain", &node.node, &next.node, "--timeout=8s"]).await;
    assert!(run.code == 1 && run.stdout.contains("timed-out") && run.stdout.contains("not-started"), "{run:?}");
    assert!(
        run.stdout.contains("PodDisruptionBudget guarded-0")
            && run.stderr.contains("PodDisruptionBudget guarded-0")
            && !world.is_cordoned(&next).await,
        "{run:?}"
    );

    let status = world.lastcall(&["status", "-l", &world.selector(), "-o", "json"]).await.json();
    assert_eq!(
        (&status["agents"], &status["drains"], &status["nodes"][0]["state"]),
        (&json!(2), &json!(1), &json!("blocked"))
    );
    let table = world.lastcall(&["status", "-l", &world.selector()]).await.stdout;
    assert!(
        table.contains("PodDisruptionBudget guarded-0")
            && table.contains(&agentless.node)
            && !table.contains(&next.node),
        "{table}"
    );
}

#[tokio::test]
async fn a_drain_that_no_agent_answers_fails_and_leaves_no_request_behind() {
    let (world, never_had_one, had_one) = two_nodes().await;
    let agent = world.agent(&had_one, &[]).await;
    world.waits_for(&had_one, "Watching").await;
    drop(agent);
    let run = world.lastcall(&["drain", &never_had_one.node, &had_one.node, "--max-unavailable=2"]).await;
    assert!(run.code == 1 && run.stdout.matches("no-agent").count() == 2, "{run:?}");
    assert!(!world.node(&had_one).await["metadata"]["annotations"].to_string().contains("lastcall/drain"));
}

#[tokio::test]
async fn kubectl_annotate_and_wait_do_the_same() {
    let (world, node) = one_node().await;
    world.deploy([App::pod("work").stops_in(seconds(1))]).await;
    let _agent = world.agent(&node, &[]).await;
    let name = format!("node/{}", node.node);
    world.kubectl(&["annotate", &name, "lastcall/drain=true"]).await;
    assert_eq!(world.kubectl(&["wait", &name, "--for=condition=LastcallDrained", "--timeout=2m"]).await.code, 0);
    assert!(world.pods("work")[0].evicted);
}

#[tokio::test]
async fn undrain_does_the_undoing_where_the_agent_is_gone() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 60).with(&node.id, 30080));
    world.deploy([App::deployment("web", 1)]).await;
    let mut agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    released(&world, "web").await;
    until("it is deregistered", async || world.balancer("web").deregistered(&node.id).is_some()).await;
    agent.stop("KILL").await;

    let run = world.lastcall(&["undrain", &node.node]).await;
    assert!(run.code == 0 && run.stdout.contains("without its agent"), "{run:?}");
    assert!(!world.is_cordoned(&node).await && world.balancer("web").is_registered(&node.id, 30080));
    world.settled("web", 1).await;
    assert!(world.lastcall(&["undrain", &node.node]).await.stdout.contains("nothing to undo"));
}

#[tokio::test]
async fn each_command_has_examples_and_completions() {
    let world = world().await;
    let completions = world.lastcall(&["completions", "bash"]).await.stdout;
    for command in ["run", "check", "plan", "drain", "undrain", "status"] {
        assert!(world.lastcall(&[command, "--help"]).await.stdout.contains("Examples:\n"), "{command}");
        assert!(completions.contains(&format!("lastcall,{command}")), "{command}");
    }
}
