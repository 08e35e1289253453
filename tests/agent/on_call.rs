//! Who was hurt, what a drain waits for, and how it is steered.

pub mod habits;
mod harm;
pub mod monitoring;
mod pause;

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::*;

/// It cannot be evacuated, and its budget never lets it go.
fn pinned(name: &str) -> App {
    App::deployment(name, 1).annotate("lastcall/surge", "false").budget(json!({"minAvailable": 1})).grace(1)
}

/// The commands know a namespace by what its agents have shared there.
async fn started_agent(world: &World, node: &Machine, flags: &[&str]) -> Agent {
    let agent = world.agent(node, flags).await;
    agent.says("start-up is over").await;
    agent
}

async fn history_of(world: &World, node: &Machine, result: &str) -> Value {
    eventually(&format!("the history has {} as {result}", node.node), async || {
        let run = world.lastcall(&["history", &node.node, "-o", "json"]).await;
        (run.code == 0).then(|| run.json()["drains"][0].clone()).filter(|past| past["result"] == result)
    })
    .await
}

async fn answering(world: &World, arguments: &[&str], answer: &str) -> std::process::Output {
    let mut command = world.command(None).await;
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    child.stdin.take().unwrap().write_all(answer.as_bytes()).await.unwrap();
    child.wait_with_output().await.unwrap()
}

#[tokio::test]
async fn six_pinned_apps_are_named_by_status_forced_by_a_deadline_and_named_by_history() {
    let (world, node) = one_node().await;
    let apps = ["api", "billing", "cart", "docs", "email", "feed"];
    world.deploy(apps.map(pinned)).await;
    let agent = started_agent(&world, &node, &[]).await;
    let mut watch = world.command(None).await;
    let mut watch = watch
        .args(["status", &node.node, "--watch", "-ojson"])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().unwrap().contains("watching"));

    world.scale_in(&node);
    let blocked = eventually("status --watch shows six blockers", async || {
        let status: Value = serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
        let waits = status["waits"].as_array()?;
        (waits.len() == 6 && waits.iter().all(|wait| wait["kind"] == "budget")).then(|| waits.clone())
    })
    .await;
    let text = world.lastcall(&["status", &node.node]).await.stdout;
    for (app, wait) in apps.iter().zip(&blocked) {
        assert_eq!(wait["workload"], format!("Deployment {app}"));
        assert!(wait["since"].is_string() && wait["ends_by"].is_string(), "{wait}");
        assert!(text.contains(&format!("PodDisruptionBudget {app}-0 allows no disruption")), "{text}");
    }
    assert_eq!(text.matches(&format!("lastcall drain {} --deadline", node.node)).count(), 6, "{text}");
    assert!(
        world.event(&node, "Blocked").await.contains(&format!("What to do: see kubectl -n {} get pdb", world.name))
    );

    let drain = ["drain", &node.node, "--deadline", "10s"];
    let (unanswered, refused) = (world.lastcall(&drain).await, answering(&world, &drain, "n\n").await);
    assert!(unanswered.code == 2 && unanswered.stderr.contains("--yes"), "{unanswered:?}");
    let listed = String::from_utf8_lossy(&refused.stderr);
    assert!(
        refused.status.code() == Some(1) && apps.iter().all(|app| listed.contains(&format!("/{app}-"))),
        "{listed}"
    );
    assert!(!world.node(&node).await["metadata"]["annotations"].to_string().contains("lastcall/d"));

    let run = world.lastcall(&[&drain[..], &["--yes"]].concat()).await;
    assert!(run.code == 0 && run.stdout.contains("6 apps lost a replica"), "{run:?}");
    world.completed(&node).await;
    history_of(&world, &node, "drained").await;
    drop(agent);
    world.request("DELETE", &format!("/api/v1/nodes/{}", node.node), Value::Null).await.unwrap();
    assert!(watch.wait().await.unwrap().success());
    let history = world.lastcall(&["history", &node.node]).await.stdout;
    for app in apps {
        assert!(history.contains(&format!("Deployment {app} in {} fell to 0 of 1 ready", world.name)), "{history}");
    }
    assert!(history.contains("termination, requested") && history.contains("deleted at its last moment"), "{history}");
    assert_eq!(world.lastcall(&["history", &node.id]).await.stdout, history);
}

#[tokio::test]
async fn a_deadline_puts_off_the_drain_timeout_but_not_a_spot_notice_and_goes_with_its_request() {
    let (world, node) = one_node().await;
    world.deploy([pinned("api")]).await;
    let _agent = world.agent(&node, &["--drain-timeout=10m"]).await;
    let left = async || {
        let deadline: jiff::Timestamp = world.saved(&node).await["drain"]["deadline"].as_str()?.parse().unwrap();
        Some(deadline.duration_since(jiff::Timestamp::now()).as_mins())
    };
    let drain = async || {
        let mut command = world.command(None).await;
        command.args(["drain", &node.node, "--deadline", "30M", "-y"]);
        Agent::spawn(command, "the command")
    };
    world.scale_in(&node);
    until("--drain-timeout holds", async || left().await == Some(9)).await;
    let first = drain().await;
    until("it is put off", async || left().await == Some(29)).await;
    drop(first);

    world.withdraw_drain(&node).await;
    until("--drain-timeout holds again", async || left().await.is_some_and(|minutes| minutes < 10)).await;
    until("the deadline is removed", async || !world.node(&node).await.to_string().contains("\"lastcall/deadline"))
        .await;

    world.aws.account().interrupt(&node.id, 120);
    until("the notice holds", async || left().await == Some(1)).await;
    drain().await.says("comes first, and cannot be put off").await;
    assert!(left().await <= Some(1));
}

#[tokio::test]
async fn the_command_that_a_blocker_names_lets_its_pod_go() {
    let (world, node) = one_node().await;
    let apps = [
        App::deployment("unplaced", 1),
        App::stateful_set("store", 2),
        App::pod("job").annotate("karpenter.sh/do-not-disrupt", "true"),
    ];
    world.deploy(apps).await;
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    for kind in ["no-replacement", "min-available", "annotation"] {
        let wait = eventually(&format!("status shows a wait of the kind {kind}"), async || {
            let status = world.lastcall(&["status", &node.node, "-o", "json"]).await.json();
            status["waits"].as_array()?.iter().find(|wait| wait["kind"] == kind).cloned()
        })
        .await;
        let (_, command) = wait["ends_with"].as_str().unwrap().split_once("kubectl ").unwrap();
        let run = world.kubectl(&command.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(run.code, 0, "{run:?}");
    }
    world.drained(&node).await;
    let pod = &world.pods_on(&node, "unplaced")[0];
    assert!(
        pod.released.is_some() && pod.evicted && pod.owned,
        "it was detached, and went back to its ReplicaSet first"
    );
}
