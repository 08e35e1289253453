//! Events, metrics and the webhook.

use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;

use crate::support::*;

type Posts = Arc<Mutex<Vec<(Instant, HeaderMap, Value)>>>;

/// Returns its URL, which holds a secret, and what it has been sent. With `hangs`, it never answers.
async fn webhook(world: &World, hangs: bool) -> (String, Posts) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, posts) = (format!("http://{}/s3cret", listener.local_addr().unwrap()), Posts::default());
    let sink = posts.clone();
    let receive = move |headers: HeaderMap, body: String| async move {
        sink.lock().unwrap().push((Instant::now(), headers, serde_json::from_str(&body).unwrap()));
        if hangs {
            std::future::pending::<()>().await;
        }
    };
    world.spawn(async { axum::serve(listener, axum::Router::new().fallback(receive)).await.unwrap() });
    (url, posts)
}

#[tokio::test]
async fn a_troubled_drain_is_told_once_in_events_metrics_and_the_webhook() {
    let (world, node, _spare) = two_nodes().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    let apps = [immovable("one").grace(1), immovable("two").grace(1), App::pod("free"), App::deployment("web", 1)];
    world.deploy(apps.map(|app| app.on([&node]))).await;
    let (url, posts) = webhook(&world, false).await;
    world.aws.account().groups.get_mut(GROUP).unwrap().tags.insert("eks:cluster-name".into(), "production".into());
    let labels = json!({"eks.amazonaws.com/nodegroup": "web-pool", "topology.kubernetes.io/zone": "eu-west-1b"});
    world.patch_node(&node, json!({"metadata": {"labels": labels}})).await;
    let agent = world.agent(&node, &["--drain-timeout=22s", "--webhook-url", &url]).await;
    agent.says("start-up checks are done").await;
    world.scale_in(&node);
    let completed = world.completed(&node).await;

    let posts = posts.lock().unwrap().clone();
    let reasons: Vec<&Value> = posts.iter().map(|(.., body)| &body["reason"]).collect();
    assert_eq!(reasons, ["DrainStarted", "Blocked", "ForcedDeletion", "Drained"]);
    let (sent, _, closing) = &posts[3];
    assert!(*sent < completed && closing["text"].as_str().unwrap().contains(&node.node));
    let place = "cluster production, pool web-pool, zone eu-west-1b, cause termination): 3 apps lost a replica";
    assert!(closing["text"].as_str().unwrap().contains(place) && closing["level"] == "warning", "{closing}");
    assert_eq!(closing["report"], agent.says("\"Drained\"").await["report"]);
    assert_eq!(closing["report"]["pods"], json!({"evacuated": 1, "evicted": 1, "forced": 2, "stuck": 0}));
    assert_eq!(agent.says("\"Drained\"").await["message"], world.event(&node, "Drained").await);
    for reason in ["Blocked", "ForcedDeletion"] {
        let pods: Vec<Value> =
            world.events(&node, reason).await.iter().map(|event| event["involvedObject"]["name"].clone()).collect();
        assert_eq!(pods, ["one", "two"], "{reason}");
    }
    assert!(world.kubectl(&["describe", "node", &node.node]).await.stdout.contains("DrainStarted"));

    let metrics = agent.get("/metrics").await.1;
    for line in [
        "lastcall_pods_stopped_total{method=\"forced\"} 2",
        "lastcall_drain_duration_seconds_count{phase=\"balancers\"} 1",
        "lastcall_ready 1",
        "lastcall_drains_total{cause=\"termination\"} 1",
        "lastcall_drain_apps_hurt{harm=\"down\"} 3",
    ] {
        assert!(metrics.contains(line), "{line} is not in\n{metrics}");
    }
    assert!(!metrics.contains(&world.name) && !metrics.contains(&node.id));
}

#[tokio::test]
async fn a_webhook_that_hangs_does_not_hold_the_hook_and_its_url_reaches_no_log() {
    let (world, node) = one_node().await;
    let (url, posts) = webhook(&world, true).await;
    let flags = [
        "--webhook-url",
        &url,
        "--webhook-header=Authorization: Bearer s3cret",
        r#"--webhook-template={"content": "{{ node }} {{ reason }}"}"#,
    ];
    let agent = world.agent(&node, &flags).await;
    world.scale_in(&node);
    let completed = world.completed(&node).await;
    until("both posts have timed out", async || agent.lines("cannot post to the webhook").len() == 2).await;

    let (sent, headers, body) = posts.lock().unwrap()[1].clone();
    assert_eq!(
        (headers["authorization"].to_str().unwrap(), body),
        ("Bearer s3cret", json!({"content": format!("{} Drained", node.node)}))
    );
    assert!(completed < sent + seconds(5), "the hook waited for the webhook's timeout");
    assert_eq!(agent.lines("s3cret"), [] as [Value; 0]);
}

#[tokio::test]
async fn a_missing_right_is_reported_as_the_agent_starts() {
    let (mut world, node) = one_node().await;
    world.withhold("pods/eviction").await;
    world.aws.account().denied.push("autoscaling:CompleteLifecycleAction".into());
    let agent = world.agent(&node, &[]).await;
    agent.says("start-up checks are done").await;
    let events = json!(world.events(&node, "CheckFailed").await).to_string();
    assert!(
        events.contains("create pods/eviction") && events.contains("autoscaling:CompleteLifecycleAction"),
        "{events}"
    );
    assert!(agent.get("/metrics").await.1.contains("lastcall_checks_failed 2"));
}

#[tokio::test]
async fn a_dry_run_logs_the_plan_of_a_real_notice_and_changes_nothing() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 300).with(&node.id, 80));
    world.deploy([App::deployment("web", 1)]).await;
    let agent = world.agent(&node, &["--dry-run", "--queue-url", &world.aws.queue_url()]).await;
    world.aws.account().interrupt(&node.id, 120);
    assert_eq!(agent.says("dry run: a pod").await["fate"], "Evacuate");
    assert_eq!(agent.says("would deregister").await["delay_seconds"], 300);
    assert_eq!(agent.says("cut short").await["what"], "target group web needs 5m to drain");

    agent.says("start-up is over").await;
    let is_read = |request: &String| {
        ["get ", "list ", "watch ", "create selfsubject"].iter().any(|verb| request.starts_with(verb))
    };
    assert!(world.plane.requests_of(&node.node).iter().all(is_read), "{:?}", world.plane.requests_of(&node.node));
    assert!(world.balancer("web").is_registered(&node.id, 80) && world.aws.calls("ReceiveMessage").is_empty());
}
