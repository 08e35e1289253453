//! Starting, stopping, and what an idle agent costs.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use crate::support::*;

#[tokio::test]
async fn every_bad_setting_is_named_at_once_and_no_secret_is() {
    let world = world().await;
    let mut command = world.command(None).await;
    command.args([
        "run",
        "--drain-timeout=soon",
        "--min-available=150%",
        "--listen=9742",
        "--queue-url=https://sqs.invalid/1/a.fifo",
    ]);
    let run =
        Run::of(command.env("LASTCALL_ON_REBALANCE", "panic").env("LASTCALL_WEBHOOK_URL", "hooks.invalid/s3cret"))
            .await;
    assert_eq!(run.code, 2);
    for named in ["--drain-timeout", "--min-available", "--listen", "FIFO", "LASTCALL_ON_REBALANCE", "--webhook-url"] {
        assert!(run.stderr.contains(named), "{named}: {}", run.stderr);
    }
    assert!(!run.stderr.contains("s3cret"));
}

#[tokio::test]
async fn a_signal_stops_the_agent_and_leaves_the_drain_to_be_resumed() {
    let (world, node) = one_node().await;
    world.deploy([immovable("guarded")]).await;
    world.scale_in(&node);
    for signal in ["TERM", "INT"] {
        let mut agent = world.agent(&node, &[]).await;
        world.waits_for(&node, "PodDisruptionBudget guarded-0").await;
        assert!(agent.stop(signal).await.success(), "{signal}");
        assert!(world.is_cordoned(&node).await && !world.is_completed(&node));
    }
    let _agent = world.agent(&node, &[]).await;
    world
        .request("DELETE", "/apis/policy/v1/namespaces/{ns}/poddisruptionbudgets/guarded-0", Value::Null)
        .await
        .unwrap();
    world.completed(&node).await;
    assert_eq!(world.events(&node, "DrainStarted").await.len(), 1);
}

#[tokio::test]
async fn an_idle_agent_only_polls_imds_and_its_queue() {
    let (world, node) = one_node().await;
    world.deploy([App::deployment("web", 2)]).await;
    let agent = world.agent(&node, &["--queue-url", &world.aws.queue_url()]).await;
    agent.says("start-up is over").await;
    let counts = || {
        let aws = world.aws.calls("").iter().filter(|call| call.action != "sqs:ReceiveMessage").count();
        (world.plane.requests_of(&node.node).len(), aws)
    };
    let imds = || world.aws.account().instance(&node.id).imds_calls;
    let (began, before, imds_before) = (Instant::now(), counts(), imds());
    until("IMDS has been polled for a while", async || imds() >= imds_before + 100).await;
    assert!(100.0 / began.elapsed().as_secs_f64() <= 5.0);
    assert_eq!(counts(), before);
}

/// systemd is simulated: its notification socket, and a `systemctl` that reports the given state.
#[tokio::test]
async fn under_systemd_the_hosts_shutdown_drains_and_a_restart_of_the_unit_does_not() {
    let (world, node) = one_node().await;
    world.deploy([App::pod("work").stops_in(seconds(1))]).await;
    let folder = tempfile::tempdir().unwrap();
    let socket = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    socket.set_nonblocking(true).unwrap();
    for (state, drains) in [("running", false), ("stopping", true)] {
        std::fs::write(folder.path().join("systemctl"), format!("#!/bin/sh\necho {state}\n")).unwrap();
        std::fs::set_permissions(folder.path().join("systemctl"), PermissionsExt::from_mode(0o755)).unwrap();
        let mut command = world.command(Some(&node)).await;
        command.arg("run").env("PATH", folder.path()).env("NOTIFY_SOCKET", folder.path().join("notify"));
        let mut agent = Agent::spawn(command, &node.node).ready().await;
        let mut told = [0; 64];
        let length = socket.recv(&mut told).unwrap();
        assert_eq!(&told[..length], b"READY=1\n");

        assert!(agent.stop("TERM").await.success());
        assert_eq!((world.is_cordoned(&node).await, world.pods("work")[0].gone.is_some()), (drains, drains), "{state}");
    }
    let _after_the_reboot = world.agent(&node, &[]).await;
    world.back_in_service(&node).await;
}
