//! What version 1 stores on a Node opens whole, and a drain goes on from it.

use lastcall::fleet::load_balancers::protocol::Publication;
use lastcall::model::{Detachment, Saved};

use crate::support::*;

fn state(instance: &str, started: &str) -> Value {
    let notice = json!({"cause": "requested", "source": "node", "issued": started, "heard": started});
    let tally = json!({"evacuated": 3, "evicted": 2, "forced": 0, "stuck": 0});
    let arn = Balancer::application("web", 1).arn();
    json!({
        "version": 1,
        "instance": instance,
        "cordoned": true,
        "labelled": true,
        "notices": {"requested": notice},
        "drain": {"started": started, "causes": ["requested"], "closed": started, "leaving": started, "surveyed": started, "tally": tally},
        "departures": [{"group": arn, "id": instance, "port": 30080, "ours": true, "delaySeconds": 1, "stage": "draining", "since": started}],
    })
}

#[test]
fn version_1_is_read_and_written_back_unchanged() {
    let stored = state("i-0a", "2031-03-04T10:00:00.123Z");
    assert_eq!(json!(serde_json::from_value::<Saved>(stored.clone()).unwrap()), stored);
    let release = json!({"hash": "abc", "deployment": "web", "deploymentUid": "1", "at": "2031-03-04T10:00:00Z", "had": 2, "held": true, "vouched": true});
    assert_eq!(json!(serde_json::from_value::<Detachment>(release.clone()).unwrap()), release);
}

#[test]
fn every_field_of_version_1_keeps_its_spelling() {
    let at = "2031-03-04T10:00:00Z";
    let mut stored = state("i-0a", at);
    for name in ["calledOff", "leftWarmPool", "rebootedFor"] {
        stored[name] = json!(at);
    }
    for name in ["deadline", "podsGone", "balancersLeft", "finished", "withdrawn", "hookHeard", "hookBegan", "hampered"]
    {
        stored["drain"][name] = json!(at);
    }
    for name in ["hooksCompleted", "tolerating", "fallenBack", "volumes"] {
        stored["drain"][name] = json!(["a"]);
    }
    (stored["wasIncluded"], stored["inConsul"]) = (json!(true), json!(true));
    (stored["departures"][0]["pod"], stored["departures"][0]["network"]) = (json!("1"), json!(true));
    assert_eq!(json!(serde_json::from_value::<Saved>(stored.clone()).unwrap()), stored);
}

#[tokio::test]
async fn what_version_1_knew_of_the_load_balancers_moves_to_the_publication() {
    let (world, node) = one_node().await;
    let (web, at) = (Balancer::application("web", 1).with(&node.id, 80), "2031-03-04T10:00:00Z");
    let (arn, scope) = (web.arn(), json!({"vpc": sandbox::aws::VPC, "named": []}));
    let (prefix, name) = arn.split_at(arn.find('/').unwrap() + 1);
    let row = json!({"g": name, "r": 2, "k": true, "n": true, "d": 30, "e": 3, "m": [["i-0a", {"id": "i-0a"}, at]]});
    let survey = json!({
        "version": 1, "scope": scope, "surveyor": "i-0a", "published": at, "whole": true, "count": 3, "listed": [1, 1],
        "prefix": prefix, "rows": [row], "clients": {"i-0a": {"posted": at, "joined": 0}}, "joinedLately": [at],
        "readsBooked": at, "turnsBooked": at, "error": "denied",
    });
    let rows = json!([{"g": name, "r": 2, "k": true, "n": true, "d": 30}]);
    assert_eq!(
        json!(Publication::read(&[("survey".to_owned(), survey.to_string())].into()).candidates),
        json!({"scope": scope, "whole": true, "count": 3, "listed": [1, 1], "prefix": prefix, "rows": rows})
    );

    world.add(web);
    let data = json!({"survey": survey.to_string()});
    world
        .create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "lastcall-survey"}, "data": data}))
        .await;
    let agent = world.agent(&node, &["--nlb-hold=1s"]).await;
    agent.says("start-up is over").await;
    assert!(agent.lines("making the fleet's").is_empty());
    world.scale_in(&node);
    world.completed(&node).await;
    until("the entry has moved", async || {
        let data = &world.get("/api/v1/namespaces/{ns}/configmaps/lastcall-survey").await["data"];
        data["survey"].is_null()
            && data["load-balancers"].as_str().is_some_and(|publication| publication.contains(name))
    })
    .await;
}

#[tokio::test]
async fn a_stored_drain_that_has_been_blocked_for_a_quarter_of_an_hour_raises_a_warning_and_can_be_undone() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1));
    world.deploy([immovable("guarded")]).await;
    let annotations =
        json!({"lastcall/drain": "true", "lastcall/state": state(&node.id, &timestamp(-16 * 60)).to_string()});
    world.patch_node(&node, json!({"metadata": {"annotations": annotations, "labels": {EXCLUSION: "true"}}, "spec": {"unschedulable": true}})).await;
    let _agent = world.agent(&node, &[]).await;
    assert!(world.event(&node, "DrainOverdue").await.contains("PodDisruptionBudget guarded-0"));

    world.withdraw_drain(&node).await;
    world.back_in_service(&node).await;
    assert!(world.balancer("web").is_registered(&node.id, 30080));
}

#[tokio::test]
async fn the_cordon_and_label_of_a_later_version_are_undone_after_a_rollback() {
    let (world, node) = one_node().await;
    let mut later = state(&node.id, &timestamp(0));
    (later["version"], later["wasIncluded"], later["drain"]["causes"]) = (json!(2), json!(true), json!(["meteor"]));
    let metadata = json!({"annotations": {"lastcall/state": later.to_string()}, "labels": {EXCLUSION: "true"}});
    world.patch_node(&node, json!({"metadata": metadata, "spec": {"unschedulable": true}})).await;
    let _agent = world.agent(&node, &[]).await;
    until("it is uncordoned", async || !world.is_cordoned(&node).await).await;
    assert_eq!(world.node(&node).await["metadata"]["labels"][EXCLUSION], "false");
}
